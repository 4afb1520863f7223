"""The stream and the memory on which a decoding step is captured."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import torch

from fla_layers.models.generation.driver_graph import DriverGraph, private_stream

_capturing = Lock()  # freeing cached memory for one capture would spoil another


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
        self._graph: DriverGraph | None = None

    @classmethod
    def borrow(cls, device: torch.device) -> "GraphCapture":
        try:
            return _idle[device].pop()
        except IndexError:
            return cls(device)

    def give_back(self) -> None:
        self._graph = None
        _idle[self._device].append(self)

    def warm_up(self, step: Callable[[], Any]) -> Any:
        """Runs `step`, which compiles its kernels and makes what is kept for this stream."""
        self._graph = None
        with self._on_stream():
            return step()

    def capture(self, step: Callable[[], Any]) -> None:
        """Runs nothing on the GPU. It raises if `step` waits for the GPU, and then leaves no trace there."""
        with _capturing:
            free, total = torch.cuda.mem_get_info(self._device)
            if free < total // 4:
                torch.cuda.empty_cache()  # a capture can neither use cached memory nor free it
            with self._on_stream(), _without_autocast_cache(), torch.cuda.use_mem_pool(self._pool):
                self._graph = DriverGraph(step)

    def replay(self) -> Any:
        """Returns what the step returned. The next replay overwrites its tensors."""
        if self._graph is None:
            raise RuntimeError("replay came before capture")
        self._graph.replay()
        return self._graph.result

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
