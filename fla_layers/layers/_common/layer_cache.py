"""What all caches have in common: a call advances one wholly and once, or the cache refuses to go on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from typing import Any, TypeVar

import torch
from torch import Tensor

from fla_layers.ops._common.checks import check_integers

_Cache = TypeVar("_Cache", bound="LayerCache")
_Result = TypeVar("_Result")

FAILED_MIDWAY = "a call failed after it had begun to advance the cache"


class LayerCache:
    """What `layer.new_cache(rollback)` returns. A layer uses it within `advancing(cache)`.

    A call replaces the attributes' values. Where it overwrites what they hold, it first clears `_can_undo`.
    """

    def __init__(self, rollback: int = 0) -> None:
        check_integers(0, rollback=rollback)
        self.rollback = rollback
        self._made_in = _backward_pass()
        self._is_snapshot = False  # then each call on it is undone
        self._can_undo = True
        self._ran_with_gradients = True  # in the latest call
        self.reset()

    def reset(self) -> None:
        self._has_failed = False

    @property
    def batch_size(self) -> int | None:
        """None until the first call."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    def fork(self: _Cache, rows: Tensor | Sequence[int]) -> _Cache:
        raise NotImplementedError

    def drop(self, n: int) -> None:
        raise NotImplementedError

    def detach(self: _Cache) -> _Cache:
        raise NotImplementedError

    def reserve(self, tokens: int) -> None:
        raise NotImplementedError

    def __copy__(self: _Cache) -> _Cache:
        """Shares all values. A subclass sees to it that neither cache overwrites what the other reads."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _made_in=_backward_pass(), _is_snapshot=False)
        return copied

    def check_whole(self) -> None:
        if self._has_failed:
            raise ValueError(f"cache cannot be continued: {FAILED_MIDWAY}. Call reset(), and feed the text again")

    def check_may_advance(self) -> None:
        self.check_whole()
        if not torch.compiler.is_compiling() and not self._is_snapshot and _backward_pass() not in (-1, self._made_in):
            raise RuntimeError(
                "activation checkpointing runs a call again that has already advanced its cache. "
                "Pass no cache, or make one inside the checkpointed function"
            )


def advancing(cache: LayerCache | None) -> AbstractContextManager[None]:
    """Around all of a call that can fail. A failure is undone or, if it cannot be, makes later calls raise."""
    if cache is None:
        return nullcontext()
    cache.check_may_advance()
    # A compiled graph changes the cache only once it has run.
    return nullcontext() if torch.compiler.is_compiling() else _undone_on_failure(cache)


@contextmanager
def _undone_on_failure(cache: LayerCache) -> Iterator[None]:
    cache._can_undo, cache._ran_with_gradients = True, torch.is_grad_enabled()
    before = vars(cache).copy()
    try:
        yield
    except BaseException:
        vars(cache).update(before, _can_undo=cache._can_undo)
        cache._has_failed = not (cache._can_undo or cache._is_snapshot)
        raise
    if cache._is_snapshot:
        vars(cache).update(before)


def call_repeatably(call: Callable[[Any], _Result], cache: LayerCache | None, carries_gradients: bool) -> _Result:
    """`call(cache)`, in which a checkpoint may keep the cache to run it again, any number of times.

    So the call gets a copy, which then swaps contents with `cache` and stays as the call found it.
    """
    if cache is None or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return call(cache)
    result = call(copied := copy(cache))
    if carries_gradients and not copied._ran_with_gradients:
        raise ValueError("reentrant checkpointing came with a cache, whose gradients it loses; use the other kind")
    before = vars(cache).copy()
    vars(cache).update(vars(copied))
    vars(copied).update(before, _is_snapshot=True)
    return result


def _backward_pass() -> int:
    """Its number, or -1 outside one."""
    return -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()
