"""GLA's gate, straight from its half-precision input of rank R. A tile is BR tokens by BC of the C channels."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.kernels.pointwise import decay_of, decay_options, log_sigmoid, sigmoid
from fla_layers.ops.fused.kernels.shares import bind_sum
from fla_layers.ops.fused.records import LowRankDecay
from fla_layers.runtime.gpu import ceil_div, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator


def _bound(inputs: LowRankDecay) -> dict[str, Any]:
    (channels, rank), rows = inputs.weight.shape, inputs.x.shape[:-1].numel()
    sizes = dict(rows=rows, C=channels, R=rank, PADDED_R=max(next_power_of_2(rank), 16), BR=64, BC=64)
    return decay_options(inputs) | sizes


@triton.jit
def _narrow(
    first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, R: tl.constexpr, PADDED_R: tl.constexpr
) -> tl.tuple:
    """SIZE rows of a [count, R] matrix: their numbers, offsets and mask."""
    row, column = first + tl.arange(0, SIZE), tl.arange(0, PADDED_R)[None, :]
    return row, row[:, None] * R + column, (row[:, None] < count) & (column < R)


@triton.jit
def _logits(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    logits = tl.dot(x, tl.trans(weight))
    if bias is not None:
        logits += tl.load(bias + channel, channel < C, 0.0).to(tl.float32)[None, :]
    return logits


@triton.jit(do_not_specialize=["rows"])
def low_rank_decay_kernel(
    x_in: tl.tensor, weight_in: tl.tensor, bias: tl.tensor, decay: tl.tensor, scale: tl.tensor, floor: tl.tensor,
    rows: tl.tensor, C: tl.constexpr, R: tl.constexpr, PADDED_R: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    row, in_x, is_x = _narrow(tl.program_id(0).to(tl.int64) * BR, rows, BR, R, PADDED_R)
    channel, in_weight, is_weight = _narrow(tl.program_id(1) * BC, C, BC, R, PADDED_R)
    x = tl.load(x_in + in_x, is_x, 0.0)
    logits = _logits(x, tl.load(weight_in + in_weight, is_weight, 0.0).to(x.dtype), bias, channel, C)
    inside = (row[:, None] < rows) & (channel[None, :] < C)
    tl.store(decay + row[:, None] * C + channel[None, :], decay_of(logits, scale, floor), inside)


def bind_low_rank_decay(inputs: LowRankDecay) -> Callable[[LowRankDecay], Tensor]:
    x, bound = inputs.x, _bound(inputs)
    grid = ceil_div(bound["rows"], bound["BR"]), ceil_div(bound["C"], bound["BC"])
    launch = Launch(low_rank_decay_kernel, grid, x.device, **bound)
    new_decay = allocator((*x.shape[:-1], bound["C"]), x.dtype, x.device)

    def run(inputs: LowRankDecay) -> Tensor:
        launch(*inputs[:3], decay := new_decay())
        return decay

    return run


@triton.jit(do_not_specialize=["rows"])
def low_rank_decay_backward_kernel(
    x_in: tl.tensor, weight_in: tl.tensor, bias: tl.tensor, d_decay: tl.tensor, dx_out: tl.tensor, shares: tl.tensor,
    scale: tl.tensor, floor: tl.tensor, rows: tl.tensor, C: tl.constexpr, R: tl.constexpr, PADDED_R: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes all channels of its tokens, and writes their shares of the weight's and the bias's gradients."""
    program = tl.program_id(0).to(tl.int64)
    row, in_x, is_x = _narrow(program * BR, rows, BR, R, PADDED_R)
    x, dx = tl.load(x_in + in_x, is_x, 0.0), tl.zeros([BR, PADDED_R], tl.float32)
    shares += program * C * (R + (bias is not None))
    for first in range(0, C, BC):
        channel, in_weight, is_weight = _narrow(first, C, BC, R, PADDED_R)
        weight, inside = tl.load(weight_in + in_weight, is_weight, 0.0), (row[:, None] < rows) & (channel[None, :] < C)
        gradient = tl.load(d_decay + row[:, None] * C + channel[None, :], inside, 0.0).to(tl.float32)
        logits = _logits(x, weight.to(x.dtype), bias, channel, C)
        gradient *= scale * sigmoid(-logits)
        if floor is not None:
            gradient = tl.where(log_sigmoid(logits) * scale < floor, 0.0, gradient)
        dx = tl.dot(gradient.to(x.dtype), weight.to(x.dtype), dx)
        tl.store(shares + in_weight, tl.dot(tl.trans(gradient.to(x.dtype)), x), is_weight)
        if bias is not None:
            tl.store(shares + C * R + channel, tl.sum(gradient, 0), channel < C)
    tl.store(dx_out + in_x, dx, is_x)


def bind_low_rank_decay_backward(task: tuple[LowRankDecay, Tensor]) -> Callable[[Any], tuple[Tensor, ...]]:
    bound = _bound(task[0])
    programs = ceil_div(bound["rows"], bound["BR"])
    launch = Launch(low_rank_decay_backward_kernel, programs, task[1].device, **bound)
    new_shares, sum_shares = bind_sum(programs, [x for x in task[0][1:3] if x is not None])

    def run(task: tuple[LowRankDecay, Tensor]) -> tuple[Tensor, ...]:
        launch(*task[0][:3], task[1], dx := torch.empty_like(task[0].x), shares := new_shares())
        return dx, *sum_shares(shares)

    return run
