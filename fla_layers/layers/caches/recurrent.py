"""The cache of a recurrence."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Protocol

import torch
from torch import Tensor

from fla_layers.layers.caches.base import LayerCache, checked_rows, storage_bytes
from fla_layers.layers.checks import is_being_captured
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.sequences import to_device

Tensors = tuple[Tensor, ...]


class Recurrence(Protocol):
    def __call__(
        self, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None, state: Tensors,
        *, keep_state: bool = True, in_place: bool = False,
    ) -> tuple[Tensor, Tensors]:  # fmt: skip
        """Maps inputs, each [B, T, ...], and a state, each [sequences, ...] or () at first, to (output, next state).

        Each part of the next state is a new tensor or, only if `in_place`, the old one overwritten. Without
        `keep_state` it may be left out.
        """


class RecurrentCache(LayerCache):
    """The cache of a layer that sums up its past in a state of fixed size.

    A recurrence cannot be undone, so the state lags up to `rollback` tokens behind. Their inputs wait beside it and
    run again in each call. Until `reserve`, no tensor is written in place: gradients flow from one call to the next.
    """

    grows = False

    def reset(self) -> None:
        super().reset()
        self._state: Tensors = ()
        self.waiting: Tensors = ()  # the mask of the droppable tokens, then their inputs
        self._reserved = False
        self._owns_state = False  # of `_state`, which may then be overwritten

    @property
    def state(self) -> Tensors:
        """Tensors that no later call changes."""
        self.check_whole()
        return tuple(x.clone() for x in self._state) if self._owns_state else self._state

    @state.setter
    def state(self, state: Tensors) -> None:
        if not isinstance(state, tuple | list) or not all(isinstance(x, Tensor) for x in state):
            raise TypeError(
                f"state is a {type(state).__name__}, expected a tuple of tensors such as (matrix, *cache.state[1:])"
            )
        self._state, self._owns_state = tuple(state), False

    @property
    def batch_size(self) -> int | None:
        held = self._state + self.waiting
        return held[0].shape[0] if held else None

    @property
    def nbytes(self) -> int:
        return storage_bytes(self._state + self.waiting)

    @property
    def steps_in_place(self) -> bool:
        """Whether the next one-token call writes where the last one did."""
        return self._owns_state and not self.rollback

    def __copy__(self) -> "RecurrentCache":
        copied = super().__copy__()
        copied.state = self.state
        return copied

    def fork(self, rows: Tensor | Sequence[int]) -> "RecurrentCache":
        rows = checked_rows(rows, self.batch_size)
        self.check_whole()
        return self._mapped(lambda x: x.index_select(0, to_device(rows, x.device)), self._state)

    @classmethod
    def joined(cls, caches: Sequence["RecurrentCache"]) -> "RecurrentCache":
        parts = zip(*(cache.state for cache in caches), strict=True)
        return caches[0]._mapped(lambda x: x, tuple(map(torch.cat, parts)))

    def drop(self, n: int) -> None:
        droppable = self.waiting[0].shape[1] if self.waiting else 0
        self._check_drop(n, droppable)
        self.waiting = tuple(x[:, : droppable - n] for x in self.waiting)

    def detach(self) -> "RecurrentCache":
        return self._mapped(Tensor.detach, self.state)

    def _mapped(self, function: Callable[[Tensor], Tensor], state: Tensors) -> "RecurrentCache":
        """A cache of the same class, with nothing reserved."""
        other = super().__copy__()
        other.state, other.waiting = tuple(map(function, state)), tuple(map(function, self.waiting))
        other._reserved = False
        return other

    def reserve(self, tokens: int) -> None:
        """From now on, one-token calls under `torch.no_grad()` overwrite the state, so a CUDA graph can replay them.

        Any other call moves the state to new memory. With a rollback, nothing changes.
        """
        check_integers(0, tokens=tokens)
        if not tokens or self.rollback:
            return
        self._reserved = True
        if self._state and not self._may_overwrite():
            # Also turns gradients on, so that the copy keeps those of earlier calls.
            with torch.inference_mode(False):
                self._state = tuple(x.clone(memory_format=torch.contiguous_format) for x in self._state)
            self._owns_state = True

    def _may_overwrite(self) -> bool:
        if not self._owns_state or torch.compiler.is_compiling():
            return self._owns_state
        return not self._state[0].is_inference() or torch.is_inference_mode_enabled()

    def _step_in_place(self, recurrence: Recurrence, inputs: Tensors, mask: Tensor | None) -> Tensor:
        self._can_undo = False
        held = tuple(x.detach() if x.requires_grad else x for x in self._state)
        output, state = recurrence(inputs, mask, None, held, in_place=True)
        state = tuple(
            new if new is old or new.dtype != old.dtype else old.copy_(new)
            for old, new in zip(held, state, strict=True)
        )
        if torch.compiler.is_compiling() or not all(map(is_, state, self._state)):
            self._state = state
        return output

    def advance(
        self, recurrence: Recurrence, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Runs `recurrence` on the tokens that follow the cached ones and returns their output."""
        batch, time = inputs[0].shape[:2]
        if cu_seqlens is not None or not self._state or self._state[0].shape[0] != batch:
            self.check_rows_continue(inputs[0], cu_seqlens)
        settles_at_once = not self.rollback and not self.waiting
        is_step = time == 1 and cu_seqlens is None
        is_static = is_step and self._reserved and settles_at_once and not torch.is_grad_enabled()
        if is_static and self._may_overwrite():
            return self._step_in_place(recurrence, inputs, mask)
        if is_step and self._state and is_being_captured(inputs[0]):
            raise ValueError(
                "cache cannot be captured in a CUDA graph, expected rollback=0, reserve(tokens) and torch.no_grad()"
            )
        self._owns_state = False
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Tensors made in inference mode cannot be saved for a backward pass.
            self.state = tuple(x.clone() if x.is_inference() else x for x in self._state)
        if settles_at_once:
            output, self._state = recurrence(inputs, mask, cu_seqlens, self._state)
            if is_static:  # the state may be a view of something else
                self._state, self._owns_state = tuple(x.clone() for x in self._state), True
            return output
        if cu_seqlens is not None:
            raise ValueError("cu_seqlens came with a cache that holds droppable tokens, expected one with rollback=0")

        tokens = (inputs[0].new_ones(batch, time, dtype=torch.bool) if mask is None else mask, *inputs)
        if self.waiting:
            tokens = tuple(torch.cat(pair, 1) for pair in zip(self.waiting, tokens, strict=True))
        total = tokens[0].shape[1]
        cut = max(total - self.rollback, 0)
        settled = tuple(x[:, :cut] for x in tokens)
        waiting = tuple(x[:, cut:].clone() for x in tokens)  # a view would keep the whole prompt alive
        settled_output, state = recurrence(settled[1:], settled[0], None, self.state)
        # Not the copies that are kept: a recurrence may change its inputs.
        waiting_output, _ = recurrence(tuple(x[:, cut:] for x in tokens[1:]), waiting[0], None, state)
        self.state, self.waiting = state, waiting
        return torch.cat([settled_output, waiting_output], 1)[:, total - time :]
