"""Reads and writes several runs of tokens as one padded batch, for the PyTorch path."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.runtime.sequences import index_table, to_device


class Span(NamedTuple):
    start: int
    size: int  # at least 1


class Tokens:
    """Positions `first` to `end` of each span. A span that ends sooner repeats its last token."""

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
        return column([span.size for span in self.spans], self._positions.device)

    @cached_property
    def _index(self) -> Tensor:
        starts = column([span.start for span in self.spans], self._positions.device)
        return starts + torch.minimum(self._positions, self._sizes - 1)


def column(values: list[int], device: torch.device) -> Tensor:
    return index_table(values, device)[:, None]
