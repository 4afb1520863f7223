"""Softmax pooling of blocks of M tokens into entries of D channels, each channel on its own.

Tokens have STREAMS * D channels. The last stream is read from an entry's own block, and one before it from the block
before.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.kernels.softmax import LOWEST
from fla_layers.ops.sparse.records import Pooling, PoolingBackward
from fla_layers.ops.sparse.tiles import choose_compress_tile
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch

_ENTRIES_PER_PROGRAM = tl.constexpr(16)  # in the backward pass, which sums their gradients of the bias


@triton.jit
def _load_block(
    values: tl.tensor, logits: tl.tensor, bias: tl.tensor, entries: tl.tuple, entry: tl.tensor,
    stream: tl.tensor, slot: tl.tensor, channel: tl.tensor, M: tl.constexpr, D: tl.constexpr, STREAMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns one stream's [slots, channels] values and biased logits, where they lie, and which exist."""
    back = STREAMS - 1 - stream
    present = (slot < tl.where(tl.load(entries.number + entry) >= back, M, 0))[:, None] & (channel < D)
    within = slot[:, None].to(tl.int64) * (STREAMS * D) + stream * D + channel
    offset = (tl.load(entries.first_token + entry) - back * M) * (STREAMS * D) + within
    logit = tl.load(logits + offset, present, -float("inf")).to(tl.float32) + tl.load(bias + within, present, 0.0)
    return tl.load(values + offset, present, 0.0).to(tl.float32), logit, offset, present


@triton.jit
def pool_tile(peak: tl.tensor, total: tl.tensor, result: tl.tensor, value: tl.tensor, logit: tl.tensor) -> tl.tuple:
    """Adds [slots, channels] to each channel's largest logit, sum of weights and sum of weighted values."""
    next_peak = tl.maximum(peak, tl.max(logit, 0))
    kept, weight = tl.exp(peak - next_peak), tl.exp(logit - next_peak)
    return next_peak, total * kept + tl.sum(weight, 0), result * kept + tl.sum(weight * value, 0)


@triton.jit
def compress_kernel(
    pooled: tl.tensor, lse: tl.tensor, values: tl.tensor, logits: tl.tensor, bias: tl.tensor, entries: tl.tuple,
    M: tl.constexpr, D: tl.constexpr, STREAMS: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    entry, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BD + tl.arange(0, BD)
    peak, total, result = tl.full([BD], LOWEST, tl.float32), tl.zeros([BD], tl.float32), tl.zeros([BD], tl.float32)
    for stream in tl.static_range(STREAMS):
        for start in range(0, M, BM):
            slot = start + tl.arange(0, BM)
            value, logit, _, _ = _load_block(values, logits, bias, entries, entry, stream, slot, channel, M, D, STREAMS)
            peak, total, result = pool_tile(peak, total, result, value, logit)
    total = tl.where(total == 0, 1.0, total)
    tl.store(pooled + entry * D + channel, result / total, channel < D)
    tl.store(lse + entry * D + channel, peak + tl.log(total), channel < D)


@triton.jit(do_not_specialize=["count"])
def compress_gradients_kernel(
    d_values: tl.tensor, d_logits: tl.tensor, d_bias: tl.tensor, d_pooled: tl.tensor, pooled: tl.tensor, lse: tl.tensor,
    count: tl.tensor, values: tl.tensor, logits: tl.tensor, bias: tl.tensor, entries: tl.tuple,
    M: tl.constexpr, D: tl.constexpr, STREAMS: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    share, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BD + tl.arange(0, BD)
    stream, slot = tl.program_id(2) % STREAMS, tl.program_id(2) // STREAMS * BM + tl.arange(0, BM)
    total = tl.zeros([BM, BD], tl.float32)
    for step in range(tl.minimum(count - share * _ENTRIES_PER_PROGRAM, _ENTRIES_PER_PROGRAM)):
        entry = share * _ENTRIES_PER_PROGRAM + step
        value, logit, offset, present = _load_block(
            values, logits, bias, entries, entry, stream, slot, channel, M, D, STREAMS
        )
        own = entry * D + channel
        d_value = tl.exp(logit - tl.load(lse + own, channel < D, 0.0)) * tl.load(d_pooled + own, channel < D, 0.0)
        d_logit = tl.where(present, d_value * (value - tl.load(pooled + own, channel < D, 0.0)), 0.0)
        tl.store(d_values + offset, d_value, present)
        tl.store(d_logits + offset, d_logit, present)
        total += d_logit
    target = d_bias + ((share * M + slot[:, None]) * STREAMS + stream) * D + channel
    tl.store(target, total, (slot < M)[:, None] & (channel < D))


def bind_compress(inputs: Pooling) -> Callable[[Pooling], tuple[Tensor, Tensor]]:
    """For the result and its lse, both in float32."""
    sizes, shape = _sizes(inputs), inputs.shape
    grid = shape[0] * shape[1], ceil_div(shape[2], sizes["BD"])
    launch = Launch(compress_kernel, grid, inputs.values.device, **sizes)

    def compress(inputs: Pooling) -> tuple[Tensor, Tensor]:
        pooled, lse = inputs.bias.new_empty(shape), inputs.bias.new_empty(shape)
        launch(pooled, lse, *inputs[:3], inputs.entries())
        return pooled, lse

    return compress


def bind_compress_backward(task: PoolingBackward) -> Callable[[PoolingBackward], tuple[Tensor, Tensor, Tensor]]:
    inputs = task.inputs
    sizes, count = _sizes(inputs), inputs.shape[0] * inputs.length
    shares = ceil_div(count, _ENTRIES_PER_PROGRAM.value)
    grid = shares, ceil_div(sizes["D"], sizes["BD"]), inputs.streams * ceil_div(sizes["M"], sizes["BM"])
    launch = Launch(compress_gradients_kernel, grid, inputs.values.device, **sizes)

    def compress_backward(task: PoolingBackward) -> tuple[Tensor, Tensor, Tensor]:
        values, logits, bias = task.inputs[:3]
        gradients = torch.zeros_like(values), torch.zeros_like(logits), bias.new_empty(shares, *bias.shape)
        launch(*gradients, *task[1:], count, values, logits, bias, task.inputs.entries())
        return gradients[0], gradients[1], gradients[2].sum(0)

    return compress_backward


def _sizes(inputs: Pooling) -> dict[str, int]:
    slots, channels = choose_compress_tile(len(inputs.bias))
    return {"M": len(inputs.bias), "D": inputs.shape[2], "STREAMS": inputs.streams, "BM": slots, "BD": channels}
