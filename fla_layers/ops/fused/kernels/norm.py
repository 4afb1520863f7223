"""The RMS norm, with or without a weight and a gate. A row is one head of D channels; a tile is BR rows of BD."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.kernels.launch import empty_like, launch
from fla_layers.ops.fused.kernels.pointwise import silu_and_slope
from fla_layers.runtime.gpu import ceil_div, gpu_info, next_power_of_2


@cache
def choose_tile(size: int) -> tuple[int, int, int]:
    """Rows, channels and warps: 16 elements for each thread, as far as the warps go."""
    channels = next_power_of_2(size)
    return max(2048 // channels, 1), channels, min(max(channels // 512, 4), 16)


@triton.jit
def _tile(number: tl.tensor, rows: tl.tensor, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr) -> tl.tuple:
    row, channel = tl.cast(number, tl.int64) * BR + tl.arange(0, BR)[:, None], tl.arange(0, BD)[None, :]
    return row * D + channel, (row < rows) & (channel < D)


@triton.jit
def _gains(weight: tl.tensor, D: tl.constexpr, BD: tl.constexpr) -> tl.tensor:
    gains = tl.full([1, BD], 1.0, tl.float32)
    if weight is not None:
        channel = tl.arange(0, BD)[None, :]
        gains = tl.load(weight + channel, channel < D, 0.0).to(tl.float32)
    return gains


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, y: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    element, inside = _tile(tl.program_id(0), rows, D, BR, BD)
    values, gains = tl.load(x + element, inside, 0.0).to(tl.float32), _gains(weight, D, BD)
    if gate is not None:
        silu, _ = silu_and_slope(tl.load(gate + element, inside, 0.0).to(tl.float32))
        gains *= silu
    tl.store(y + element, values * _inverse_rms(values, eps, D) * gains, inside)


def rms_norm(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, size: int, eps: float, dtype: torch.dtype
) -> Tensor:
    y, rows = torch.empty_like(x, dtype=dtype), x.numel() // size
    height, width, warps = choose_tile(size)
    launch(rms_norm_kernel, ceil_div(rows, height), warps, (x, gate, weight, y), rows, eps, size, height, width)
    return y


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward_kernel(
    dy: tl.tensor, y: tl.tensor, x: tl.tensor, gate: tl.tensor, weight: tl.tensor,
    dx: tl.tensor, d_gate: tl.tensor, d_weights: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The programs take the tiles in turn, and each writes its own share of the weight's gradient."""
    gains, d_gains = _gains(weight, D, BD), tl.zeros([BR, BD], tl.float32)
    for number in range(tl.program_id(0), (rows - 1) // BR + 1, tl.num_programs(0)):
        element, inside = _tile(number, rows, D, BR, BD)
        values = tl.load(x + element, inside, 0.0).to(tl.float32)
        gradient = tl.load(dy + element, inside, 0.0).to(tl.float32)
        if gate is not None:
            gates = tl.load(gate + element, inside, 0.0)
        inverse = _inverse_rms(values, eps, D)
        normed = values * tl.where(inside, inverse, 0.0)  # with eps = 0, rows past the end would give NaN
        result = normed * gains
        if gate is not None:
            silu, slope = silu_and_slope(gates.to(tl.float32))
            tl.store(d_gate + element, gradient * result * slope, inside)
            gradient, result = gradient * silu, result * silu
        if y is not None:
            tl.store(y + element, result, inside)
        d_gains += gradient * normed
        gradient *= gains
        tl.store(
            dx + element, inverse * (gradient - normed * (tl.sum(gradient * normed, 1, keep_dims=True) / D)), inside
        )
    if weight is not None:
        channel = tl.arange(0, BD)
        tl.store(d_weights + channel * tl.num_programs(0) + tl.program_id(0), tl.sum(d_gains, 0), channel < D)


def rms_norm_backward(
    dy: Tensor, y: Tensor | None, x: Tensor, gate: Tensor | None, weight: Tensor | None, size: int, eps: float
) -> tuple[Tensor | None, ...]:
    """Also fills `y` with the forward pass's result."""
    rows = x.numel() // size
    height, width, warps = choose_tile(size)
    programs = min(ceil_div(rows, height), gpu_info(x.device).multiprocessors * 16 // warps)
    dx, d_gate = torch.empty_like(x), empty_like(gate)
    # PyTorch sums a small matrix much faster along its rows.
    d_weights = None if weight is None else x.new_empty(size, programs, dtype=torch.float32)
    tensors = dy, y, x, gate, weight, dx, d_gate, d_weights
    launch(rms_norm_backward_kernel, programs, warps, tensors, rows, eps, size, height, width)
    return dx, d_gate, None if d_weights is None else d_weights.sum(1)
