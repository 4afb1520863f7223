"""A CUDA graph straight from the driver.

`torch.cuda.CUDAGraph` takes over the device's random generator while it captures, so draws fail in other threads. If
the capture fails, they fail for good, and the allocator frees nothing any more. A decoding step draws nothing.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from ctypes import byref, c_ulonglong, c_void_p
from functools import cache
from typing import Any

import torch
from torch.cuda._utils import _check_cuda, _get_gpu_runtime_library

_NON_BLOCKING = 1
_RELAXED = 2  # the mode of capture that forbids other threads least, and lets the allocator query its events


class DriverGraph:
    """Captures what `work` queues on the current stream, and holds its result. It keeps no other memory alive."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._device = torch.cuda.current_device()
        stream, graph, self._executable = self._current_stream(), c_void_p(), c_void_p()
        try:
            try:
                _check_cuda(_driver("StreamBeginCapture")(stream, _RELAXED))
                self.result = work()
            finally:
                status = _driver("StreamEndCapture")(stream, byref(graph))
            _check_cuda(status)
            _check_cuda(_driver("GraphInstantiateWithFlags")(byref(self._executable), graph, c_ulonglong(0)))
        finally:
            if graph:
                _driver("GraphDestroy")(graph)
        weakref.finalize(self, _driver("GraphExecDestroy"), self._executable).atexit = False

    def replay(self) -> None:
        """The GPU idles until the launch, so this takes the shortest ways."""
        with nullcontext() if torch._C._cuda_getDevice() == self._device else torch.cuda.device(self._device):
            _check_cuda(_driver("GraphLaunch")(self._executable, self._current_stream()))

    def _current_stream(self) -> c_void_p:
        return c_void_p(torch._C._cuda_getCurrentRawStream(self._device))


def private_stream() -> torch.cuda.Stream:
    """On the current device. PyTorch hands out the same 32 streams to all, and a capture would take in their work."""
    torch.cuda.mem_get_info()  # binds the device's context to this thread
    stream = c_void_p()
    _check_cuda(_driver("StreamCreateWithPriority")(byref(stream), _NON_BLOCKING, 0))
    return torch.cuda.ExternalStream(stream.value)


@cache
def _driver(name: str) -> Callable[..., int]:
    symbol = f"hip{name}" if torch.version.hip else f"cu{name}{'_v2' * (name == 'StreamBeginCapture')}"
    return getattr(_get_gpu_runtime_library(), symbol)
