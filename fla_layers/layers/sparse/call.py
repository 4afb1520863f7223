"""One call of a sparse layer: its tokens, and the keys that they can reach, cached ones included."""

from collections.abc import Sequence
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla_layers.layers.parts.positions import inverse, real_tokens_first, reorder, token_positions
from fla_layers.layers.sparse.cache import SparseCache, length_bounds
from fla_layers.layers.sparse.rope import Rope, Rotary, TableRotary
from fla_layers.layers.sparse.row_layout import RowLayout, RowStore, as_sizes, per_row
from fla_layers.ops.sparse import FAR, Band, Part, SparsePattern, compress, locate_entries
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.checks import check_device
from fla_layers.runtime.export import unguarded
from fla_layers.runtime.sequences import Sequences, boundaries_of, owners, sequence_lengths, to_device


class Compression(NamedTuple):
    """An entry for each block: `streams` blocks pooled, normalised, and turned to the position of its first token."""

    bias: Tensor  # [block_size, streams * D]
    streams: int
    norm: nn.Module
    rope: Rope

    @property
    def block_size(self) -> int:
        return self.bias.shape[0]


class SparseCall:
    """A call without a cache. In `x` the masked tokens of each sequence have moved to its end, out of all reach."""

    is_step = False

    def __init__(
        self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, backend: Backend, past: Tensor | None = None
    ) -> None:
        self.mask, self.cu_seqlens, self.backend = mask, cu_seqlens, backend
        self._order = None if mask is None else real_tokens_first(mask, cu_seqlens)
        self.x = self.in_order(follow_autocast(x))
        self.positions = token_positions(x, None, cu_seqlens, past)  # [B or 1, T]
        self._used = None if mask is None else boundaries_of(mask.flatten())[self._boundaries()].diff()

    def in_order(self, x: Tensor) -> Tensor:
        """Moves the tokens of [B, T, D] as those of `x` were moved."""
        return x if self._order is None else reorder(x, self._order)

    def finish(self, output: Tensor) -> Tensor:
        return output if self._order is None else reorder(output, inverse(self._order))

    def project(self, x: Tensor, maps: Sequence[Any]) -> Sequence[Tensor]:
        return [linear(x) for linear in maps]

    def heads(self, x: Tensor, maps: Sequence[Any], size: int) -> list[Tensor]:
        """`project`, with each result cut into heads of `size`."""
        return [y.unflatten(-1, (y.shape[-1] // size, size)) for y in self.project(x, maps)]

    def rotary(self, rope: Rope) -> Rotary:
        """At the positions of the call's tokens."""
        return TableRotary(rope, self.positions, self.x.dtype)

    def recent(self, name: str, k: Tensor, v: Tensor | None, band: Band) -> Part:
        """For the keys of a band of bounded width."""
        return Part(k, v, SparsePattern(band, self.cu_seqlens, self.cu_seqlens, self._used))

    def whole_past(self, name: str, k: Tensor, v: Tensor | None) -> Part:
        return self.recent(name, k, v, Band())

    def entries(self, name: str, values: Tensor, logits: Tensor, compression: Compression) -> Part:
        size = compression.block_size
        positions = _entry_positions(values, self.cu_seqlens, size)
        boundaries = None if self.cu_seqlens is None else self.cu_seqlens // size
        entries = self._compress(values, logits, self.cu_seqlens, positions.clamp_min(0), compression)
        return Part(entries, None, SparsePattern(Band(rate=size), self.cu_seqlens, boundaries))

    def _compress(
        self, values: Tensor, logits: Tensor, cu_seqlens: Tensor | None, positions: Tensor, compression: Compression
    ) -> Tensor:
        """[B, entries, 1, D], at the `positions` of the entries."""
        bias, streams, norm, rope = compression
        pooled = compress(values, logits, bias, cu_seqlens, streams, self.backend)
        return TableRotary(rope, positions, pooled.dtype).apply(norm(pooled)[:, :, None])

    def _boundaries(self) -> Tensor:
        """Of the sequences, in the flattened batch."""
        batch, time = self.x.shape[:2]
        if self.cu_seqlens is None:
            return torch.arange(batch + 1, device=self.x.device) * time
        return to_device(self.cu_seqlens, self.x.device).long().clamp(0, time)


class CachedCall(SparseCall):
    """Sequence n continues row n of the cache, which changes only in `finish`."""

    def __init__(
        self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, cache: SparseCache, backend: Backend
    ) -> None:
        cache.stop_stepping()
        self._rows = cache.check_rows_continue(x, cu_seqlens)
        self._tokens = as_sizes([x.shape[1]] if cu_seqlens is None else sequence_lengths(x, cu_seqlens))
        if cache.lengths is None:
            self._past = torch.zeros(self._rows, dtype=torch.int64, device=x.device)
        else:
            check_device("x", x, cache.lengths.device)
            self._past = cache.lengths.clone()  # one made in inference mode cannot be saved for a backward pass
        super().__init__(x, mask, cu_seqlens, backend, self._past)
        self._cache, self._edges = cache, self._boundaries()
        self._stores: dict[str, RowStore] = {}
        self._rates: dict[str, int] = {}
        self._spans: dict[str, int] = {}
        self._added = self._edges.diff() if self._used is None else self._used
        self._lengths = self._past + self._added
        self._bounds = length_bounds(self._lengths, per_row(add, cache.bounds, self._tokens), mask is not None)

    def finish(self, output: Tensor) -> Tensor:
        cache = self._cache
        cache.stores, cache.rates, cache.spans = self._stores, self._rates, self._spans
        cache.lengths, cache.bounds = self._lengths, self._bounds
        cache.droppable = cache.droppable.after(max(self._tokens), self.mask, cache.rollback)
        cache.is_writable = not torch.is_grad_enabled()
        return super().finish(output)

    def recent(self, name: str, k: Tensor, v: Tensor | None, band: Band) -> Part:
        reach = band.behind * band.dilation
        kept = self._past.clamp_max(reach)
        (k, *values), boundaries = self._after_recent(name, [k] if v is None else [k, v], kept, reach, band.dilation)
        return Part(
            k, next(iter(values), None), SparsePattern(band, self.cu_seqlens, boundaries, kept + self._added, kept)
        )

    def whole_past(self, name: str, k: Tensor, v: Tensor | None) -> Part:
        row, index = owners(self._edges, k.shape[:2].numel()), self.positions.flatten()
        if self.mask is not None:  # a row may have no slots for its masked tokens
            index = index.where(index < self._lengths[row], -1)
        return self._append(name, [k] if v is None else [k, v], row, index, 1)

    def entries(self, name: str, values: Tensor, logits: Tensor, compression: Compression) -> Part:
        size, streams = compression.block_size, compression.streams
        # The unfinished block is compressed again, after the blocks that its entry also reads.
        start = (self._past // size - (streams - 1)).clamp_min(0) * size
        joined, boundaries = self._after_recent(name, [values, logits], self._past - start, streams * size - 1)
        within = _entry_positions(joined[0], boundaries, size)
        if boundaries is None:
            row = torch.arange(self._rows, device=within.device)[:, None].expand_as(within)
        else:
            row = owners(boundaries // size, within.shape[1])[None]
        positions = within + start[row]
        is_new = (within >= 0) & (positions + size > self._past[row]) & (positions + size <= self._lengths[row])
        entries = self._compress(joined[0], joined[1], boundaries, positions, compression)
        return self._append(name, [entries], row.flatten(), (positions // size).where(is_new, -1).flatten(), size)

    def _append(self, name: str, items: list[Tensor], row: Tensor, index: Tensor, rate: int) -> Part:
        """Writes [B, T, ...] items, one for every `rate` tokens, to `index` in `row`, or nowhere if that is -1."""
        store = self._cache.with_capacity(name, items, self._rows, rate, self._bounds)
        self._stores[name], self._rates[name] = store, rate
        slots = store.layout.locate(row, index)
        k, *values = (x.index_put_(slots, new.flatten(0, 1)) for x, new in zip(store.tensors, items, strict=True))
        boundaries, used, most = store.layout.boundaries, self._lengths // rate, max(self._bounds) // rate
        pattern = SparsePattern(Band(rate=rate), self.cu_seqlens, boundaries, used, self._past, most_keys=most)
        return Part(k, next(iter(values), None), pattern)

    def _after_recent(
        self, name: str, tensors: list[Tensor], kept: Tensor, reach: int, dilation: int = 1
    ) -> tuple[list[Tensor], Tensor | None]:
        """Puts each sequence's new tokens between its last `kept` cached ones, at most `reach`, and zeros.

        Returns them as rows, or packed with their boundaries. Also prepares the next ring.
        """
        cache, rows, device, name = self._cache, self._rows, self.x.device, f"{name} ring"
        old = cache.stores.get(name) or RowStore.empty(rows, tensors)

        joined = RowLayout.of(
            rows, per_row(lambda past, new: min(past, reach) + new, cache.bounds, self._tokens), device
        )
        row, number = joined.slots(device)
        to_joined = self._sources(row, (self._past - kept)[row] + number, old.layout)

        self._spans[name] = span = min(reach + dilation, FAR)
        ring = RowLayout.of(rows, cache.ring_sizes(self._bounds, reach, span), device)
        to_ring = self._sources(*ring.ring_positions(self._lengths), old.layout)

        pools = [
            torch.cat([x.new_zeros(1, *x.shape[2:]), x.flatten(0, 1), cached.flatten(0, 1).to(x.dtype)])
            for x, cached in zip(tensors, old.tensors, strict=True)
        ]
        self._stores[name] = RowStore(tuple(pool[to_ring] for pool in pools), ring)
        return [pool[to_joined] for pool in pools], joined.boundaries

    def _sources(self, row: Tensor, position: Tensor, ring: RowLayout) -> Tensor:
        """Where tokens lie in: a zero, the new tokens, and the ring. Those that a row lacks get the zero."""
        past, new_tokens = self._past[row], self.x.shape[:2].numel()
        cached = new_tokens + ring.start_of(row) + ring.wrap(row, position)
        source = torch.where(position < past, cached, self._edges[row] + position - past)
        return (source + 1) * ((position >= (past - ring.size_of(row)).clamp_min(0)) & (position < self._lengths[row]))


def _entry_positions(x: Tensor, cu_seqlens: Tensor | None, size: int) -> Tensor:
    """[B, T // size]: the position of each entry's first token, and negative where there is no entry."""
    boundaries = None if cu_seqlens is None else to_device(cu_seqlens, x.device)
    number = locate_entries(Sequences(x.shape[0], x.shape[1], boundaries), size, x.device).number
    return number.view(x.shape[0], unguarded(x.shape[1] // size)) * size
