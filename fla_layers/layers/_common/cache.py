"""What a layer remembers between calls."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fla_layers.layers._common.checks import check_integers
from fla_layers.ops._common.checks import INDEX_DTYPES, check_dtype, check_shape

Tensors = tuple[Tensor, ...]
# (inputs, each [B, T, ...]; mask [B, T]; state, each [B, ...], or () at the start) -> (output [B, T, ...], next state)
Recurrence = Callable[[Tensors, Tensor | None, Tensors], tuple[Tensor, Tensors]]


class LayerCache(Protocol):
    """What `layer.new_cache(rollback)` returns."""

    rollback: int

    @property
    def batch_size(self) -> int | None: ...

    def fork(self, rows: Tensor | Sequence[int]) -> "LayerCache": ...

    def drop(self, n: int) -> None: ...

    def detach(self) -> "LayerCache": ...

    def reset(self) -> None: ...


class RecurrentCache:
    """The cache of a layer that sums up its past in a state of fixed size.

    A recurrence cannot be undone, so the state lags up to `rollback` tokens behind. Their inputs wait beside it and
    run again in each call. No tensor is ever written in place: gradients flow from one call to the next.
    """

    def __init__(self, rollback: int = 0) -> None:
        check_integers(0, rollback=rollback)
        self.rollback = rollback
        self.state: Tensors = ()
        self.waiting: Tensors = ()  # the mask of the droppable tokens, then their inputs

    @property
    def batch_size(self) -> int | None:
        """None until the first call."""
        held = self.state + self.waiting
        return held[0].shape[0] if held else None

    def fork(self, rows: Tensor | Sequence[int]) -> "RecurrentCache":
        """A new cache whose row i continues row `rows[i]` of this one."""
        rows = _checked_rows(rows, self.batch_size)
        forked = RecurrentCache(self.rollback)
        forked.state = tuple(x.index_select(0, rows.to(x.device)) for x in self.state)
        forked.waiting = tuple(x.index_select(0, rows.to(x.device)) for x in self.waiting)
        return forked

    def drop(self, n: int) -> None:
        """Forgets the last `n` tokens, masked ones included."""
        check_integers(0, n=n)
        droppable = self.waiting[0].shape[1] if self.waiting else 0
        if n > droppable:
            raise ValueError(f"n is {n}, expected at most the {droppable} tokens held for rollback={self.rollback}")
        self.waiting = tuple(x[:, : droppable - n] for x in self.waiting)

    def detach(self) -> "RecurrentCache":
        """A cache with the same contents through which no gradient flows back."""
        detached = RecurrentCache(self.rollback)
        detached.state = tuple(x.detach() for x in self.state)
        detached.waiting = tuple(x.detach() for x in self.waiting)
        return detached

    def reset(self) -> None:
        self.state = self.waiting = ()

    def advance(self, recurrence: Recurrence, inputs: Tensors, mask: Tensor | None) -> Tensor:
        """Runs `recurrence` on the tokens that follow the cached ones and returns their output."""
        batch, time = inputs[0].shape[:2]
        if self.batch_size not in (None, batch):
            raise ValueError(f"x has batch size {batch}, expected the cache's {self.batch_size}; see cache.fork(rows)")
        if not self.rollback and not self.waiting:
            output, self.state = recurrence(inputs, mask, self.state)
            return output

        tokens = (inputs[0].new_ones(batch, time, dtype=torch.bool) if mask is None else mask, *inputs)
        if self.waiting:
            tokens = tuple(torch.cat(pair, 1) for pair in zip(self.waiting, tokens, strict=True))
        total = tokens[0].shape[1]
        cut = max(total - self.rollback, 0)
        settled = tuple(x[:, :cut] for x in tokens)
        waiting = tuple(x[:, cut:].clone() for x in tokens)  # a view would keep the whole prompt alive
        settled_output, state = recurrence(settled[1:], settled[0], self.state)
        waiting_output, _ = recurrence(waiting[1:], waiting[0], state)
        self.state, self.waiting = state, waiting
        return torch.cat([settled_output, waiting_output], 1)[:, total - time :]


def _checked_rows(rows: Tensor | Sequence[int], batch_size: int | None) -> Tensor:
    if not isinstance(rows, Tensor):
        rows = torch.tensor(rows, dtype=None if len(rows) else torch.int64, device="cpu")
    check_dtype("rows", rows, INDEX_DTYPES)
    check_shape("rows", rows, new_batch=None)
    if batch_size is not None and rows.is_cpu and ((rows < 0) | (rows >= batch_size)).any():
        raise ValueError(f"rows is {rows.tolist()}, expected indices from 0 to {batch_size - 1}")
    return rows
