"""The RMS norm of each head, followed by rotary positions on its first R channels. Rows and tiles are the norm's.

In the input a head of D channels may be followed by as many of a gate, which are copied out as they are.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.kernels.activation import inverse_rms, norm_tiling
from fla_layers.ops.fused.records import NormedRotary
from fla_layers.runtime.gpu import gpu_info
from fla_layers.runtime.launch import Launch, allocator


def _tiling(inputs: NormedRotary) -> tuple[int, dict[str, Any]]:
    (*_, heads, width), size = inputs.x.shape, len(inputs.weight)
    tiles, bound = norm_tiling(inputs.x.numel() // width, size, inputs.eps, inputs.zero_centered)
    return tiles, bound | dict(H=heads, R=inputs.cos.shape[2], WIDTH=width)


@triton.jit
def _load(start: tl.tensor, channel: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(start + channel, inside, 0.0).to(tl.float32)


@triton.jit
def _partners(start: tl.tensor, channel: tl.tensor, is_row: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """For each of the first R channels, the one in their other half. As two loads, since each of them can be wide."""
    is_first, is_second = is_row & (channel < R // 2), is_row & (channel >= R // 2) & (channel < R)
    return _load(start + R // 2, channel, is_first) + _load(start - R // 2, channel, is_second)


@triton.jit(do_not_specialize=["rows"])
def normed_rotary_kernel(
    x: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, y: tl.tensor, gate: tl.tensor, rows: tl.tensor,
    eps: tl.tensor, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr, ZERO_CENTERED: tl.constexpr, H: tl.constexpr,
    R: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None], tl.arange(0, BD)[None, :]
    inside, turns, angle = (row < rows) & (channel < D), (row < rows) & (channel < R), row // H * R
    values, partners = _load(x + row * WIDTH, channel, inside), _partners(x + row * WIDTH, channel, row < rows, R)
    own = values * (_load(weight, channel, channel < D) + (1 if ZERO_CENTERED else 0))
    partners *= _partners(weight, channel, channel < D, R) + (1 if ZERO_CENTERED else 0)
    turned = own * _load(cos + angle, channel, turns)
    turned += tl.where(channel < R // 2, -partners, partners) * _load(sin + angle, channel, turns)
    tl.store(y + row * D + channel, tl.where(channel < R, turned, own) * inverse_rms(values, eps, D), inside)
    if gate is not None:
        tl.store(gate + row * D + channel, tl.load(x + row * WIDTH + D + channel, inside), inside)


def bind_normed_rotary(inputs: NormedRotary) -> Callable[[NormedRotary], tuple[Tensor, Tensor | None]]:
    (tiles, bound), x = _tiling(inputs), inputs.x
    launch, has_gate = Launch(normed_rotary_kernel, tiles, x.device, **bound), inputs.has_gate
    new = allocator((*x.shape[:3], bound["D"]), x.dtype, x.device)

    def run(inputs: NormedRotary) -> tuple[Tensor, Tensor | None]:
        launch(*inputs[:4], y := new(), gate := new() if has_gate else None)
        return y, gate

    return run


@triton.jit(do_not_specialize=["rows"])
def normed_rotary_backward_kernel(
    x: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, dy: tl.tensor, d_gate: tl.tensor, dx: tl.tensor,
    d_weights: tl.tensor, rows: tl.tensor, eps: tl.tensor, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
    ZERO_CENTERED: tl.constexpr, H: tl.constexpr, R: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The programs take the tiles in turn, and each writes its own share of the weight's gradient."""
    channel, d_gains = tl.arange(0, BD)[None, :], tl.zeros([BR, BD], tl.float32)
    gains = _load(weight, channel, channel < D) + (1 if ZERO_CENTERED else 0)
    for number in range(tl.program_id(0), (rows - 1) // BR + 1, tl.num_programs(0)):
        row = tl.cast(number, tl.int64) * BR + tl.arange(0, BR)[:, None]
        inside, turns, angle = (row < rows) & (channel < D), (row < rows) & (channel < R), row // H * R
        values, gradient = _load(x + row * WIDTH, channel, inside), _load(dy + row * D, channel, inside)
        crossed = _partners(dy + row * D, channel, row < rows, R) * _partners(sin + angle, channel, row < rows, R)
        turned = gradient * _load(cos + angle, channel, turns) + tl.where(channel < R // 2, crossed, -crossed)
        if d_gate is not None:
            tl.store(dx + row * WIDTH + D + channel, tl.load(d_gate + row * D + channel, inside), inside)
        gradient, inverse = tl.where(channel < R, turned, gradient), inverse_rms(values, eps, D)
        normed = values * tl.where(inside, inverse, 0.0)  # with eps = 0, rows past the end would give NaN
        d_gains += gradient * normed
        gradient *= gains
        gradient -= normed * (tl.sum(gradient * normed, 1, keep_dims=True) / D)
        tl.store(dx + row * WIDTH + channel, inverse * gradient, inside)
    share = d_weights + channel * tl.num_programs(0) + tl.program_id(0)
    tl.store(share, tl.sum(d_gains, 0, keep_dims=True), channel < D)


def bind_normed_rotary_backward(task: tuple[NormedRotary, Any, Any]) -> Callable[[Any], tuple[Tensor, Tensor]]:
    (tiles, bound), x, has_gate = _tiling(task[0]), task[0].x, task[0].has_gate
    programs = min(tiles, gpu_info(x.device).multiprocessors * 16 // bound["num_warps"])
    launch = Launch(normed_rotary_backward_kernel, programs, x.device, **bound)
    new_shares, shape = allocator((bound["D"], programs), torch.float32, x.device), (*x.shape[:3], bound["D"])

    def gradients(task: tuple[NormedRotary, Tensor | None, Tensor | None]) -> tuple[Tensor, Tensor]:
        (x, *_), dy, d_gate = task
        dy = x.new_zeros(shape) if dy is None else dy
        d_gate = x.new_zeros(shape) if d_gate is None and has_gate else d_gate
        launch(*task[0][:4], dy, d_gate, dx := torch.empty_like(x), shares := new_shares())
        return dx, shares.sum(1)

    return gradients
