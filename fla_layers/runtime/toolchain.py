"""Finds out whether Triton can build and load kernels here, and what to install if it cannot."""

import os
import shutil
import sys
import sysconfig
import tempfile
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

_OLDEST_TRITON = (3, 6)
_GLUON_RELEASES = ((3, 6), (3, 9))  # on which those kernels have run
_INSTALL = (
    "install the Triton that your build of torch asks for, or in your clone of fla-layers, pip install '.[triton]'"
)


@cache
def obstacle_to_kernels(device: torch.device) -> str | None:
    """Launches nothing and makes no tensor, so a tracer or a CUDA graph capture may be the first to ask."""
    if obstacle := _obstacle_to_import():
        return obstacle
    if device.type == "cpu" and is_interpreting():
        return None
    if device.type != "cuda":
        return f"the input is on {device}, expected a CUDA device (or the CPU under TRITON_INTERPRET=1)"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    if is_interpreting():
        return None
    with torch.cuda.device(device):
        return _obstacle_in_cache() or _obstacle_to_building()


@cache
def is_interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@cache
def has_known_gluon() -> bool:
    """Gluon is experimental and has no interpreter. On other releases, the plain kernels run."""
    version = import_module("triton").__version__
    return tuple(map(int, version.split(".")[:2])) in _GLUON_RELEASES and not is_interpreting()


def _obstacle_to_import() -> str | None:
    try:
        if find_spec("triton") is None:
            return f"Triton is not installed; {_INSTALL}"
        version = import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
            return f"Triton {version} is older than {'.'.join(map(str, _OLDEST_TRITON))}; {_INSTALL}"
    except Exception as error:
        return f"Triton does not import ({_summary(error)}); {_INSTALL}"
    return None


def _obstacle_in_cache() -> str | None:
    import triton

    folder = triton.knobs.cache.dir
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"Triton cannot write to its cache ({_summary(error)}); set TRITON_CACHE_DIR to a writable folder"
    return None


def _obstacle_to_building() -> str | None:
    import triton

    try:
        driver = triton.runtime.driver.active
        # Older releases compile C for each new kernel, so a trial that is found in the cache would prove nothing.
        if hasattr(sys.modules[type(driver).__module__], "make_launcher") and (missing := _missing_c_tools()):
            return missing
        import_module("fla_layers.runtime.trial").build_and_load()
    except Exception as error:
        if "libcuda" in str(error) and isinstance(error, AssertionError | ImportError):
            return "Triton does not find libcuda.so.1; run ldconfig, or set TRITON_LIBCUDA_PATH to its folder"
        advice = _missing_c_tools() or _INSTALL
        return f"Triton cannot build a kernel ({_summary(error)}); {advice}"
    return None


def _missing_c_tools() -> str | None:
    import triton

    if triton.knobs.build.impl is not None:
        return None
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc or clang, or set CC to one"
    # Debian's default scheme names a folder without headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_path("include", scheme), *triton.knobs.build.backend_dirs]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        return "Triton needs Python.h: install Python's headers, such as the package python3-dev"
    return None


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
