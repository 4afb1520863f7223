"""The scans in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.ops._common.sequences import owners
from fla_layers.ops.cumsum.records import Task, sum_dtype

_BLOCK = 1024


def scan(task: Task) -> Tensor:
    length, boundaries = task.sequences.length, task.sequences.boundaries
    chunk_size = min(task.chunk_size or length, length)
    x = task.x.to(sum_dtype(task.x.dtype, task.dtype))
    if boundaries is None:
        sums = _scan_dense(x, chunk_size, task.reverse)
    else:
        sums = _scan_packed(x, boundaries, chunk_size, task.reverse)
    return (_over_total(x, sums) if task.normed else sums).to(task.dtype)


def _over_total(x: Tensor, sums: Tensor) -> Tensor:
    if not x.is_cpu:  # where sums are not taken in order, so rounding could make them fall, or move at a zero
        rising = torch.where(x > 0, sums, 0).cummax(1).values
        sums = torch.where((x >= 0).all(1, keepdim=True), rising, sums)
    total = sums[:, -1:]
    return sums / torch.where(total.isfinite() & (total != 0), total, torch.nan)


def _scan_dense(x: Tensor, chunk_size: int, reverse: bool) -> Tensor:
    length = x.shape[1]
    if length % chunk_size:
        x = F.pad(x, (0, 0, 0, -length % chunk_size))
    chunks = x.unflatten(1, (-1, chunk_size))
    sums = _scan_chunks(chunks.flip(2)).flip(2) if reverse else _scan_chunks(chunks)
    return sums.flatten(1, 2)[:, :length]


def _scan_chunks(chunks: Tensor) -> Tensor:
    if chunks.is_cuda and chunks.is_floating_point() and chunks.numel() == chunks.shape[2]:
        return scan_in_blocks(chunks.flatten()).view(chunks.shape)
    return chunks.cumsum(2, dtype=chunks.dtype)


def scan_in_blocks(row: Tensor) -> Tensor:
    """On a GPU, torch sums a lone row in an order that varies from run to run. This gives it two rows or more."""
    blocks = F.pad(row, (0, -len(row) % _BLOCK + _BLOCK)).view(-1, _BLOCK).cumsum(1)[:-1]
    if len(blocks) > 1:
        blocks[1:] += scan_in_blocks(blocks[:-1, -1])[:, None]
    return blocks.flatten()[: len(row)]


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
