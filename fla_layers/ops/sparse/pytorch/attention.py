"""Attention over a band or a list. Scores are logarithms in base 2, for a CPU's sake, as in dense attention."""

import math

import torch
from torch import Tensor

from fla_layers.ops.attention.pytorch import LN_2, row_terms
from fla_layers.ops.attention.records import Results
from fla_layers.ops.merge.pytorch import merge_pair
from fla_layers.ops.sparse.pattern import Part
from fla_layers.ops.sparse.pytorch.tiling import tiles_of
from fla_layers.ops.sparse.records import QueryGradients
from fla_layers.runtime.backend import accumulator_dtype


def attend(q: Tensor, part: Part, sink: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    dtype = accumulator_dtype(q.dtype)
    output = q.new_zeros(*q.shape[:3], part.values.shape[3], dtype=dtype)
    lse = q.new_full(q.shape[:3], -math.inf, dtype=dtype)
    for tiles in tiles_of(q, part):
        k = tiles.read_keys(part.k)
        scores = tiles.hide(tiles.rows(q).mul_(scale / LN_2) @ k.mT, -math.inf)
        peak = scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(dtype).min)
        weights = tiles.repeat(scores.sub_(peak).exp2_())
        total = weights.sum(-1, keepdim=True)
        # The peak alone makes a total of 1, so the clamp touches only empty rows.
        tiles.write_rows(output, (weights @ (k if part.v is None else tiles.read_keys(part.v))) / total.clamp_min(1))
        tiles.write_rows(lse[..., None], total.log2_().add_(peak).mul_(LN_2))
    if sink is not None:
        output, lse = merge_pair(output, lse, output.new_zeros(()), sink.expand_as(lse), 1.0)
    return output.to(q.dtype), lse.detach()


def attend_backward(
    q: Tensor, part: Part, results: Results, scale: float, into: QueryGradients, add: bool
) -> list[Tensor]:
    lse, baseline = row_terms(results)
    into.per_head.copy_(baseline)
    if not add:
        into.dq.zero_()
    totals = [torch.zeros_like(x, dtype=lse.dtype) for x in part.keys_and_values]
    for tiles in tiles_of(q, part):
        rows, d_rows, k = tiles.rows(q).mul_(scale), tiles.rows(results.d_output), tiles.read_keys(part.k)
        scores = (rows @ k.mT).sub_(tiles.rows(lse[..., None])).div_(LN_2)
        weights = tiles.repeat(tiles.hide(scores, -math.inf).exp2_())
        v = k if part.v is None else tiles.read_keys(part.v)
        d_scores = (d_rows @ v.mT).sub_(tiles.rows(baseline[..., None])).mul_(weights)
        tiles.write_rows(into.dq, (d_scores @ k).mul_(scale), add=True)
        tiles.add_to_keys(totals[0], d_scores.mT @ rows)
        tiles.add_to_keys(totals[-1], weights.mT @ d_rows)
    return totals
