"""What all caches have in common: a call advances one wholly and once, or the cache refuses to go on."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.runtime.checks import INDEX_DTYPES, check_dtype, check_integers, check_shape
from fla_layers.runtime.export import is_exporting

_Cache = TypeVar("_Cache", bound="LayerCache")
_Result = TypeVar("_Result")

FAILED_MIDWAY = "a call failed after it had begun to advance the cache"
NEEDS_RESET = f"cache cannot be continued: {FAILED_MIDWAY}. Call reset(), and feed the text again"
_NO_PASS, _UNKNOWN_PASS = -1, -2


class LayerCache:
    """What `layer.new_cache(rollback)` returns. `Mixer.forward` uses it within `advancing(cache)`.

    A call replaces the attributes' values. Where it overwrites what they hold, it first clears `_can_undo`.

    Attributes:
        grows: Whether `reserve` costs memory for each token.
        window: If tokens are forgotten, how many of the latest are needed.
    """

    grows = True
    window: int | None = None
    is_tree = False  # stands in for any cache, while a tree of shared prefixes is computed
    rotations: dict | None = None  # if all layers get the same positions: the rotary tables so far, and their makers

    def __init__(self, rollback: int = 0) -> None:
        check_integers(0, rollback=rollback)
        self.rollback = rollback
        self._made_in = _backward_pass()
        self._is_snapshot = False  # then each call on it is undone
        self._can_undo = True
        self._ran_reentrant = False  # whether the latest call was the first run of a reentrant checkpoint
        self.reset()

    def reset(self) -> None:
        """Empties the cache."""
        self._has_failed = False

    @property
    def batch_size(self) -> int | None:
        """None until the first call."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The bytes of storage that this cache keeps alive."""
        raise NotImplementedError

    @property
    def steps_in_place(self) -> bool:
        """Whether the next one-token call writes where the last one did, and changes nothing on the host."""
        return False

    def fork(self: _Cache, rows: Tensor | Sequence[int]) -> _Cache:
        """A new cache whose row i continues row `rows[i]` of this one."""
        raise NotImplementedError

    @classmethod
    def joined(cls: type[_Cache], caches: Sequence[_Cache]) -> _Cache:
        """A new cache with the rows of all `caches`, none of which is empty or has a rollback."""
        raise NotImplementedError

    def drop(self, n: int) -> None:
        """Forgets the last `n` tokens, masked ones included."""
        raise NotImplementedError

    def detach(self: _Cache) -> _Cache:
        """A cache with the same contents through which no gradient flows back."""
        raise NotImplementedError

    def reserve(self, tokens: int) -> None:
        """Prepares for `tokens` one-token calls."""

    def __copy__(self: _Cache) -> _Cache:
        """Shares all values. A subclass sees to it that neither cache overwrites what the other reads."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _made_in=_backward_pass(), _is_snapshot=False, _ran_reentrant=False)
        return copied

    def check_whole(self) -> None:
        """Raises if a call failed midway and could not be undone."""
        if self._has_failed:
            raise ValueError(NEEDS_RESET)

    def check_may_advance(self) -> None:
        """As `check_whole`, and raises if activation checkpointing is repeating a call that advanced the cache."""
        self.check_whole()
        if self._is_snapshot:
            return
        if not torch.compiler.is_compiling():
            _refuse_second_run(self._made_in)
        elif torch.is_grad_enabled() and self._made_in == _NO_PASS and not is_exporting():
            torch._assert_async(_is_first_run(), "a second run")  # this keeps the op in the graph

    def check_rows_continue(self, x: Tensor, cu_seqlens: Tensor | None) -> int:
        """Returns the number of sequences in `x`, each of which continues a row of this cache, or raises."""
        held = self.batch_size
        if cu_seqlens is None:
            if held is not None and held != x.shape[0]:  # the compiler gets `in` wrong for symbolic sizes
                raise ValueError(f"x has batch size {x.shape[0]}, expected the cache's {held}; see cache.fork(rows)")
            return x.shape[0]
        sequences = cu_seqlens.shape[0] - 1
        if self.rollback:
            raise ValueError(f"cu_seqlens came with a cache of rollback={self.rollback}, expected one with rollback=0")
        if held is not None and held != sequences:
            raise ValueError(f"cu_seqlens has {sequences} sequences, expected the cache's {held}; see cache.fork(rows)")
        return sequences

    def _check_drop(self, n: int, droppable: int) -> None:
        check_integers(0, n=n)
        if n > droppable:
            raise ValueError(f"n is {n}, expected at most the {droppable} tokens held for rollback={self.rollback}")


def advancing(cache: LayerCache | None) -> AbstractContextManager[None]:
    """Around all of a call that can fail. A failure is undone or, if it cannot be, makes later calls raise."""
    if cache is None or cache.is_tree:
        return nullcontext()
    is_compiling = torch.compiler.is_compiling()
    if cache._has_failed or is_compiling or torch._C._current_graph_task_id() != _NO_PASS:
        cache.check_may_advance()
    cache._ran_reentrant = not torch.is_grad_enabled()
    if is_compiling:
        # A graph changes the cache only once it has run. It cannot undo that, so a snapshot serves once.
        cache._is_snapshot = False
        return nullcontext()
    # Unlike `no_grad`, an `autograd.Function` turns forward mode off too.
    cache._ran_reentrant &= not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return _UndoneOnFailure(cache)


class _UndoneOnFailure:
    def __init__(self, cache: LayerCache) -> None:
        self._cache = cache

    def __enter__(self) -> None:
        self._cache._can_undo = True
        self._before = vars(self._cache).copy()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        cache = self._cache
        if failure is not None:
            vars(cache).update(self._before, _can_undo=cache._can_undo)
            cache._has_failed = not (cache._can_undo or cache._is_snapshot)
        elif cache._is_snapshot:
            vars(cache).update(self._before)


def call_repeatably(call: Callable[[Any], _Result], cache: LayerCache | None, carries_gradients: bool) -> _Result:
    """`call(cache)`, in which a checkpoint may keep the cache to run it again, any number of times.

    So the call gets a copy, which then swaps contents with `cache` and stays as the call found it.
    """
    if cache is None or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return call(cache)
    result = call(copied := copy(cache))
    if carries_gradients and copied._ran_reentrant:
        raise ValueError("reentrant checkpointing came with a cache, whose gradients it loses; use the other kind")
    before = vars(cache).copy()
    vars(cache).update(vars(copied))
    vars(copied).update(before, _is_snapshot=True)
    return result


def _backward_pass() -> int:
    """The number of the one that is running."""
    return _UNKNOWN_PASS if torch.compiler.is_compiling() else torch._C._current_graph_task_id()


def _refuse_second_run(cache_made_in: int) -> None:
    if torch._C._current_graph_task_id() not in (_NO_PASS, cache_made_in):
        raise RuntimeError(
            "activation checkpointing runs a call again that has already advanced its cache. "
            "Pass no cache, or make one inside the checkpointed function"
        )


@torch.library.custom_op("fla_layers::is_first_run", mutates_args=())
def _is_first_run() -> Tensor:
    _refuse_second_run(_NO_PASS)
    return torch.ones((), dtype=torch.bool, device="cpu")


_is_first_run.register_fake(lambda: torch.ones((), dtype=torch.bool, device="cpu"))


class Droppable(NamedTuple):
    tokens: int = 0
    masked: Tensor | None = None  # [B, at most `tokens`], for the latest of them; those before are all real

    def after(self, tokens: int, mask: Tensor | None, rollback: int) -> "Droppable":
        """After a call of `tokens` more."""
        if not rollback:
            return Droppable() if self.tokens else self
        if mask is None:
            masked = None if self.masked is None else F.pad(self.masked, (0, min(tokens, rollback)))
        else:
            masked = ~mask[:, -rollback:]
            masked = masked if self.masked is None else torch.cat([self.masked, masked], 1)
        return Droppable(min(self.tokens + tokens, rollback), None if masked is None else masked[:, -rollback:])

    def without(self, n: int) -> tuple["Droppable", Tensor | None]:
        """What is left after dropping `n`, and how many of each row's dropped tokens were masked."""
        if self.masked is None:
            return Droppable(self.tokens - n), None
        kept = max(self.masked.shape[1] - n, 0)
        return Droppable(self.tokens - n, self.masked[:, :kept]), self.masked[:, kept:].sum(1)

    def fork(self, rows: Tensor | list[int]) -> "Droppable":
        return self if self.masked is None else Droppable(self.tokens, self.masked[rows])


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    storages = [x.untyped_storage() for x in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def checked_rows(rows: Tensor | Sequence[int], batch_size: int | None) -> Tensor:
    if not isinstance(rows, Tensor):
        rows = torch.tensor(rows, dtype=None if len(rows) else torch.int64, device="cpu")
    check_dtype("rows", rows, INDEX_DTYPES)
    check_shape("rows", rows, new_batch=None)
    if batch_size is not None and rows.is_cpu and ((rows < 0) | (rows >= batch_size)).any():
        raise ValueError(f"rows is {rows.tolist()}, expected indices from 0 to {batch_size - 1}")
    return rows
