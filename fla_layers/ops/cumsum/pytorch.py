"""The scans in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.ops.cumsum.records import Task, sum_dtype
from fla_layers.runtime.sequences import owners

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
        rising = scan_in_blocks(torch.where(x > 0, sums, 0), largest=True)
        sums = torch.where((x >= 0).all(1, keepdim=True), rising, sums)
    total = sums[:, -1:]
    return sums / torch.where(total.isfinite() & (total != 0), total, torch.nan)


def _scan_dense(x: Tensor, chunk_size: int, reverse: bool) -> Tensor:
    length = x.shape[1]
    if length % chunk_size:
        x = F.pad(x, (0, 0, 0, -length % chunk_size))
    chunks = x.unflatten(1, (-1, chunk_size))
    sums = _running_sums(chunks.flip(2)).flip(2) if reverse else _running_sums(chunks)
    return sums.flatten(1, 2)[:, :length]


def _running_sums(x: Tensor) -> Tensor:
    return x.cumsum(-2, dtype=x.dtype) if x.is_cpu else scan_in_blocks(x)


def scan_in_blocks(x: Tensor, largest: bool = False) -> Tensor:
    """Running sums, or maxima, along the last axis but one.

    On a GPU, torch's own sums of a long axis drift, and those of a lone row vary from run to run.
    """
    length = x.shape[-2]
    if length <= _BLOCK:
        return x.cummax(-2).values if largest else x.cumsum(-2, dtype=x.dtype)
    blocks = scan_in_blocks(F.pad(x, (0, 0, 0, -length % _BLOCK)).unflatten(-2, (-1, _BLOCK)), largest)
    later, carries = blocks[..., 1:, :, :], scan_in_blocks(blocks[..., :-1, -1, :], largest).unsqueeze(-2)
    if largest:
        later.clamp_(min=carries)
    else:
        later.add_(carries)
    return blocks.flatten(-3, -2)[..., :length, :]


def _scan_packed(x: Tensor, boundaries: Tensor, chunk_size: int, reverse: bool) -> Tensor:
    """Doubles the span of every sum in each step. Padding sequences to one length could take quadratic memory."""
    length = x.shape[1]
    tokens = torch.arange(length, device=x.device)
    sequence = owners(boundaries, length)
    distance = (tokens - boundaries[sequence]) % chunk_size
    if reverse:
        distance = torch.minimum(chunk_size - distance, boundaries[sequence + 1] - tokens) - 1

    x = x.clone()
    for step in range((chunk_size - 1).bit_length()):
        earlier, later = slice(None, -(1 << step)), slice(1 << step, None)
        target, source = (earlier, later) if reverse else (later, earlier)
        x[:, target] += torch.where(distance[target, None] >= 1 << step, x[:, source], 0)
    return x
