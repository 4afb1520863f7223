"""How a batch divides into sequences, and its sequences into chunks."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.runtime.checks import assert_boundaries


class Sequences(NamedTuple):
    """`rows` rows of `length` tokens: a sequence each, or one row that `boundaries` cuts up.

    Chunks are numbered through the whole batch. Packed sequence n has its first chunk at number
    `boundaries[n] // size + n`. That leaves up to one empty chunk after each sequence, and in return the host knows
    the number of chunks without reading `boundaries`.
    """

    rows: int
    length: int
    boundaries: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, boundaries: Tensor | None, name: str = "cu_seqlens") -> "Sequences":
        """For `x` of shape [batch, time, ...]. Checks the values of `boundaries` where that needs no sync."""
        if boundaries is not None:
            if boundaries.device.type == "cpu":
                check_boundary_values(name, boundaries.tolist(), x.shape[1])
            boundaries = to_device(boundaries, x.device)
        return cls(x.shape[0], x.shape[1], boundaries)

    @property
    def size(self) -> int:
        return self.rows if self.boundaries is None else self.boundaries.shape[0] - 1

    def chunk_count(self, chunk_size: int) -> int:
        if self.boundaries is None:
            return self.rows * ((self.length + chunk_size - 1) // chunk_size)
        return self.length // chunk_size + self.size


def placed_boundaries(name: str, boundaries: Tensor, x: Tensor) -> Tensor:
    """On the device of the packed `x`. Their values are checked where they lie, so nothing waits."""
    if boundaries.is_cpu and not torch.compiler.is_compiling():  # a tracer cannot read them
        check_boundary_values(name, boundaries.tolist(), x.shape[1])
    assert_boundaries(name, boundaries, x.shape[1])
    return to_device(boundaries, x.device)


def first_chunks(boundaries: Tensor, chunk_size: int) -> Tensor:
    """The number of each packed sequence's first chunk, followed by the number of chunks."""
    return boundaries // chunk_size + torch.arange(len(boundaries), device=boundaries.device)


def owners(boundaries: Tensor, count: int) -> Tensor:
    """The sequence of each of `count` tokens or chunks; always a valid index, whatever `boundaries` holds."""
    items = torch.arange(count, device=boundaries.device, dtype=boundaries.dtype)
    # Searching boundaries[1:-1] would need no clamp, but Inductor in torch 2.11 gets that wrong on a GPU.
    return (torch.searchsorted(boundaries, items, right=True) - 1).clamp(0, boundaries.shape[0] - 2)


def boundaries_of(sizes: Tensor) -> Tensor:
    return F.pad(sizes.cumsum(0), (1, 0))


def ranges(starts: Tensor, sizes: Tensor) -> Tensor:
    """The ranges of these starts and sizes, end to end."""
    shifts = (starts - boundaries_of(sizes)[:-1]).repeat_interleave(sizes)
    return shifts + torch.arange(len(shifts), device=shifts.device)


def to_device(table: Tensor, device: torch.device) -> Tensor:
    """Copies a small table without waiting for the device."""
    if table.is_cpu and device.type == "cuda":
        # Pinned memory would be read after this call has returned, when the caller may have changed it.
        table = table.clone().to(device, non_blocking=True)
    return table.to(device).contiguous()


def index_table(values: Iterable[int], device: torch.device) -> Tensor:
    return to_device(torch.tensor(list(values), dtype=torch.int64, device="cpu"), device)


def sequence_lengths(packed: Tensor, cu_seqlens: Tensor) -> list[int]:
    """Checks the boundaries' values, for which it waits if they are on a GPU."""
    boundaries = cu_seqlens.tolist()
    check_boundary_values("cu_seqlens", boundaries, packed.shape[1])
    return [end - start for start, end in pairwise(boundaries)]


def check_boundary_values(name: str, boundaries: list[int], length: int) -> None:
    if boundaries[0] != 0 or boundaries[-1] != length:
        raise ValueError(f"{name} runs from {boundaries[0]} to {boundaries[-1]}, expected 0 to the {length} tokens")
    for index, (start, end) in enumerate(pairwise(boundaries)):
        if end < start:
            raise ValueError(f"{name} falls from {start} to {end} at entry {index + 1}, expected it never to decrease")
