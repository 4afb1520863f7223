"""The cache of softmax attention: keys and values in levels that forked rows share."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fla_layers.layers.caches import level_compaction as compaction
from fla_layers.layers.caches.base import (
    Droppable,
    LayerCache,
    advancing,
    checked_rows,
    storage_bytes,
)
from fla_layers.layers.caches.level_storage import CacheLevel, Tail
from fla_layers.layers.checks import boolean_mask, is_being_captured
from fla_layers.layers.parts.positions import inverse, token_positions
from fla_layers.ops import cascade_attention
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.checks import check_boundaries, check_device, check_dtype, check_integers, check_shape
from fla_layers.runtime.sequences import index_table, owners, sequence_lengths

_FEW_LEVELS = 4
_FIRST_TAIL = 64


class LevelCache(LayerCache):
    """Holds each key once, however many rows continue from it.

    A call of several tokens, or one that needs gradients, adds its keys as a level. Other calls write in place into a
    tail. Inside, rows are kept in tree order, in which the rows that share a group of keys are neighbours.

    Attributes:
        forgets: Whether keys that have left the window are freed.
    """

    forgets = True

    @classmethod
    def holding(cls, levels: Sequence[CacheLevel], lengths: list[int], window: int | None) -> "LevelCache":
        """A cache whose rows have `lengths` keys in `levels`, of which there is at least one."""
        cache, k, v = cls(), levels[0].k, levels[0].v
        cache._adapt_to(k[None], v[None], len(lengths), window)
        cache.levels, cache._lengths = levels, index_table(lengths, k.device)
        return cache

    def reset(self) -> None:
        super().reset()
        # Caches share these values, so all but the tail are replaced and never changed.
        self.levels: Sequence[CacheLevel] = ()
        self._tail: Tail | None = None
        self._next_tail = 0  # what `reserve` asked for before the number of rows was known
        self._like: tuple[Tensor, Tensor] | None = None  # keys and values of no tokens: [0, Hkv, K or V]
        self.window: int | None = None
        self._lengths: Tensor | None = None  # without the tail
        self._droppable = Droppable()
        self._places: list[int] = []  # each row's place in tree order
        self._tree_order: tuple[Tensor, Tensor] | None = None  # (row at each place, `_places`); None for the identity

    @property
    def batch_size(self) -> int | None:
        return None if self._like is None else len(self._places)

    @property
    def lengths(self) -> Tensor | None:
        """The number of unmasked tokens in each row. None until the first call."""
        if self._tail is None or self._lengths is None:
            return self._lengths
        return self._lengths + self._in_row_order(self._tail.used)

    @property
    def nbytes(self) -> int:
        """The bytes of key and value storage that this cache keeps alive, spare capacity included."""
        levels = self.levels if self._tail is None else [*self.levels, self._tail.level]
        return storage_bytes(x for level in levels for x in (level.k, level.v))

    @property
    def steps_in_place(self) -> bool:
        """Whether the next one-token call, if it fits, writes into the same tensors as the last one."""
        return self._tail is not None and not self.rollback

    def positions_of(self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
        """The [B, T] positions of the tokens `x`, if they come next."""
        self.check_rows_continue(x, cu_seqlens)
        return token_positions(x, mask, cu_seqlens, self.lengths)

    def __copy__(self) -> "LevelCache":
        self._seal()
        return super().__copy__()

    def fork(self, rows: Tensor | Sequence[int]) -> "LevelCache":
        """A new cache whose row i continues row `rows[i]` of this one. It copies no keys."""
        chosen = checked_rows(rows.cpu() if isinstance(rows, Tensor) else rows, self.batch_size).tolist()
        forked = copy(self)
        if self._lengths is None:
            return forked
        device = self._lengths.device
        parents = [self._places[row] for row in chosen]
        children = [0] * len(self._places)
        for parent in parents:
            children[parent] += 1
        first_child = [0, *accumulate(children)]
        forked.levels = [level.forked(first_child) for level in self.levels]

        order = sorted(range(len(chosen)), key=parents.__getitem__)
        forked._places = sorted(range(len(chosen)), key=order.__getitem__)
        in_order = parents == sorted(parents)
        forked._tree_order = None if in_order else (index_table(order, device), index_table(forked._places, device))
        table = index_table(chosen, device)
        forked._lengths, forked._droppable = self._lengths.index_select(0, table), self._droppable.fork(table)
        return forked

    def read(self, row: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Copies of a row's keys and values from one position up to another, if none has been forgotten."""
        self._seal()
        return compaction.read(self.levels, self._places[row], start, stop)

    def drop(self, n: int) -> None:
        self._check_drop(n, self._droppable.tokens)
        if not n or self._lengths is None:
            return
        self._seal()
        self._droppable, masked = self._droppable.without(n)
        counts = [n] * len(self._places)
        if masked is not None:
            for place, count in zip(self._places, masked.tolist(), strict=True):
                counts[place] -= count
        self.levels = compaction.without_latest(self.levels, counts)
        self._lengths = self._lengths - (n if masked is None else n - masked)

    def detach(self) -> "LevelCache":
        detached = copy(self)
        detached.levels = [level.detached() for level in self.levels]
        return detached

    def reserve(self, tokens: int) -> None:
        """Allocates memory for `tokens` one-token calls without gradients.

        They all have the same shapes, change only tensors on the device and never wait for it, so a CUDA graph can
        replay them. Any other change to the cache, or a fork of it, gives that up.
        """
        check_integers(0, tokens=tokens)
        if self._like is None or self._lengths is None:
            self._next_tail = tokens
            return
        # Once a tail has been captured, each call outside the graph has to wait for the device.
        fits = self._tail is not None and not self._tail.captured and self._tail.fits(tokens)
        if not tokens or not self._places or fits:
            return
        self._seal()
        self._forget()
        levels, rows = compaction.with_small_levels_joined(self.levels), len(self._places)
        # A short last level moves into the tail, which spares each step a launch.
        if not levels or levels[-1].requires_grad or (moved := compaction.depth(levels[-1])) > compaction.SHORT:
            self.levels, self._tail = levels, Tail(self._like, rows, tokens, levels)
            return
        tail = Tail(self._like, rows, moved + tokens, levels[:-1])
        targets = [*range(rows)]
        # Often only that level needed the tree order, which costs each step four launches.
        if self._tree_order is not None and compaction.allow_row_order(levels[:-1], self._places):
            targets.sort(key=self._places.__getitem__)
            self._places, self._tree_order = [*range(rows)], None
        tail.begin_with(compaction.join(levels[-1:], [*range(rows + 1)]), targets)
        self.levels, self._tail = levels[:-1], tail
        self._lengths = self._lengths - self._in_row_order(tail.used)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        sink: Tensor | None = None,
        softcap: float | None = None,
        backend: Backend = "auto",
    ) -> Tensor:
        """Appends `k` and `v`, and attends causally over the past and them. A call that fails changes nothing.

        Args:
            q: [B, T, H, K]. The result is [B, T, H, V].
            k, v: [B, T, Hkv, K] and [B, T, Hkv, V].
            mask: [B, T], zero at tokens to skip. They may hold NaN, and their output is zero.
            cu_seqlens: Boundaries within a batch of one row. Sequence n, which may be empty, continues row n.
            window: How many keys a query sees, its own included. It is the same in all calls.
            sink, softcap: As in `cascade_attention`.
        """
        q, k, v = self._checked(q, k, v, cu_seqlens, window)
        mask = None if mask is None else boolean_mask(mask, q)
        rows = self.check_rows_continue(q, cu_seqlens)
        if sink is not None:
            check_dtype("sink", sink)
        options = {
            "scale": scale, "window": window, "sink": sink, "softcap": softcap, "backend": backend,
            "check_tables": False,
        }  # fmt: skip
        with advancing(self):
            self._adapt_to(k, v, rows, window)
            needs_gradients = torch.is_grad_enabled() and (
                any(x is not None and x.requires_grad for x in (q, k, v, sink, *self.levels))
            )
            if q.shape[1] == 1 and rows and cu_seqlens is None and not needs_gradients:
                output = self._step(q, k, v, mask, options)
            else:
                output = self._add_level(q, k, v, mask, cu_seqlens, needs_gradients, options)
        return output if mask is None else torch.where(mask[..., None, None], output, 0)

    def _checked(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_dtype(name, x)
            check_device(name, x, (q if self._like is None else self._like[0]).device)
        check_shape("q", q, batch=None, time=None, heads=None, head_size=None)
        kv_heads, head_size = (None, q.shape[3]) if self._like is None else self._like[0].shape[1:]
        check_shape("k", k, batch=q.shape[0], time=q.shape[1], kv_heads=kv_heads, head_size=head_size)
        value_size = None if self._like is None else self._like[1].shape[2]
        check_shape("v", v, batch=k.shape[0], time=k.shape[1], kv_heads=k.shape[2], value_size=value_size)
        if cu_seqlens is not None:
            check_boundaries("cu_seqlens", cu_seqlens, q)
        if window is not None:
            check_integers(1, window=window)
        if self._like is not None and window != self.window:
            raise ValueError(f"window is {window}, expected {self.window} as in the cache's earlier calls")
        q, k, v = follow_autocast(q), follow_autocast(k), follow_autocast(v)
        if not q.dtype == k.dtype == v.dtype:
            raise TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}, expected one dtype")
        return q, k, v

    def _adapt_to(self, k: Tensor, v: Tensor, rows: int, window: int | None) -> None:
        if self._like is None:
            self._places, self.window = [*range(rows)], window
            self._lengths = torch.zeros(rows, dtype=torch.int64, device=k.device)
        elif self._like[0].dtype == k.dtype:
            return
        if self._tail is not None:
            self._next_tail = self._tail.free
        self._seal()
        self.levels = [level.cast(k.dtype) for level in self.levels]
        self._like = k.new_empty(0, *k.shape[2:]), v.new_empty(0, *v.shape[2:])

    def _step(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
        tail = self._writable_tail(k, v)
        self._droppable = self._droppable.after(1, mask, self.rollback)
        if self._tree_order is not None:
            order = self._tree_order[0]
            q, k, v = q.index_select(0, order), k.index_select(0, order), v.index_select(0, order)
            mask = None if mask is None else mask.index_select(0, order)
        mask = None if mask is None else mask.squeeze(1)
        self._can_undo = False
        try:
            tail.append(k.squeeze(1), v.squeeze(1), mask, options["backend"])
        except (TypeError, ValueError):  # its checks come before it writes
            self._can_undo = True
            raise
        try:
            output, _ = cascade_attention(q.squeeze(1), tail.step_levels, **options)
        except BaseException:
            tail.used.sub_(1 if mask is None else mask.long())
            self._can_undo = True
            raise
        tail.free -= 1
        return self._in_row_order(output).unsqueeze(1)

    def _writable_tail(self, k: Tensor, v: Tensor) -> Tail:
        tail = self._tail
        if is_being_captured(k):
            if tail is None or tail.free < 1 or self.rollback:
                raise ValueError("cache cannot be captured in a CUDA graph, expected rollback=0 and reserve(tokens)")
            tail.captured = True
            # Capture runs nothing, so the step that it counts is given back.
            tail.free += 1
            return tail
        if tail is not None and tail.fits(1):
            return tail

        self._seal()
        self._forget()
        if tail is None:
            self._join_if_many()
        # Tails that double stay few without any copy.
        capacity = 0 if tail is None else min(2 * tail.capacity, self.window or 2 * tail.capacity)
        self._tail = Tail((k, v), len(self._places), self._next_tail or max(capacity, _FIRST_TAIL), self.levels)
        self._next_tail = 0
        return self._tail

    def _add_level(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        needs_gradients: bool,
        options: dict[str, Any],
    ) -> Tensor:
        shape, rows, device = (*q.shape[:3], v.shape[3]), len(self._places), q.device
        counts = [shape[1]] * rows if cu_seqlens is None else sequence_lengths(q, cu_seqlens)
        self._droppable = self._droppable.after(shape[1], mask, self.rollback)
        if not sum(counts):
            return q.reshape(shape).clone()
        self._seal()
        self._join_if_many()
        if needs_gradients:
            self.levels = [level.for_autograd() for level in self.levels]

        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        added, used, query_order = index_table(counts, device), None, None
        if mask is None and self._tree_order is None:
            # The caller may reuse its tensors, or they may be views that would keep more alive.
            k, v = (x.clone(memory_format=torch.contiguous_format) for x in (k, v))
        else:
            row = owners(index_table([0, *accumulate(counts)], device), len(q))
            place = row if self._tree_order is None else self._tree_order[1][row]
            if mask is None:
                query_order = key_order = place.argsort(stable=True)
            else:
                # The causal mask aligns a row's last query with its last used key.
                real = mask.flatten()
                query_order, key_order = ((2 * place + last).argsort(stable=True) for last in (real, ~real))
                q = torch.where(real[:, None, None], q, 0)
                added, used = (torch.zeros_like(added).index_add_(0, index, real.long()) for index in (row, place))
            q, k, v = q.index_select(0, query_order), k.index_select(0, key_order), v.index_select(0, key_order)

        capacities = [count for _, count in sorted(zip(self._places, counts, strict=True))]
        new = CacheLevel.of(k, v, [*range(rows + 1)], capacities, used)
        seen = [level.seen_by(new.start_table[level.row_table]) for level in self.levels]
        output, _ = cascade_attention(q, [*seen, new.seen_by(new.start_table, causal=True)], **options)
        self.levels = [*self.levels, new]
        self._lengths = added if self._lengths is None else self._lengths + added
        self._forget()
        return (output if query_order is None else output.index_select(0, inverse(query_order))).reshape(shape)

    def _in_row_order(self, x: Tensor) -> Tensor:
        return x if self._tree_order is None else x.index_select(0, self._tree_order[1])

    def _seal(self) -> None:
        if self._tail is not None:
            self._lengths = self.lengths
            self.levels, self._tail = [*self.levels, self._tail.sealed()], None

    def _join_if_many(self) -> None:
        if len(self.levels) > _FEW_LEVELS:
            self.levels = compaction.with_small_levels_joined(self.levels)

    def _forget(self) -> None:
        if self.window is not None and self.forgets:
            reach = self.window - 1 + self._droppable.tokens
            self.levels = compaction.within_reach(self.levels, len(self._places), reach)
