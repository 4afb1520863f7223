"""Cuts the score matrix of a level into blocks of bounded size, for the PyTorch path.

Small neighbouring groups share a block, so many short groups cost few calls.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.runtime.sequences import index_table, to_device


class Span(NamedTuple):
    start: int
    size: int  # at least 1


class Tokens:
    """Positions `first` to `end` of each span, as one batch. A span that ends sooner repeats its last token."""

    def __init__(self, spans: Sequence[Span], first: int, end: int) -> None:
        self.spans, self.first, self.end, self.width = spans, first, end, end - first
        self.is_padded = min(span.size for span in spans) < end
        steps = {b.start - a.start for a, b in pairwise(spans)} or {1}
        self._step = steps.pop() if len(steps) == 1 and not self.is_padded else None  # where a view will do

    def read(self, x: Tensor) -> Tensor:
        """From [tokens, ...] to [spans, width, ...]."""
        if self._step is not None:
            whole = x[self.spans[0].start + self.first : self.spans[-1].start + self.end]
            return whole.unfold(0, self.width, self._step).movedim(-1, 1)
        return x.index_select(0, to_device(self._index.flatten(), x.device)).unflatten(0, self._index.shape)

    def read_pages(self, pool: Tensor, page_table: Tensor) -> Tensor:
        """The same from [pages, page_size, ...], where tokens count through all entries of the table."""
        page, offset = page_table.flatten()[self._index // pool.shape[1]], self._index % pool.shape[1]
        return pool[to_device(page, pool.device), to_device(offset, pool.device)]

    def write(self, x: Tensor, padded: Tensor) -> None:
        if self._step is not None:
            self.read(x).copy_(padded)
            return
        real = (self._positions < self._sizes).flatten().nonzero().squeeze(1)
        source = padded.flatten(0, 1).index_select(0, to_device(real, x.device))
        x.index_copy_(0, to_device(self._index.flatten()[real], x.device), source)

    @cached_property
    def _positions(self) -> Tensor:
        return torch.arange(self.first, self.end, device="cpu")

    @cached_property
    def _sizes(self) -> Tensor:
        return _column([span.size for span in self.spans], self._positions.device)

    @cached_property
    def _index(self) -> Tensor:
        starts = _column([span.start for span in self.spans], self._positions.device)
        return starts + torch.minimum(self._positions, self._sizes - 1)


def _column(values: list[int], device: torch.device) -> Tensor:
    return index_table(values, device)[:, None]


class Limits(NamedTuple):
    elements: int  # in the scores, or in the keys, of one block
    queries: int  # of one group in one block
    copied: int  # elements in the keys of a group that shares a block, which copies them
    padding: int  # pairs of query and key that cost less than one more block


def choose_limits(device: torch.device) -> Limits:
    """A CPU wants blocks that fit its cache, and a GPU few launches."""
    return Limits(2**21, 128, 2**16, 2**12) if device.type == "cpu" else Limits(2**25, 512, 2**22, 2**18)


class Block(NamedTuple):
    queries: Tokens
    keys: Tokens
    hidden: Tensor | None  # [groups, queries, keys]; None where every query sees every key


@dataclass
class _Batch:
    """Groups that are padded to one size."""

    queries: list[Span] = field(default_factory=list)
    keys: list[Span] = field(default_factory=list)
    most_queries: int = 0
    most_keys: int = 0
    pairs: int = 0

    def admits(self, queries: Span, keys: Span, heads: int, key_elements: int, limits: Limits) -> bool:
        count, most_queries = len(self.keys) + 1, max(self.most_queries, queries.size)
        most_keys = max(self.most_keys, keys.size)
        return (
            most_keys * key_elements <= limits.copied
            and count * most_keys * max(heads * min(most_queries, limits.queries), key_elements) <= limits.elements
            and count * most_queries * most_keys <= 2 * (self.pairs + queries.size * keys.size) + limits.padding
        )

    def add(self, queries: Span, keys: Span) -> None:
        self.queries.append(queries)
        self.keys.append(keys)
        self.most_queries, self.most_keys = max(self.most_queries, queries.size), max(self.most_keys, keys.size)
        self.pairs += queries.size * keys.size


def blocks(inputs: Inputs, level: AttentionLevel) -> Iterator[Block]:
    """Leaves out the blocks that the causal mask or the window hides."""
    limits, heads = choose_limits(inputs.q.device), inputs.q.shape[-2]
    key_elements = level.k.shape[-2] * max(level.k.shape[-1], level.v.shape[-1])
    batches: list[_Batch] = []
    for queries, keys in _groups(inputs, level):
        if not batches or not batches[-1].admits(queries, keys, heads, key_elements, limits):
            batches.append(_Batch())
        batches[-1].add(queries, keys)
    for batch in batches:
        per_key = len(batch.keys) * max(heads * min(batch.most_queries, limits.queries), key_elements)
        yield from _cut(batch, limits.queries, max(limits.elements // per_key, limits.queries), level, inputs.window)


def _groups(inputs: Inputs, level: AttentionLevel) -> Iterator[tuple[Span, Span]]:
    """The queries of each group, and the keys that any of them sees. Tokens count through the whole batch."""
    all_queries = _spans(level.cu_seqlens_q, level.groups, inputs.q.shape[-3])
    all_keys = _spans(level.cu_seqlens_k, level.groups, level.k.shape[-3])
    used = [keys.size for keys in all_keys] if level.used_keys is None else level.used_keys.tolist()
    later = None if level.later_keys is None else level.later_keys.tolist()
    for group, (queries, keys, size) in enumerate(zip(all_queries, all_keys, used, strict=True)):
        start, skipped = keys.start if level.page_table is None else group * level.max_keys, 0
        if queries.size and inputs.window is not None:
            reach = inputs.window - (0 if later is None else min(later[queries.start : queries.start + queries.size]))
            skipped = max(size - level.causal * (queries.size - 1) - reach, 0) if reach > 0 else size
        if queries.size and size > skipped:
            yield queries, Span(start + skipped, size - skipped)


def _spans(boundaries: Tensor | None, rows: int, length: int) -> list[Span]:
    if boundaries is None:
        return [Span(row * length, length) for row in range(rows)]
    return [Span(start, end - start) for start, end in pairwise(boundaries.tolist())]


def _cut(
    batch: _Batch, block_queries: int, block_keys: int, level: AttentionLevel, window: int | None
) -> Iterator[Block]:
    device, slope = level.k.device, int(level.causal)
    # A query's keys end at `ends`, plus its position if the level is causal.
    ends = [keys.size - slope * (queries.size - 1) for queries, keys in zip(batch.queries, batch.keys, strict=True)]

    def hidden(queries: Tokens, keys: Tokens) -> Tensor:
        position = torch.arange(queries.first, queries.end, device=device)
        present = position < _column([span.size for span in batch.queries], device)
        end = ((_column(ends, device) + slope * position) * present)[..., None]
        key = torch.arange(keys.first, keys.end, device=device)
        if window is None:
            return key >= end
        later = 0 if level.later_keys is None else to_device(queries.read(level.later_keys), device)[..., None]
        return (key >= end) | (key < end + later - window)

    for first in range(0, batch.most_queries, block_queries):
        queries = Tokens(batch.queries, first, min(first + block_queries, batch.most_queries))
        least_end, most_end = min(ends) + slope * first, min(max(ends) + slope * (queries.end - 1), batch.most_keys)
        for first_key in range(0 if window is None else max(least_end - window, 0), most_end, block_keys):
            keys = Tokens(batch.keys, first_key, min(first_key + block_keys, most_end))
            all_seen = window is None and keys.end <= least_end and not queries.is_padded
            yield Block(queries, keys, None if all_seen else hidden(queries, keys))
