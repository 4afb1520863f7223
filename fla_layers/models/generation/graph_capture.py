"""Captures a decoding step as a CUDA graph, straight from the driver.

`torch.cuda.CUDAGraph` takes over the device's random generator while it captures, so draws fail in other threads. If
the capture fails, they fail for good, and the allocator frees nothing any more. A decoding step draws nothing.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from ctypes import byref, c_ulonglong, c_void_p
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch.cuda._utils import _check_cuda, _get_gpu_runtime_library

_NON_BLOCKING = 1
_RELAXED = 2  # the mode of capture that forbids other threads least, and lets the allocator query its events
_capturing = Lock()  # freeing cached memory for one capture would spoil another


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
        """Overwrites the tensors of `result`. The GPU idles until the launch, so this takes the shortest ways."""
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


def obstacle_in_allocator(device: torch.device) -> str | None:
    """A graph's memory must stay where it is, which only the pools of PyTorch's own allocator ensure."""
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the GPU's allocator is {backend}, not PyTorch's native one"
    # Not every release says whether caching is off. Then it counts no allocation.
    before = _allocations(device)
    torch.empty(1, device=device)
    return "the GPU's caching allocator is turned off" if _allocations(device) == before else None


def _allocations(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]["allocated"]


class GraphCapture:
    """A stream and a pool of memory for one graph at a time. Both are kept for later calls.

    Graphs that are in use together cannot share either: cuBLAS has one workspace for each stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            self._stream, self._pool = private_stream(), torch.cuda.MemPool()
        # For each model, the kinds of step that have been captured here, and so need no warm-up.
        self.known_steps: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()

    @classmethod
    def borrow(cls, device: torch.device) -> "GraphCapture":
        try:
            return _idle[device].pop()
        except IndexError:
            return cls(device)

    def give_back(self) -> None:
        _idle[self._device].append(self)

    def free_memory(self) -> None:
        """Gives the pool and the allocator's cache back to the GPU. No graph captured so far may be replayed again."""
        with _capturing, torch.cuda.device(self._device):
            torch.cuda.current_stream().synchronize()  # graphs replay there, which the allocator does not know
            self._pool = torch.cuda.MemPool()
            torch.cuda.empty_cache()

    def warm_up(self, step: Callable[[], Any]) -> Any:
        """Runs `step`, which compiles its kernels and makes what is kept for this stream."""
        with self._on_stream():
            return step()

    def capture(self, step: Callable[[], Any]) -> DriverGraph:
        """Runs nothing on the GPU. It raises if `step` waits for the GPU, and then leaves no trace there."""
        with _capturing:
            free, total = torch.cuda.mem_get_info(self._device)
            if free < total // 4:
                torch.cuda.empty_cache()  # a capture can neither use cached memory nor free it
            with self._on_stream(), _without_autocast_cache(), torch.cuda.use_mem_pool(self._pool):
                return DriverGraph(step)

    def start(self, graph: DriverGraph) -> None:
        """Replays it after the current stream's work so far. That stream goes on beside it, until `join`."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            graph.replay()

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


_idle: defaultdict[torch.device, list[GraphCapture]] = defaultdict(list)


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """The cached copies of the weights may be freed while a graph still reads them."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
