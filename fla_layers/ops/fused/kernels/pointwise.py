"""The gate and SwiGLU, on tensors read as one flat row.

Its length comes as `groups` of GROUP elements, which lets loads be wide although the length is in no compile key.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.records import LogDecay, LowRankDecay
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch

_BLOCK = tl.constexpr(2048)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.where(x < -88.0, 88.0, -x)))  # unlike a minimum, this keeps NaN


@triton.jit
def silu_and_slope(x: tl.tensor) -> tl.tuple:
    share = 1 / (1 + tl.exp(tl.minimum(-x, 88.0)))
    return x * share, share * (1 + x * (1 - share))


@triton.jit
def gate_and_slope(x: tl.tensor, SIGMOID: tl.constexpr) -> tl.tuple:
    if SIGMOID:
        factor = sigmoid(x)
        slope = factor * (1 - factor)
    else:
        factor, slope = silu_and_slope(x)
    return factor, slope


@triton.jit
def log_sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the digits of a weak decay.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small * (1 / 3))), tl.log(1 + small))
    return tl.minimum(x, 0.0) - log1p


@triton.jit
def decay_of(logits: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tensor:
    decay = log_sigmoid(logits) * scale
    if floor is not None:
        decay = tl.where(decay < floor, floor, decay)  # unlike a maximum, this keeps NaN
    return decay


@triton.jit
def _elements(groups: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    element = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    return element, element < groups.to(tl.int64) * GROUP


def pointwise_launch(kernel: Any, x: Tensor, **bound: float | None) -> Launch:
    count, group = x.numel(), math.gcd(x.shape[-1] if x.ndim else 1, 8)
    return Launch(kernel, ceil_div(count, _BLOCK.value), x.device, groups=count // group, GROUP=group, **bound)


def decay_options(inputs: LogDecay | LowRankDecay) -> dict[str, Any]:
    return dict(scale=1 / float(inputs.normalizer), floor=None if inputs.clamp_min is None else float(inputs.clamp_min))


def _decay_launch(kernel: Any, inputs: LogDecay) -> Launch:
    return pointwise_launch(kernel, inputs.logits, **decay_options(inputs))


@triton.jit(do_not_specialize=["groups"])
def log_decay_kernel(
    logits: tl.tensor, decay: tl.tensor, scale: tl.tensor, floor: tl.tensor, groups: tl.tensor, GROUP: tl.constexpr
) -> None:
    element, inside = _elements(groups, GROUP)
    tl.store(decay + element, decay_of(tl.load(logits + element, inside, 0.0).to(tl.float32), scale, floor), inside)


def bind_log_decay(inputs: LogDecay) -> Callable[[LogDecay], Tensor]:
    launch = _decay_launch(log_decay_kernel, inputs)

    def log_decay(inputs: LogDecay) -> Tensor:
        launch(inputs.logits, decay := torch.empty_like(inputs.logits))
        return decay

    return log_decay


@triton.jit(do_not_specialize=["groups"])
def log_decay_backward_kernel(
    d_decay: tl.tensor, saved: tl.tensor, d_logits: tl.tensor, scale: tl.tensor, floor: tl.tensor,
    groups: tl.tensor, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    element, inside = _elements(groups, GROUP)
    y = tl.load(saved + element, inside, 0.0).to(tl.float32)
    gradient = tl.load(d_decay + element, inside, 0.0).to(tl.float32) * scale
    if floor is None:
        y /= scale
    else:
        y = log_sigmoid(y)
        gradient = tl.where(y * scale < floor, 0.0, gradient)
    # The slope of y = logsigmoid(x) is 1 - exp(y), which cancels near 0.
    slope = tl.where(y > -0.02, -y * (1 + y * (0.5 + y * (1 / 6))), 1 - tl.exp(y))
    tl.store(d_logits + element, gradient * slope, inside)


def bind_log_decay_backward(task: tuple[LogDecay, Tensor]) -> Callable[[Any], tuple[Tensor]]:
    """Without `clamp_min`, the output stands in the place of the logits."""
    launch = _decay_launch(log_decay_backward_kernel, task[0])

    def gradient(task: tuple[LogDecay, Tensor]) -> tuple[Tensor]:
        launch(task[1], task[0].logits, d_logits := torch.empty_like(task[1]))
        return (d_logits,)

    return gradient


@triton.jit(do_not_specialize=["groups"])
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, y: tl.tensor, groups: tl.tensor, GROUP: tl.constexpr, SIGMOID: tl.constexpr
) -> None:
    element, inside = _elements(groups, GROUP)
    gates, ups = tl.load(gate + element, inside, 0.0), tl.load(up + element, inside, 0.0)
    factor, _ = gate_and_slope(gates.to(tl.float32), SIGMOID)
    tl.store(y + element, factor * ups.to(tl.float32), inside)


@triton.jit(do_not_specialize=["groups"])
def swiglu_backward_kernel(
    dy: tl.tensor, y: tl.tensor, gate: tl.tensor, up: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor,
    groups: tl.tensor, GROUP: tl.constexpr, SIGMOID: tl.constexpr,
) -> None:  # fmt: skip
    element, inside = _elements(groups, GROUP)
    gradient = tl.load(dy + element, inside, 0.0).to(tl.float32)
    ups = tl.load(up + element, inside, 0.0).to(tl.float32)
    factor, slope = gate_and_slope(tl.load(gate + element, inside, 0.0).to(tl.float32), SIGMOID)
    tl.store(d_gate + element, gradient * ups * slope, inside)
    tl.store(d_up + element, gradient * factor, inside)
    if y is not None:
        tl.store(y + element, factor * ups, inside)
