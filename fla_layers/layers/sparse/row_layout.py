"""Where the rows of a ragged batch lie in one tensor. Sizes are kept on the host, so nothing waits for the device."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.runtime.sequences import index_table, owners

# A number for each row, or a single one that holds for all: an even batch costs the host the same at any size.
Sizes = tuple[int, ...]


def as_sizes(values: Sequence[int]) -> Sizes:
    if len(values) > 1 and min(values) != max(values):
        return tuple(values)
    return (values[0] if values else 0,)


def per_row(function: Callable[..., int], *arguments: Sizes) -> Sizes:
    rows = max(len(sizes) for sizes in arguments)
    return as_sizes(list(map(function, *(sizes * rows if len(sizes) == 1 else sizes for sizes in arguments))))


def joined_sizes(parts: Sequence[tuple[Sizes, int]]) -> Sizes:
    """Of several batches, each with its number of rows."""
    return as_sizes([size for sizes, rows in parts for size in (sizes * rows if len(sizes) == 1 else sizes)])


def total(sizes: Sizes, rows: int) -> int:
    return sizes[0] * rows if len(sizes) == 1 else sum(sizes)


class RowLayout(NamedTuple):
    """Rows of one size make a [rows, size, ...] tensor. Others are packed into [1, total, ...]."""

    rows: int
    sizes: Sizes
    boundaries: Tensor | None  # of packed rows, on the device

    @classmethod
    def of(cls, rows: int, sizes: Sizes, device: torch.device) -> "RowLayout":
        return cls(rows, sizes, None if len(sizes) == 1 else index_table([0, *accumulate(sizes)], device))

    @property
    def shape(self) -> tuple[int, int]:
        return (self.rows, self.sizes[0]) if self.boundaries is None else (1, sum(self.sizes))

    def slots(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The row of each slot and its number within that row, which broadcast to `shape`."""
        number = torch.arange(self.shape[1], device=device)
        if self.boundaries is None:
            return torch.arange(self.rows, device=device)[:, None], number
        row = owners(self.boundaries, len(number))[None]
        return row, number - self.boundaries[row]

    def start_of(self, row: Tensor) -> Tensor:
        """In the flattened tensor."""
        return row * self.sizes[0] if self.boundaries is None else self.boundaries[row]

    def size_of(self, row: Tensor) -> Tensor | int:
        return self.sizes[0] if self.boundaries is None else self.boundaries.diff()[row]

    def wrap(self, row: Tensor, number: Tensor) -> Tensor:
        """`number` modulo the size of its row, and 0 in a row without slots."""
        size = self.size_of(row)
        return number % (size.clamp_min(1) if isinstance(size, Tensor) else max(size, 1))

    def ring_positions(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each slot of a ring, and the position of its token, which is negative if there is none yet."""
        row, number = self.slots(lengths.device)
        last = lengths[row] - 1
        return row, last - self.wrap(row, last - number)

    def locate(self, row: Tensor, number: Tensor) -> tuple[Tensor, Tensor]:
        """For the first two axes. Number -1 is the last slot of some row."""
        return (row, number) if self.boundaries is None else (torch.zeros_like(row), self.boundaries[row] + number)


class RowStore(NamedTuple):
    """Tensors that share a layout, such as keys and values."""

    tensors: tuple[Tensor, ...]
    layout: RowLayout

    @classmethod
    def empty(cls, rows: int, like: Sequence[Tensor]) -> "RowStore":
        """`like` has the dtype, the device and all but the first two sizes of each tensor."""
        return cls(tuple(x.new_zeros(rows, 0, *x.shape[2:]) for x in like), RowLayout(rows, (0,), None))

    @classmethod
    def joined(cls, stores: Sequence["RowStore"]) -> "RowStore":
        """The rows of all, in order."""
        parts = [(store.layout.sizes, store.layout.rows) for store in stores]
        layout = RowLayout.of(sum(rows for _, rows in parts), joined_sizes(parts), stores[0].tensors[0].device)
        columns = zip(*(store.tensors for store in stores), strict=True)
        return cls(tuple(torch.cat([x.flatten(0, 1) for x in xs]).unflatten(0, layout.shape) for xs in columns), layout)

    def resized(self, sizes: Sizes, rows: Tensor | None = None) -> "RowStore":
        """A copy of all rows or of `rows`, each cut or extended to its new size. Added slots may hold anything."""
        old, device = self.layout, self.tensors[0].device
        new = RowLayout.of(old.rows if rows is None else len(rows), sizes, device)
        if not total(old.sizes, old.rows):
            return RowStore(tuple(x.new_zeros(*new.shape, *x.shape[2:]) for x in self.tensors), new)
        if old.boundaries is None and new.boundaries is None:
            return RowStore(tuple(_resized_evenly(x, sizes[0], rows) for x in self.tensors), new)
        row, number = new.slots(device)
        return self._gathered(old.start_of(row if rows is None else rows[row]) + number, new)

    def rewound(self, sizes: Sizes, lengths: Tensor) -> "RowStore":
        """A copy of rings at other sizes, with each row's latest tokens. Slots of those it lacks may hold anything."""
        old = self.layout
        if not total(old.sizes, old.rows):
            return self.resized(sizes)
        new = RowLayout.of(old.rows, sizes, lengths.device)
        row, position = new.ring_positions(lengths)
        return self._gathered(old.start_of(row) + old.wrap(row, position), new)

    def _gathered(self, source: Tensor, new: RowLayout) -> "RowStore":
        source = source.flatten().clamp_max(total(self.layout.sizes, self.layout.rows) - 1)
        return RowStore(
            tuple(x.flatten(0, 1).index_select(0, source).unflatten(0, new.shape) for x in self.tensors), new
        )


def _resized_evenly(x: Tensor, size: int, rows: Tensor | None) -> Tensor:
    x = x[:, :size] if rows is None else x[:, :size].index_select(0, rows)
    if rows is not None and x.shape[1] == size:
        return x
    return torch.cat([x, x.new_zeros(len(x), size - x.shape[1], *x.shape[2:])], 1)
