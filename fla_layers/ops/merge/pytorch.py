"""Merging in plain PyTorch. `log_base` is the natural log of the base that s is written in."""

import math

import torch
from torch import Tensor

from fla_layers.ops.merge.records import Backward, InPlace, Pair, Stack


def shares(s: Tensor, log_base: float) -> tuple[Tensor, Tensor]:
    """For s [..., states, heads]: each state's share of the whole, and the merged s."""
    peak = s.amax(-2, keepdim=True) if s.shape[-2] else s.sum(-2, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0)
    weights = ((s - peak).masked_fill(s == math.inf, 0) * log_base).exp()
    total = weights.sum(-2, keepdim=True)
    # The peak alone makes a total of 1, so the clamp touches only empty rows.
    return weights / total.clamp_min(1), peak.squeeze(-2) + total.squeeze(-2).log() / log_base


def merge_pair(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, log_base: float) -> tuple[Tensor, Tensor]:
    weights, merged = shares(torch.stack([s_a, s_b], -2), log_base)
    return _weighted(v_a, weights[..., 0, :]).add_(_weighted(v_b, weights[..., 1, :])).to(v_a.dtype), merged


def stack(inputs: Stack) -> tuple[Tensor, Tensor]:
    weights, merged = shares(inputs.s, math.log(inputs.base))
    return _weighted(inputs.v, weights).sum(-3).to(inputs.v.dtype), merged


def pair(inputs: Pair) -> tuple[Tensor, Tensor]:
    return merge_pair(*inputs[:4], math.log(inputs.base))


def in_place(inputs: InPlace) -> None:
    v, s, v_other, s_other, mask, base, _ = inputs
    merged_v, merged_s = merge_pair(v, s.to(s_other.dtype), v_other, s_other, math.log(base))
    v.copy_(merged_v if mask is None else torch.where(mask[..., None, None], merged_v, v))
    s.copy_(merged_s if mask is None else torch.where(mask[..., None], merged_s, s))


def backward(task: Backward) -> tuple[Tensor, Tensor]:
    """The gradient of v, and the dot product of each state's v with `d_merged`."""
    d_merged = task.d_merged.unsqueeze(-3).to(task.weights.dtype)
    return (d_merged * task.weights[..., None]).to(task.v.dtype), (d_merged * task.v).sum(-1)


def _weighted(v: Tensor, weights: Tensor) -> Tensor:
    weights = weights[..., None]
    return (v * weights).masked_fill_(weights == 0, 0)  # an empty state may hold NaN
