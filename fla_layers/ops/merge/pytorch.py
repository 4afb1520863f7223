"""Merging in plain PyTorch. `log_base` is the natural log of the base that s is written in."""

import math

import torch
from torch import Tensor


def shares(s: Tensor, log_base: float) -> tuple[Tensor, Tensor]:
    """For s [..., states, heads]: each state's share of the whole, and the merged s."""
    peak = s.amax(-2, keepdim=True) if s.shape[-2] else s.sum(-2, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0)
    weights = ((s - peak).masked_fill(s == math.inf, 0) * log_base).exp()
    total = weights.sum(-2, keepdim=True)
    # The peak alone makes a total of 1, so the clamp touches only empty rows.
    return weights / total.clamp_min(1), (peak + total.log() / log_base).squeeze(-2)


def merge_stack(v: Tensor, s: Tensor, log_base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    weights, merged = shares(s, log_base)
    return _weighted(v, weights).sum(-3).to(dtype), merged


def merge_pair(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, log_base: float) -> tuple[Tensor, Tensor]:
    weights, merged = shares(torch.stack([s_a, s_b], -2), log_base)
    return _weighted(v_a, weights[..., 0, :]).add_(_weighted(v_b, weights[..., 1, :])).to(v_a.dtype), merged


def merge_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None, log_base: float
) -> None:
    merged_v, merged_s = merge_pair(v, s.to(s_other.dtype), v_other, s_other, log_base)
    v.copy_(merged_v if mask is None else torch.where(mask[..., None, None], merged_v, v))
    s.copy_(merged_s if mask is None else torch.where(mask[..., None], merged_s, s))


def spread(d_merged: Tensor, v: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of v [..., states, heads, D], and the dot product of each state's v with `d_merged`."""
    d_merged = d_merged.unsqueeze(-3).to(weights.dtype)
    return (d_merged * weights[..., None]).to(v.dtype), (d_merged * v).sum(-1)


def _weighted(v: Tensor, weights: Tensor) -> Tensor:
    weights = weights[..., None]
    return (v * weights).masked_fill_(weights == 0, 0)  # an empty state may hold NaN
