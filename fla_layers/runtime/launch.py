"""Repeats a launch without Triton's search for the right build, which can take longer than the kernel."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

MOST_REMEMBERED = 1024
_Launch = TypeVar("_Launch")


class Relaunch:
    """One kernel on one grid. Every call must have the same scalars, and tensors with the same `layout_of`."""

    def __init__(self, kernel: Any, programs: int, **options: Any) -> None:
        self._kernel, self._grid, self._options = kernel, (programs, 1, 1), options
        self._built: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self._built is not None:
            self._built(*arguments)
            return
        built = self._kernel[self._grid](*arguments, **self._options)
        if built is not None:  # the interpreter builds nothing
            self._built = built[self._grid]


def layout_of(x: Tensor | None) -> Hashable:
    """All that a build may depend on."""
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)


def remember(launches: dict[Hashable, _Launch], key: Hashable, launch: _Launch) -> _Launch:
    """Adds to a cache of bounded size. `launch` must keep no tensor alive."""
    if len(launches) >= MOST_REMEMBERED:
        launches.clear()
    launches[key] = launch
    return launch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.bound = {-1}  # the indices of devices; -1 is the CPU's


_thread = _Thread()


def on_device_of(x: Tensor) -> torch.cuda.device:
    """`torch.cuda.device_of(x)`, with a CUDA context bound to this thread."""
    guard = torch.cuda.device_of(x)
    if guard.idx not in _thread.bound:
        # A new thread is on device 0 without a context, and a guard that has nothing to switch binds none. Triton
        # needs one for its TMA descriptors. `set_device` always calls cudaSetDevice, which is legal in a capture.
        with guard:
            torch.cuda.set_device(guard.idx)
        _thread.bound.add(guard.idx)
    return guard
