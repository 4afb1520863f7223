"""The inputs of the scans' ops, and what both backends are given."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.sequences import Sequences

LONGEST_WALK = 2**30  # the kernels count rows within a chunk, and packed tokens, in 32 bits


class Scan(NamedTuple):
    """Sums along `axis`, within chunks if there is a `chunk_size`."""

    x: Tensor
    axis: int
    dtype: torch.dtype  # of the result
    backend: str
    reverse: bool = False
    casts_first: bool = False  # inside the op, so that the gradient does not pass back through `dtype`
    chunk_size: int | None = None
    offsets: Tensor | None = None
    indices: Tensor | None = None


class ScanInto(NamedTuple):
    out: Tensor
    scan: Scan


class Task(NamedTuple):
    """Running sums of `x`, which is [outer, length, inner], along its middle axis."""

    x: Tensor
    dtype: torch.dtype  # of the result
    sequences: Sequences
    reverse: bool = False
    chunk_size: int | None = None  # None for whole sequences
    table: Tensor | None = None  # of the chunks, if the caller has one
    normed: bool = False  # only forwards, and over whole rows


def sum_dtype(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    if not result.is_floating_point:
        return torch.int64 if result == torch.int64 else torch.int32
    return accumulator_dtype(torch.promote_types(source, result))
