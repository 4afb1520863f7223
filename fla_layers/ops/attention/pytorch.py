"""Softmax attention in plain PyTorch, one block of scores at a time. The index tables are on the CPU."""

import math

import torch
from torch import Tensor

from fla_layers.ops._common.backend import accumulator_dtype
from fla_layers.ops.attention.blocks import Block, Tokens, blocks
from fla_layers.ops.attention.pages import Slots
from fla_layers.ops.attention.records import Gradients, Inputs, Level, Results
from fla_layers.ops.merge.pytorch import merge_pair


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    dtype = accumulator_dtype(inputs.q.dtype)
    output = inputs.q.new_zeros(*inputs.q.shape[:3], inputs.levels[0].v.shape[3], dtype=dtype)
    lse = inputs.q.new_full(inputs.q.shape[:3], -math.inf, dtype=dtype)
    if inputs.sink is not None:
        lse.copy_(inputs.sink)
    state = output.flatten(0, 1), lse.flatten(0, 1)

    for level in inputs.levels if lse.numel() else ():
        if level.page_table is not None:
            level = Slots.of(level, level.page_table).gather(level)
        q, k, v = (x.flatten(0, 1) for x in (inputs.q, level.k, level.v))
        heads = k.shape[1]
        for block in blocks(inputs, level):
            scores = _scores(block, _rows(block.queries, q, heads) * inputs.scale, _rows(block.keys, k, heads))
            peak = scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(dtype).min)
            weights = scores.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True)
            part = (weights @ _rows(block.keys, v, heads)).div_(total)
            part, part_lse = _by_token(block.queries, part), _by_token(block.queries, total.log_().add_(peak))
            so_far, lse_so_far = map(block.queries.read, state)
            merged = merge_pair(so_far, lse_so_far, part, part_lse[..., 0], 1.0)
            for whole, piece in zip(state, merged, strict=True):
                block.queries.write(whole, piece)
    return output.to(inputs.q.dtype), lse


def backward(inputs: Inputs, level: Level, results: Results) -> Gradients:
    gradients = [x.new_zeros(x.shape, dtype=results.lse.dtype) for x in (inputs.q, level.k, level.v)]
    q, k, v, d_output, dq, dk, dv = (
        x.flatten(0, 1) for x in (inputs.q, level.k, level.v, results.d_output, *gradients)
    )
    lse, baseline = (x.flatten(0, 1)[..., None] for x in _row_terms(results))
    heads = k.shape[1]

    for block in blocks(inputs, level) if lse.numel() else ():
        queries, keys = _rows(block.queries, q, heads) * inputs.scale, _rows(block.keys, k, heads)
        d_rows = _rows(block.queries, d_output, heads)
        weights = _scores(block, queries, keys).sub_(_rows(block.queries, lse, heads)).exp_()
        d_scores = (d_rows @ _rows(block.keys, v, heads).mT).sub_(_rows(block.queries, baseline, heads)).mul_(weights)
        _add(block.queries, dq, (d_scores @ keys).mul_(inputs.scale))
        _add(block.keys, dk, d_scores.mT @ queries)
        _add(block.keys, dv, weights.mT @ d_rows)
    return Gradients(gradients[0], gradients[1].to(k.dtype), gradients[2].to(v.dtype))


def sink_gradient(sink: Tensor, results: Results) -> Tensor:
    lse, baseline = _row_terms(results)
    return -((sink - lse).exp() * baseline).sum((0, 1))


def _row_terms(results: Results) -> tuple[Tensor, Tensor]:
    """A finite lse, and the baseline: a score's gradient is its weight times (d_output . value - baseline)."""
    baseline = (results.d_output.to(results.lse.dtype) * results.output).sum(-1)
    if results.d_lse is not None:
        baseline = baseline - results.d_lse
    empty = results.lse == -math.inf
    return results.lse.masked_fill(empty, 0), baseline.masked_fill(empty, 0)


def _scores(block: Block, queries: Tensor, keys: Tensor) -> Tensor:
    scores = queries @ keys.mT
    if block.hidden is not None:
        hidden = block.hidden.to(scores.device)[:, None, :, None]
        scores.unflatten(2, (block.queries.width, -1)).masked_fill_(hidden, -math.inf)
    return scores


def _rows(tokens: Tokens, x: Tensor, kv_heads: int) -> Tensor:
    """[groups, kv_heads, rows, D] of x [tokens, heads, D]: a KV head meets all its query heads in one product."""
    x = tokens.read(x).to(accumulator_dtype(x.dtype))
    return x.unflatten(2, (kv_heads, x.shape[2] // kv_heads)).transpose(1, 2).flatten(2, 3)


def _by_token(tokens: Tokens, rows: Tensor) -> Tensor:
    return rows.unflatten(2, (tokens.width, rows.shape[2] // tokens.width)).transpose(1, 2).flatten(2, 3)


def _add(tokens: Tokens, total: Tensor, rows: Tensor) -> None:
    tokens.write(total, tokens.read(total) + _by_token(tokens, rows))
