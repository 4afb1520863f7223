"""The scores of a `Scoring` and their gradients. Without a list, bands begin at key 0."""

import math

from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.sparse.pattern import Part
from fla_layers.ops.sparse.pytorch.tiling import tiles_of
from fla_layers.ops.sparse.records import QueryGradients, Scoring
from fla_layers.runtime.backend import accumulator_dtype


def head_sums(scoring: Scoring, hidden: float | None) -> Tensor:
    kind, q, factors, part, scale = scoring
    hidden = math.nan if hidden is None else hidden
    sums = q.new_full((*q.shape[:2], part.k.shape[2], part.width), hidden, dtype=accumulator_dtype(q.dtype))
    for tiles in tiles_of(q, part):
        terms = tiles.rows(q) @ tiles.read_keys(part.k).mT
        if factors is not None:
            factor = tiles.rows(factors[..., None])
            terms = terms.relu_().mul_(factor) if kind == "relu" else terms.mul_(scale).sub_(factor).exp_()
        own = tiles.by_query(terms).sum(3).mul_(1 if kind == "softmax" else scale)
        if tiles.places is None:
            own = own.masked_fill_(~tiles.counts, hidden)
        else:
            own = F.pad(own, (0, 1), value=hidden).gather(3, tiles.places)
        tiles.write_rows(sums[..., : own.shape[3]], own)
    return sums


def head_sums_backward(scoring: Scoring, d_sums: Tensor, into: QueryGradients, dk: Tensor) -> None:
    _, q, weights, part, scale = scoring
    into.dq.zero_()
    into.per_head.zero_()
    for tiles in tiles_of(q, part):
        rows, k = tiles.rows(q), tiles.read_keys(part.k)
        if tiles.places is None:
            d_own = tiles.rows(d_sums[..., : k.shape[2]]).masked_fill_(~tiles.counts, 0)
        else:
            d_own = d_sums.new_zeros(*tiles.places.shape[:3], k.shape[2] + 1)
            d_own = d_own.scatter_add_(3, tiles.places, tiles.rows(d_sums))[..., :-1]
        d_terms = (d_own * scale).repeat_interleave(q.shape[2] // part.k.shape[2], 2)
        if weights is not None:
            terms = rows @ k.mT
            d_terms = d_terms.masked_fill_(terms <= 0, 0)
            tiles.write_rows(into.per_head[..., None], (d_terms * terms).sum(3, keepdim=True))
            d_terms = d_terms.mul_(tiles.rows(weights[..., None]))
        tiles.write_rows(into.dq, d_terms @ k)
        tiles.add_to_keys(dk, d_terms.mT @ rows)


def block_peaks(q: Tensor, part: Part, size: int) -> Tensor:
    peaks = q.new_full((*q.shape[:3], part.width // size), -math.inf, dtype=accumulator_dtype(q.dtype))
    for tiles in tiles_of(q, part):
        if blocks := tiles.keys.shape[2] // size:
            scores = tiles.rows(q) @ tiles.read_keys(part.k)[:, :, : blocks * size].mT
            tiles.write_rows(peaks[..., :blocks], scores.unflatten(3, (blocks, size)).amax(4))
    return peaks


def divergence(shares: Tensor, scores: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    total = shares.sum(3, keepdim=True)
    idle = total == 0 if counted is None else (total == 0) | ~counted[..., None, None]
    target, log_guess = shares.div_(total), scores.log_softmax(3)
    losses = (target.xlogy(target) - target * log_guess).sum(3)
    return losses.masked_fill_(idle[..., 0], 0), log_guess.exp_().sub_(target).masked_fill_(idle, 0)
