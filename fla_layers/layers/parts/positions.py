"""Leaves masked tokens out, and finds where the others then stand. Nothing here waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.runtime.export import is_exporting
from fla_layers.runtime.sequences import owners, to_device


def token_positions(x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, past: Tensor | None = None) -> Tensor:
    """The number of real tokens before each token of `x` in its sequence, as [B or 1, T].

    `past` counts those that each sequence had before `x`.
    """
    time = x.shape[1]
    if cu_seqlens is None and past is not None and time == 1:
        return past.unsqueeze(1)
    before = torch.arange(time + 1, device=x.device)[None] if mask is None else F.pad(mask.cumsum(1), (1, 0))
    if cu_seqlens is None:
        return before[:, :time] if past is None else before[:, :time] + past[:, None]
    boundaries = to_device(cu_seqlens, x.device)
    sequence = owners(boundaries, time)
    positions = before[:, :time] - before[:, boundaries[sequence].clamp(0, time)]
    return positions if past is None else positions + past[sequence]


def real_tokens_first(mask: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The [B, T] order that moves the masked tokens of each sequence to its end."""
    rank, time = (~mask).long(), mask.shape[1]
    if cu_seqlens is not None:
        rank = rank + 2 * owners(to_device(cu_seqlens, mask.device), time)
    if is_exporting():  # ONNX has no stable sort, so the keys are made distinct
        return (rank * time + torch.arange(time, device=mask.device)).argsort(1)
    return rank.argsort(dim=1, stable=True)


def has_gaps(mask: Tensor) -> Tensor:
    """Whether some row of [B, T] has a masked token between real ones."""
    runs = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    return (runs > 1).any()


def zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    # Not a product, which would let NaN through.
    return x if mask is None else torch.where(mask[..., None], x, 0)


def inverse(order: Tensor) -> Tensor:
    """Of permutations along the last axis."""
    places = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    return torch.zeros_like(order).scatter(-1, order, places)


def reorder(x: Tensor, order: Tensor) -> Tensor:
    """The tokens of [B, T, ...] in the [B, T] `order`."""
    return x.gather(1, order.view(*order.shape, *[1] * (x.ndim - 2)).expand_as(x))
