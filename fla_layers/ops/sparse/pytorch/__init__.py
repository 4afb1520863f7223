"""The sparse ops in plain PyTorch. Their namesakes in `kernels` say what each returns.

Attention's scores are logarithms in base 2, for a CPU's sake, as in dense attention. For an indexer's scores without a
list, bands begin at key 0. In a selection only a row's first `counts` columns compete, and ties go to the first.
"""

import math

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.attention import Results
from fla_layers.ops.attention.pytorch import LN_2, row_terms
from fla_layers.ops.merge.pytorch import merge_pair
from fla_layers.ops.sparse.pattern import Part, listed_keys
from fla_layers.ops.sparse.pytorch.tiling import tiles_of
from fla_layers.ops.sparse.records import Pooling, PoolingBackward, QueryGradients, Rows, Scoring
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


def compress(inputs: Pooling) -> tuple[Tensor, Tensor]:
    value, logit, _, _ = _blocks(inputs)
    lse = logit.logsumexp(1)
    lse = lse.masked_fill_(lse == -torch.inf, 0)
    pooled = (logit.sub_(lse[:, None]).exp_() * value).sum(1)
    return pooled.view(inputs.shape).detach(), lse.view(inputs.shape)  # autograd forbids changing a view in place


def compress_backward(task: PoolingBackward) -> tuple[Tensor, Tensor, Tensor]:
    (values, logits, bias, *_), streams = task.inputs, task.inputs.streams
    value, logit, index, present = _blocks(task.inputs)
    d_pooled, pooled, lse = (x.flatten(0, 1)[:, None] for x in task[1:])
    d_value = (logit - lse).exp_().mul_(d_pooled)
    d_logit = (d_value * (value - pooled)).masked_fill_(~present[..., None], 0)
    gradients = torch.zeros_like(values), torch.zeros_like(logits)
    for whole, own in zip(gradients, (d_value, d_logit), strict=True):
        _by_stream(whole, streams)[index[present]] = own[present].to(whole.dtype)
    return *gradients, rearrange(d_logit.sum(0), "(s m) d -> m (s d)", s=streams, m=len(bias)).contiguous()


def _blocks(inputs: Pooling) -> tuple[Tensor, ...]:
    """[entries, streams * m, D] values and biased logits, their rows in `_by_stream`, and which of those exist."""
    (values, logits, bias, *_), streams, entries = inputs, inputs.streams, inputs.entries()
    size, slot = len(bias), torch.arange(streams * len(bias), device=bias.device)
    present = entries.number[:, None] >= streams - 1 - slot // size
    index = ((entries.first_token[:, None] + slot - (streams - 1) * size) * streams + slot // size) * present
    value, logit = (_by_stream(x, streams)[index].to(bias.dtype) for x in (values, logits))
    logit += rearrange(bias, "m (s d) -> (s m) d", s=streams, d=value.shape[2])
    absent = ~present[..., None]
    return value.masked_fill_(absent, 0), logit.masked_fill_(absent, -torch.inf), index, present


def _by_stream(x: Tensor, streams: int) -> Tensor:
    return x.view(x.shape[0] * x.shape[1] * streams, x.shape[2] // streams)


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


def top_k(scores: Tensor, counts: Tensor, k: int) -> Tensor:
    scores = scores.masked_fill(scores.isnan(), torch.nan)  # a GPU would sort a NaN with its sign bit set last
    best = _hide_rest(scores, counts).argsort(dim=1, descending=True, stable=True)[:, :k]
    return F.pad(best.where(best < counts[:, None], -1).int(), (0, k - best.shape[1]), value=-1)


def block_argmax(rows: Rows) -> Tensor:
    scores, counts, size, _, blocks = rows
    padded = F.pad(_hide_rest(scores, counts), (0, blocks * size - scores.shape[1]), value=-torch.inf)
    best = padded.unflatten(1, (blocks, size)).argmax(2) + size * torch.arange(blocks, device=scores.device)
    return best.where(best < counts[:, None], -1)


def block_positions(rows: Rows) -> tuple[Tensor, Tensor]:
    positions, valid = listed_keys(rows.values, rows.size, rows.ends[:, None])
    return positions.clamp(0, max(rows.length - 1, 0)).int(), valid


def _hide_rest(scores: Tensor, counts: Tensor) -> Tensor:
    return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= counts[:, None], -torch.inf)
