"""Captures CUDA graphs without `torch.cuda.graph`, which first waits for the GPU and frees all cached memory."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch

_WAIT = "called a synchronizing"


class Recorder:
    """A stream and a pool of memory for one graph at a time. Both are kept for later calls.

    Graphs that are in use together cannot share either: cuBLAS has one workspace for each stream, and some releases of
    PyTorch free it with any graph that was captured there.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts only as long as one of its graphs
        self._graph: torch.cuda.CUDAGraph | None = None
        self._is_sound = True

    @classmethod
    def borrow(cls, device: torch.device) -> "Recorder":
        return _idle[device].pop() if _idle[device] else cls(device)

    def give_back(self) -> None:
        self._graph = None
        if self._is_sound:
            _idle[self._device].append(self)

    def rehearse(self, step: Callable[[], Any]) -> tuple[Any, list[str]]:
        """Runs `step`, which compiles its kernels. Also returns where it waits for the GPU, which a graph cannot."""
        self._graph = None
        with self._on_stream(), _watching_for_waits() as waits:
            return step(), waits

    def capture(self, step: Callable[[], Any]) -> Any:
        """Runs nothing on the GPU. Each replay fills the tensors that this returns."""
        free, total = torch.cuda.mem_get_info(self._device)
        if free < total // 4:
            torch.cuda.empty_cache()  # a capture can neither use cached memory nor free it
        graph, self._is_sound = torch.cuda.CUDAGraph(), False
        with self._on_stream(), _without_autocast_cache():
            graph.capture_begin(None if self._first is None else self._first.pool(), capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        self._graph, self._first, self._is_sound = graph, self._first or graph, True
        return output

    def replay(self) -> None:
        if self._graph is None:
            raise RuntimeError("replay came before capture")
        self._graph.replay()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


_idle: defaultdict[torch.device, list[Recorder]] = defaultdict(list)


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """The cached copies of the weights may be freed while a graph still reads them."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def _watching_for_waits() -> Iterator[list[str]]:
    """Collects the lines of code at which this thread waits for the GPU."""
    waits: list[str] = []
    mode, thread, show = torch.cuda.get_sync_debug_mode(), get_ident(), warnings.showwarning

    def note(message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if not str(message).startswith(_WAIT):
            show(message, category, filename, lineno, *rest)
        elif get_ident() == thread:
            waits.append(f"{filename}:{lineno}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WAIT)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
