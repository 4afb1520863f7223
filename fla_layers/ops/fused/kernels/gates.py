"""The gates of the delta rules and of Mamba-2. A tile is BR tokens by BC of the C channels, which belong to H heads.

A token's H betas go with its first H channels.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.kernels.pointwise import log_sigmoid, sigmoid
from fla_layers.ops.fused.records import StepGates
from fla_layers.runtime.gpu import ceil_div, gpu_info, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator


def _tiling(inputs: StepGates) -> tuple[int, int, dict[str, Any]]:
    """The numbers of tiles along tokens and along channels, and what both kernels bind."""
    rows, channels = inputs.logits.shape[:-1].numel(), len(inputs.dt_bias)
    width = min(next_power_of_2(channels), 128)
    height = 1024 // width
    bound = dict(
        rows=rows, beta_max=inputs.beta_max, lower_bound=inputs.lower_bound, dt_min=inputs.dt_min,
        dt_max=inputs.dt_max, C=channels, H=len(inputs.A_log), BR=height, BC=width,
    )  # fmt: skip
    return ceil_div(rows, height), ceil_div(channels, width), bound


@triton.jit
def _channels(A_log: tl.tensor, dt_bias: tl.tensor, C: tl.constexpr, H: tl.constexpr, BC: tl.constexpr) -> tl.tuple:
    """This program's channels, with their rates and biases."""
    channel = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    rate = tl.exp(tl.load(A_log + channel // (C // H), channel < C, 0.0).to(tl.float32))
    return channel, rate, tl.load(dt_bias + channel, channel < C, 0.0).to(tl.float32)


@triton.jit
def _tokens(number: tl.tensor, mask: tl.tensor, rows: tl.tensor, BR: tl.constexpr) -> tl.tuple:
    """A tile's rows, and which of them are real tokens."""
    row = tl.cast(number, tl.int64) * BR + tl.arange(0, BR)[:, None]
    is_real = row < rows
    if mask is not None:
        is_real = tl.load(mask + row, is_real, 0) != 0
    return row, is_real


@triton.jit
def _step(z: tl.tensor, dt_min: tl.tensor, dt_max: tl.tensor) -> tl.tuple:
    """softplus(z) within its limits, and its slope."""
    dt, slope = -log_sigmoid(-z), sigmoid(z)
    if dt_min is not None:
        slope = tl.where((dt < dt_min) | (dt > dt_max), 0.0, slope)
        dt = tl.where(dt < dt_min, dt_min, tl.where(dt > dt_max, dt_max, dt))  # unlike a clamp, this keeps NaN
    return dt, slope


@triton.jit(do_not_specialize=["rows"])
def step_gates_kernel(
    logits: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, beta_logits: tl.tensor, mask: tl.tensor,
    g: tl.tensor, weights: tl.tensor, rows: tl.tensor, beta_max: tl.tensor, lower_bound: tl.tensor,
    dt_min: tl.tensor, dt_max: tl.tensor, C: tl.constexpr, H: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    channel, rate, bias = _channels(A_log, dt_bias, C, H, BC)
    row, is_real = _tokens(tl.program_id(0), mask, rows, BR)
    element, inside = row * C + channel, (row < rows) & (channel < C)
    z = tl.load(logits + element, inside, 0.0).to(tl.float32) + bias
    if lower_bound is None:
        dt, _slope = _step(z, dt_min, dt_max)
        decay = -rate * dt
        if beta_logits is None:
            tl.store(weights + element, tl.where(is_real, dt, 0.0), inside)
    else:
        decay = lower_bound * sigmoid(rate * z)
    tl.store(g + element, tl.where(is_real, decay, 0.0), inside)
    if beta_logits is not None:  # noqa: SIM102
        if tl.program_id(1) * BC < H:
            head, is_head = row * H + channel, (row < rows) & (channel < H)
            beta = beta_max * sigmoid(tl.load(beta_logits + head, is_head, 0.0).to(tl.float32))
            tl.store(weights + head, tl.where(is_real, beta, 0.0), is_head)


def bind_step_gates(inputs: StepGates) -> Callable[[StepGates], tuple[Tensor, Tensor]]:
    (tiles, blocks, bound), logits, betas = _tiling(inputs), inputs.logits, inputs.beta_logits
    launch = Launch(step_gates_kernel, (tiles, blocks), logits.device, **bound)
    new_g = allocator(logits.shape, torch.float32, logits.device)
    shape, dtype = (logits.shape, logits.dtype) if betas is None else (betas.shape, torch.float32)
    new_weights = allocator(shape, dtype, logits.device)

    def step_gates(inputs: StepGates) -> tuple[Tensor, Tensor]:
        launch(*inputs[:5], g := new_g(), weights := new_weights())
        return g, weights

    return step_gates


@triton.jit(do_not_specialize=["rows"])
def step_gates_backward_kernel(
    logits: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, beta_logits: tl.tensor, mask: tl.tensor,
    dg: tl.tensor, d_weights: tl.tensor, d_logits: tl.tensor, d_beta_logits: tl.tensor, shares: tl.tensor,
    rows: tl.tensor, beta_max: tl.tensor, lower_bound: tl.tensor, dt_min: tl.tensor, dt_max: tl.tensor,
    C: tl.constexpr, H: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """The programs take the tiles in turn, and each writes its shares of the gradients of A_log and dt_bias."""
    channel, rate, bias = _channels(A_log, dt_bias, C, H, BC)
    d_A_log, d_bias = tl.zeros([BR, BC], tl.float32), tl.zeros([BR, BC], tl.float32)
    for number in range(tl.program_id(0), (rows - 1) // BR + 1, tl.num_programs(0)):
        row, is_real = _tokens(number, mask, rows, BR)
        element, counts = row * C + channel, is_real & (channel < C)
        z = tl.load(logits + element, counts, 0.0).to(tl.float32) + bias
        gradient = tl.load(dg + element, counts, 0.0)
        if lower_bound is None:
            dt, slope = _step(z, dt_min, dt_max)
            gradient *= -rate
            d_A_log += gradient * dt
            if beta_logits is None:
                gradient += tl.load(d_weights + element, counts, 0.0).to(tl.float32)
            gradient *= slope
        else:
            gradient *= lower_bound * rate * sigmoid(rate * z) * sigmoid(-rate * z)
            d_A_log += gradient * z
        d_bias += gradient
        tl.store(d_logits + element, gradient, (row < rows) & (channel < C))
        if beta_logits is not None:  # noqa: SIM102
            if tl.program_id(1) * BC < H:
                head, is_head = row * H + channel, is_real & (channel < H)
                b = tl.load(beta_logits + head, is_head, 0.0).to(tl.float32)
                d_b = tl.load(d_weights + head, is_head, 0.0) * beta_max * sigmoid(b) * sigmoid(-b)
                tl.store(d_beta_logits + head, d_b, (row < rows) & (channel < H))
    share = shares + channel * tl.num_programs(0) + tl.program_id(0)
    tl.store(share, tl.sum(d_A_log, 0, keep_dims=True), channel < C)
    tl.store(share + C * tl.num_programs(0), tl.sum(d_bias, 0, keep_dims=True), channel < C)


def bind_step_gates_backward(task: tuple[StepGates, Any, Any]) -> Callable[[Any], tuple[Tensor | None, ...]]:
    (tiles, blocks, bound), device = _tiling(task[0]), task[0].logits.device
    programs = min(tiles, ceil_div(8 * gpu_info(device).multiprocessors, blocks))
    launch = Launch(step_gates_backward_kernel, (programs, blocks), device, **bound)
    new_shares = allocator((2, bound["C"], programs), torch.float32, device)

    def gradients(task: tuple[StepGates, Tensor | None, Tensor | None]) -> tuple[Tensor | None, ...]:
        (logits, _, _, betas, *_), dg, d_weights = task
        if dg is None:
            dg = torch.zeros_like(logits, dtype=torch.float32)
        if d_weights is None:
            d_weights = torch.zeros_like(logits) if betas is None else torch.zeros_like(betas, dtype=torch.float32)
        d_logits, d_betas = torch.empty_like(logits), None if betas is None else torch.empty_like(betas)
        launch(*task[0][:5], dg, d_weights, d_logits, d_betas, shares := new_shares())
        d_A_log, d_bias = shares.sum(2)
        return d_logits, d_A_log if bound["C"] == bound["H"] else d_A_log.view(bound["H"], -1).sum(1), d_bias, d_betas

    return gradients
