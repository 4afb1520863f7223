"""Softmax attention in plain PyTorch, one block of scores at a time. The index tables are on the CPU.

Scores are logarithms in base 2, since a CPU's `exp` is many times slower than its `exp2` where results underflow.
"""

import math

import torch
from torch import Tensor

from fla_layers.ops.attention.blocks import Block, Tokens, blocks
from fla_layers.ops.attention.records import AttentionLevel, Inputs, Results
from fla_layers.ops.merge.pytorch import merge_pair
from fla_layers.runtime.backend import accumulator_dtype

LN_2 = math.log(2)


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    dtype = accumulator_dtype(inputs.q.dtype)
    output = inputs.q.new_zeros(inputs.output_shape, dtype=dtype)
    lse = inputs.q.new_full(inputs.q.shape[:-1], -math.inf, dtype=dtype)
    if inputs.sink is not None:
        lse.copy_(inputs.sink)
    q, state = inputs.q.flatten(0, -3), (output.flatten(0, -3), lse.flatten(0, -2))

    for level in inputs.levels if lse.numel() else ():
        heads, table = level.k.shape[-2], level.page_table
        sources = [x.flatten(0, -3) if table is None else x for x in (level.k, level.v)]
        for block in blocks(inputs, level):
            k, v = (block.keys.read(x) if table is None else block.keys.read_pages(x, table) for x in sources)
            scores, _ = _scores(inputs, block, _rows(block.queries.read(q), heads), _rows(k, heads))
            peak = scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(dtype).min)
            weights = scores.sub_(peak).exp2_()
            total = weights.sum(-1, keepdim=True)
            part = _by_token(block.queries, (weights @ _rows(v, heads)).div_(total))
            part_lse = _by_token(block.queries, total.log2_().add_(peak).mul_(LN_2))[..., 0]
            so_far, lse_so_far = map(block.queries.read, state)
            for whole, merged in zip(state, merge_pair(so_far, lse_so_far, part, part_lse, 1.0), strict=True):
                block.queries.write(whole, merged)
    return output.to(inputs.q.dtype), lse


def backward(inputs: Inputs, level: AttentionLevel, results: Results) -> tuple[Tensor, Tensor, Tensor]:
    """For a level without pages: dq in the accumulator's dtype, dk and dv."""
    gradients = [x.new_zeros(x.shape, dtype=results.lse.dtype) for x in (inputs.q, level.k, level.v)]
    dq, dk, dv = (x.flatten(0, -3) for x in gradients)
    lse, baseline = row_terms(results)
    log_total = (lse / LN_2).clamp_min_(torch.finfo(lse.dtype).min)
    of_queries = [x.flatten(0, -3) for x in (inputs.q, results.d_output, log_total[..., None], baseline[..., None])]
    of_keys = [x.flatten(0, -3) for x in (level.k, level.v)]
    heads, scale = level.k.shape[-2], inputs.score_scale

    for block in blocks(inputs, level) if lse.numel() else ():
        q, d_output, log_total, baseline = (_rows(block.queries.read(x), heads) for x in of_queries)
        k, v = (_rows(block.keys.read(x), heads) for x in of_keys)
        scores, tanh = _scores(inputs, block, q, k)
        weights = scores.sub_(log_total).exp2_()
        d_scores = (d_output @ v.mT).sub_(baseline).mul_(weights)
        if tanh is not None:
            d_scores *= 1 - tanh.square_()
        _add(block.queries, dq, d_scores @ k, scale)
        _add(block.keys, dk, d_scores.mT @ q, scale)
        _add(block.keys, dv, weights.mT @ d_output, 1)
    return gradients[0], gradients[1].to(level.k.dtype), gradients[2].to(level.v.dtype)


def sink_gradient(sink: Tensor, lse: Tensor, baseline: Tensor) -> Tensor:
    """From what `row_terms` returns."""
    return -((sink - lse).masked_fill(sink == math.inf, 0).exp() * baseline).flatten(0, -2).sum(0)


def row_terms(results: Results) -> tuple[Tensor, Tensor]:
    """An lse above -inf, and the baseline: a score's gradient is its weight times (d_output . value - baseline)."""
    baseline = (results.d_output.to(results.lse.dtype) * results.output).sum(-1)
    if results.d_lse is not None:
        baseline = baseline - results.d_lse
    empty = results.lse == -math.inf
    return results.lse.masked_fill(empty, 0), baseline.masked_fill(empty, 0)


def _scores(inputs: Inputs, block: Block, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """Also returns the tanh of a soft cap."""
    if inputs.softcap is None:
        scores, tanh = (q * (inputs.score_scale / LN_2)) @ k.mT, None
    else:
        tanh = (q @ k.mT).mul_(inputs.score_scale).div_(inputs.softcap).tanh_()
        scores = tanh * (inputs.softcap / LN_2)
    if block.hidden is not None:
        scores.unflatten(2, (block.queries.width, -1)).masked_fill_(block.hidden[:, None, :, None], -math.inf)
    return scores, tanh


def _rows(x: Tensor, kv_heads: int) -> Tensor:
    """From [groups, tokens, heads, D] to [groups, kv_heads, rows, D]: a KV head meets all its query heads at once."""
    x = x.to(accumulator_dtype(x.dtype))
    return x.unflatten(2, (kv_heads, x.shape[2] // kv_heads)).transpose(1, 2).flatten(2, 3)


def _by_token(tokens: Tokens, rows: Tensor) -> Tensor:
    return rows.unflatten(2, (tokens.width, rows.shape[2] // tokens.width)).transpose(1, 2).flatten(2, 3)


def _add(tokens: Tokens, total: Tensor, rows: Tensor, factor: float) -> None:
    tokens.write(total, tokens.read(total).add_(_by_token(tokens, rows), alpha=factor))
