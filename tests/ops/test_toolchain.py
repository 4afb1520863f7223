"""Where Triton is installed but cannot run, "auto" says once what to do and takes PyTorch, and "triton" raises."""

import os
import subprocess
import sys
import sysconfig
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from fla_layers.runtime import backend, toolchain, trial

ON_A_GPU = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0), dtype=torch.float32)


def run_python(program, *arguments, **variables):
    environment = {name: x for name, x in (os.environ | variables).items() if x is not None}
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def fail_with(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A card with a working toolchain, for the test to spoil."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(toolchain, "is_interpreting", lambda: False)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace())
    monkeypatch.setattr(trial, "build_and_load", lambda: None)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setenv("CPATH", str(tmp_path))
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(backend, "obstacle_to_kernels", toolchain.obstacle_to_kernels.__wrapped__)
    yield monkeypatch
    backend._warn_once.cache_clear()


def too_old(patch, folder):
    patch.setattr(triton, "__version__", "3.5.1+git1234")


def absent(patch, folder):
    patch.setitem(sys.modules, "triton", None)


def broken(patch, folder):
    (folder / "triton.py").write_text("raise OSError('undefined symbol')")
    patch.syspath_prepend(folder)
    patch.delitem(sys.modules, "triton")


def unwritable_cache(patch, folder):
    patch.setenv("TRITON_CACHE_DIR", str(folder / "Python.h" / "cache"))


def no_compiler(patch, folder):
    patch.delenv("CC")
    patch.setenv("PATH", str(folder))
    patch.setattr(trial, "build_and_load", fail_with(RuntimeError("Failed to find C compiler")))


def no_compiler_for_the_next_launcher(patch, folder):
    """Triton 3.6, with the trial in its cache."""
    patch.setenv("CC", str(folder / "cc"))
    patch.setattr(sys.modules[SimpleNamespace.__module__], "make_launcher", None, raising=False)


def no_headers(patch, folder):
    (folder / "Python.h").unlink()
    patch.delenv("C_INCLUDE_PATH", raising=False)
    patch.setattr(sysconfig, "get_path", lambda *_: str(folder))
    patch.setattr(trial, "build_and_load", fail_with(subprocess.CalledProcessError(1, "gcc -l:libcuda.so.1")))


def no_libcuda(patch, folder):
    patch.setattr(trial, "build_and_load", fail_with(AssertionError("libcuda.so cannot found!")))


def unknown_card(patch, folder):
    patch.setattr(trial, "build_and_load", fail_with(RuntimeError("ptxas fatal: Value 'sm_999' is not defined")))


def test_a_working_toolchain_is_used(gpu):
    assert backend.uses_triton("auto", ON_A_GPU)


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (absent, r"not installed.*\.\[triton\]"),
        (too_old, r"3\.5\.1\S* is older than 3\.6.*\.\[triton\]"),
        (broken, "does not import.*undefined symbol"),
        (unwritable_cache, "TRITON_CACHE_DIR"),
        (no_compiler, "install gcc or clang"),
        (no_compiler_for_the_next_launcher, "install gcc or clang"),
        (no_headers, "python3-dev"),
        (no_libcuda, "TRITON_LIBCUDA_PATH"),
        (unknown_card, "sm_999"),
    ],
)
def test_an_obstacle_is_named_once(gpu, tmp_path, spoil, advice):
    spoil(gpu, tmp_path)
    with pytest.warns(UserWarning, match=f"slower PyTorch path.*{advice}"):
        assert not backend.uses_triton("auto", ON_A_GPU)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not backend.uses_triton("auto", ON_A_GPU)
    with pytest.raises(ValueError, match=f"backend='triton' cannot run.*{advice}"):
        backend.uses_triton("triton", ON_A_GPU)


@pytest.mark.gpu
def test_this_machine_has_no_obstacle():
    assert toolchain.obstacle_to_kernels(torch.device("cuda", 0)) is None


WITHOUT_A_COMPILER = """
import sys, warnings
import pytest, torch
from fla_layers import ops

def block(x, backend="auto"):
    y = ops.chunk_gla(x, x, x, ops.log_decay(x, backend=backend), backend=backend)[0]
    return ops.cumsum(ops.attention(y, x, x, causal=True, backend=backend)[0], backend=backend)

x = torch.randn(1, 70, 2, 16, device="cuda", requires_grad=True)
first = torch.compile(block, backend="aot_eager", fullgraph=True) if sys.argv[1] == "compiled" else block
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [(y := run(x), *torch.autograd.grad(y.sum(), x)) for run in (first, block, lambda x: block(x, "torch"))]
shown = [str(each.message) for each in caught if "slower PyTorch path" in str(each.message)]
assert len(shown) == 1 and "install gcc" in shown[0], shown
for result in results[:2]:
    torch.testing.assert_close(result, results[2], rtol=1e-3, atol=1e-2)
with pytest.raises(ValueError, match="install gcc"):
    block(x, "triton")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("first_call", ["eager", "compiled"])
def test_ops_run_without_a_c_compiler(tmp_path, first_call):
    run_python(WITHOUT_A_COMPILER, first_call, PATH=str(tmp_path), CC=None, TRITON_CACHE_DIR=str(tmp_path / "cache"))
