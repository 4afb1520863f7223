"""Cuts the score matrix of a level into blocks of bounded size, for the PyTorch path.

Neighbouring groups of like size share a block, so many short groups cost no more calls than one long one.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.attention.records import Inputs, Level

FREE_PADDING = 2**12  # pairs of query and key that cost less than one more block


class Limits(NamedTuple):
    elements: int
    queries: int
    min_keys: int = 512


def choose_limits(device: torch.device) -> Limits:
    """A CPU wants blocks that fit its cache, and a GPU few launches."""
    return Limits(2**21, 128) if device.type == "cpu" else Limits(2**25, 512)


class Span(NamedTuple):
    start: int
    size: int


class Group(NamedTuple):
    queries: Span
    keys: Span


class Tokens:
    """Positions `first` to `end` of several spans, as one batch padded with zeros."""

    def __init__(self, spans: Sequence[Span], first: int, end: int) -> None:
        self.starts = [span.start + first for span in spans]
        self.counts = [min(span.size, end) - first for span in spans]
        self.width = end - first
        steps = {b - a for a, b in pairwise(self.starts)} or {1}
        self.step = steps.pop() if len(steps) == 1 and min(self.counts) == self.width else None

    def read(self, x: Tensor) -> Tensor:
        """From [tokens, ...] to [spans, width, ...]."""
        if self.step is not None:
            return self._view(x, self.step)
        present, index = self._ragged
        padded = x.new_zeros(*present.shape, *x.shape[1:])
        padded[present.to(x.device)] = x[index.to(x.device)]
        return padded

    def write(self, x: Tensor, padded: Tensor) -> None:
        if self.step is not None:
            self._view(x, self.step).copy_(padded)
        else:
            present, index = self._ragged
            x[index.to(x.device)] = padded[present.to(x.device)]

    def _view(self, x: Tensor, step: int) -> Tensor:
        return x[self.starts[0] : self.starts[-1] + self.width].unfold(0, self.width, step).movedim(-1, 1)

    @cached_property
    def _ragged(self) -> tuple[Tensor, Tensor]:
        position = torch.arange(self.width, device="cpu")
        present = position < _column(self.counts)
        return present, (_column(self.starts) + position)[present]


class Block(NamedTuple):
    queries: Tokens
    keys: Tokens
    hidden: Tensor | None  # [groups, queries, keys] on the CPU; None where every query sees every key


def blocks(inputs: Inputs, level: Level) -> Iterator[Block]:
    """Leaves out the blocks that the causal mask or the window hides."""
    limits = choose_limits(inputs.q.device)
    heads, key_elements = inputs.q.shape[2], level.k.shape[2] * max(level.k.shape[3], level.v.shape[3])

    def elements_per_key(queries: int) -> int:
        return max(heads * min(queries, limits.queries), key_elements, 1)

    batch: list[Group] = []
    queries = keys = pairs = 0
    for group in _groups(inputs, level):
        more_queries, more_keys = max(queries, group.queries.size), max(keys, group.keys.size)
        own_pairs, size = group.queries.size * group.keys.size, len(batch) + 1
        too_ragged = size * more_queries * more_keys > 2 * (pairs + own_pairs) + FREE_PADDING
        too_large = size * elements_per_key(more_queries) * min(max(more_keys, 128), limits.min_keys) > limits.elements
        if batch and (too_ragged or too_large):
            yield from _cut(batch, elements_per_key(queries), level, inputs.window, limits)
            batch, more_queries, more_keys, pairs = [], group.queries.size, group.keys.size, 0
        batch.append(group)
        queries, keys, pairs = more_queries, more_keys, pairs + own_pairs
    if batch:
        yield from _cut(batch, elements_per_key(queries), level, inputs.window, limits)


def _groups(inputs: Inputs, level: Level) -> list[Group]:
    """Those with both queries and keys. Tokens count through the whole batch."""
    queries = _spans(level.cu_seqlens_q, level.groups, inputs.q.shape[1])
    keys = _spans(level.cu_seqlens_k, level.groups, level.k.shape[1])
    if level.used_keys is not None:
        keys = [Span(span.start, used) for span, used in zip(keys, level.used_keys.tolist(), strict=True)]
    return [group for group in map(Group, queries, keys) if group.queries.size and group.keys.size]


def _spans(boundaries: Tensor | None, rows: int, length: int) -> list[Span]:
    if boundaries is None:
        return [Span(row * length, length) for row in range(rows)]
    return [Span(start, end - start) for start, end in pairwise(boundaries.tolist())]


def _cut(
    batch: list[Group], elements_per_key: int, level: Level, window: int | None, limits: Limits
) -> Iterator[Block]:
    query_spans, key_spans = zip(*batch, strict=True)
    most_queries, most_keys = max(span.size for span in query_spans), max(span.size for span in key_spans)
    block_keys = max(limits.elements // (len(batch) * elements_per_key), limits.min_keys)
    # A query's keys end at `ends`, plus its position if the level is causal.
    slope = int(level.causal)
    ends = [keys.size - slope * (queries.size - 1) for queries, keys in batch]

    for first in range(0, most_queries, limits.queries):
        end = min(first + limits.queries, most_queries)
        queries = Tokens(query_spans, first, end)
        least_end, most_end = min(ends) + slope * first, min(max(ends) + slope * (end - 1), most_keys)
        for first_key in range(0 if window is None else max(least_end - window, 0), most_end, block_keys):
            end_key = min(first_key + block_keys, most_end)
            hidden = None
            if window is not None or end_key > least_end or min(queries.counts) < queries.width:
                position, key = torch.arange(first, end, device="cpu"), torch.arange(first_key, end_key, device="cpu")
                present = position < _column([span.size for span in query_spans])
                age = ((_column(ends) + slope * position) * present)[..., None] - key  # 1 for the newest key seen
                hidden = age < 1
                if window is not None:
                    later = 0 if level.later_keys is None else queries.read(level.later_keys)[..., None]
                    hidden |= age + later > window
            yield Block(queries, Tokens(key_spans, first_key, end_key), hidden)


def _column(values: list[int]) -> Tensor:
    return torch.tensor(values, device="cpu")[:, None]
