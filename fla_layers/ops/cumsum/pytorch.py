"""The scan in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.ops._common.backend import accumulator_dtype
from fla_layers.ops._common.sequences import Sequences, owners


def scan(x: Tensor, sequences: Sequences, chunk_size: int | None, reverse: bool, dtype: torch.dtype) -> Tensor:
    """Sums [outer, length, inner] along its middle axis, within chunks or else within whole sequences."""
    chunk_size = min(chunk_size or sequences.length, sequences.length)
    x = x.to(accumulator_dtype(x.dtype))
    if sequences.boundaries is None:
        return _scan_dense(x, chunk_size, reverse).to(dtype)
    return _scan_packed(x, sequences.boundaries, chunk_size, reverse).to(dtype)


def _scan_dense(x: Tensor, chunk_size: int, reverse: bool) -> Tensor:
    length = x.shape[1]
    if length % chunk_size:
        x = F.pad(x, (0, 0, 0, -length % chunk_size))
    chunks = x.unflatten(1, (-1, chunk_size))
    sums = chunks.flip(2).cumsum(2).flip(2) if reverse else chunks.cumsum(2)
    return sums.flatten(1, 2)[:, :length]


def _scan_packed(x: Tensor, boundaries: Tensor, chunk_size: int, reverse: bool) -> Tensor:
    """Doubles the reach of every sum in each step. Padding sequences to one length could take quadratic memory."""
    length = x.shape[1]
    tokens = torch.arange(length, device=x.device)
    sequence = owners(boundaries, length)
    reach = (tokens - boundaries[sequence]) % chunk_size
    if reverse:
        reach = torch.minimum(chunk_size - reach, boundaries[sequence + 1] - tokens) - 1

    x = x.clone()
    for step in range((chunk_size - 1).bit_length()):
        earlier, later = slice(None, -(1 << step)), slice(1 << step, None)
        target, source = (earlier, later) if reverse else (later, earlier)
        x[:, target] += torch.where(reach[target, None] >= 1 << step, x[:, source], 0)
    return x
