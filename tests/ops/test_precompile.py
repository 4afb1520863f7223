"""The dry run that lets an op's kernels compile side by side."""

import gc
import threading
import weakref

import pytest
import torch
from triton import knobs

from fla_layers import ops
from fla_layers.runtime import op, precompile
from fla_layers.runtime.launch import Launch
from tests.helpers import DEVICE
from tests.ops.calls import bound, calls

SLOW = ["chunk_gated_delta_rule", "chunk_kda", "attention", "gated_rms_norm", "rms_norm_linears", "normed_rotary"]
NAMES = ["chunk_gla", "swiglu", "short_convolution", "linear_cross_entropy"]
NAMES += [pytest.param(name, marks=pytest.mark.slow) for name in SLOW]


@pytest.fixture
def builds(monkeypatch):
    """The kernels that dry runs ask for. None is built."""
    asked = []
    monkeypatch.setattr(op, "can_precompile", lambda *_: True)
    monkeypatch.setattr(Launch, "_build", lambda launch, _: asked.append(launch._kernel.__name__))
    return asked


def both_passes(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves)[0]
    return output, *torch.autograd.grad(output, leaves, output.detach(), materialize_grads=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_dry_run_asks_for_each_kernel_and_changes_nothing(name, builds, monkeypatch):
    function, inputs = bound(calls()[name], "triton")
    before, launched, call = [x.clone() for x in inputs], [], Launch.__call__
    first = both_passes(function, inputs)
    monkeypatch.setattr(Launch, "__call__", lambda x, *rest: launched.append(x._kernel.__name__) or call(x, *rest))
    torch.testing.assert_close(both_passes(function, before), first, rtol=0, atol=0)
    assert sorted(builds) == sorted(launched) and launched


def test_only_a_new_kind_of_call_with_gradients_has_a_dry_run(builds):
    def count(time, size, learns=True):
        builds.clear()
        ops.log_decay(torch.ones(1, time, size, device=DEVICE, requires_grad=learns), backend="triton")
        return len(builds)

    assert [count(3, 4, False), count(3, 4), count(5, 4), count(5, 8)] == [0, 2, 0, 2]


def test_builds_run_together_hold_no_tensor_and_may_fail(monkeypatch):
    def build(*_):
        alive.append(references[0]() is not None)
        barrier.wait()
        met.append(True)
        raise ValueError

    def work():
        references.append(weakref.ref(x := torch.ones(1, device=DEVICE)))
        for _ in range(2):
            Launch(type("Kernel", (), {"arg_names": []}), 1, x.device)(x, (x, 1))
        raise MemoryError

    references, alive, met, barrier = [], [], [], threading.Barrier(2, timeout=5)
    monkeypatch.setattr(precompile, "_cores", lambda: 2)
    monkeypatch.setattr(Launch, "_build", build)
    precompile.compile_launches_of(work)
    assert alive == [False] * 2 and met == [True] * 2 and precompile.dry_run.builds is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["chunk_gla", "chunk_gated_delta_rule", "attention", "gated_rms_norm"])
def test_the_launches_find_their_builds_and_take_no_more_memory(name, monkeypatch):
    def peak():
        torch.ones(1, device="cuda", requires_grad=True).exp().backward()  # its thread may hold the last gradients
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        both_passes(function, inputs)
        return torch.cuda.max_memory_allocated() - before

    (function, inputs), threads = bound(calls(192, 56)[name], "triton", torch.bfloat16), []  # a size of its own
    ops.log_decay(torch.ones(1, device="cuda"))  # Triton's trial kernel
    monkeypatch.setattr(knobs.compilation, "listener", lambda **_: threads.append(threading.current_thread().name))
    assert peak() <= peak()
    assert threads and all(name.startswith("ThreadPoolExecutor") for name in threads)


@pytest.mark.gpu
def test_a_capture_has_no_dry_run(monkeypatch):
    x = torch.ones(4, 8, device="cuda", requires_grad=True)
    ops.log_decay(x.detach())
    monkeypatch.setattr(op, "compile_launches_of", lambda _: pytest.fail("a dry run"))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ops.log_decay(x)
