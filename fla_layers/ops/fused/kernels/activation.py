"""The RMS norm, with or without a weight and a gate. A row is one head of D channels; a tile is BR rows of BD.

Without the norm it is SwiGLU, which is pointwise, and without the gate too only the matrices remain. Only the inputs
are kept for the backward pass, whose kernel writes the result again for the gradients of the matrices that follow.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.fused.kernels.pointwise import (
    gate_and_slope,
    pointwise_launch,
    swiglu_backward_kernel,
    swiglu_kernel,
)
from fla_layers.ops.fused.kernels.projections import few_rows_launch
from fla_layers.ops.fused.kernels.shares import bind_sum
from fla_layers.ops.fused.records import Activation
from fla_layers.runtime.gpu import ceil_div, gpu_info, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator

_OPTIONS = (None,) * (Activation._fields.index("addend") - 4)  # the gradients of the fields that are no tensors


def norm_tiling(rows: int, size: int, eps: float | None, zero_centered: bool) -> tuple[int, dict[str, Any]]:
    """The number of tiles, and what the kernels bind: 16 elements for each thread, as far as the warps go."""
    width = next_power_of_2(size)
    height, warps = max(2048 // width, 1), min(max(width // 512, 4), 16)
    bound = dict(rows=rows, eps=eps, D=size, BR=height, BD=width, ZERO_CENTERED=zero_centered, num_warps=warps)
    return ceil_div(rows, height), bound


def _tiling(inputs: Activation) -> tuple[int, dict[str, Any]]:
    size = operator.index(inputs.head_size or inputs.x.shape[-1])
    tiles, bound = norm_tiling(inputs.x.numel() // size, size, inputs.eps, inputs.zero_centered)
    return tiles, bound | {"SIGMOID": inputs.activation == "sigmoid"}


@triton.jit
def _tile(number: tl.tensor, rows: tl.tensor, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr) -> tl.tuple:
    row, channel = tl.cast(number, tl.int64) * BR + tl.arange(0, BR)[:, None], tl.arange(0, BD)[None, :]
    return row * D + channel, (row < rows) & (channel < D)


@triton.jit
def _gains(weight: tl.tensor, D: tl.constexpr, BD: tl.constexpr, ZERO_CENTERED: tl.constexpr) -> tl.tensor:
    gains = tl.full([1, BD], 1.0, tl.float32)
    if weight is not None:
        channel = tl.arange(0, BD)[None, :]
        gains = tl.load(weight + channel, channel < D, 0.0).to(tl.float32)
        if ZERO_CENTERED:
            gains += 1
    return gains


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, y: tl.tensor, addend: tl.tensor, total: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr, SIGMOID: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    element, inside = _tile(tl.program_id(0), rows, D, BR, BD)
    values, gains = tl.load(x + element, inside, 0.0).to(tl.float32), _gains(weight, D, BD, ZERO_CENTERED)
    if addend is not None:
        values = (values + tl.load(addend + element, inside, 0.0)).to(total.dtype.element_ty).to(tl.float32)
        tl.store(total + element, values, inside)
    if gate is not None:
        factor, _ = gate_and_slope(tl.load(gate + element, inside, 0.0).to(tl.float32), SIGMOID)
        gains *= factor
    tl.store(y + element, values * inverse_rms(values, eps, D) * gains, inside)


def bind_activation(inputs: Activation) -> Callable[[Activation], tuple[Tensor, ...]]:
    new_result, is_normed = allocator(inputs.x.shape, inputs.dtype, inputs.x.device), inputs.eps is not None
    if is_normed:
        tiles, bound = _tiling(inputs)
        launch = Launch(rms_norm_kernel, tiles, inputs.x.device, **bound)
    else:
        launch = pointwise_launch(swiglu_kernel, inputs.x, SIGMOID=inputs.activation == "sigmoid")
    (project, buffers), dtype = few_rows_launch(inputs), inputs.dtype

    def run(inputs: Activation) -> tuple[Tensor, ...]:
        (x, gate, weight, matrices), addend = inputs[:4], inputs.addend
        x, gate = x.contiguous(), None if gate is None else gate.contiguous()
        total = None if addend is None else torch.empty_like(x)
        kept = (inputs.x if total is None else total,) if inputs.returns_x else ()
        if is_normed:
            weight, addend = (None if z is None else z.contiguous() for z in (weight, addend))
            launch(x, gate, weight, y := new_result(), addend, total)
        elif gate is not None:
            launch(gate, x, y := new_result())
        else:
            y = x if x.dtype == dtype else x.to(dtype)
        if project is None:
            return (*[F.linear(y, matrix) for matrix in matrices], *kept) if matrices else (y,)
        project(y, tuple(matrices), outputs := tuple([new() for new in buffers]))
        return *outputs, *kept

    return run


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward_kernel(
    dy: tl.tensor, y: tl.tensor, x: tl.tensor, gate: tl.tensor, weight: tl.tensor,
    dx: tl.tensor, d_gate: tl.tensor, d_weights: tl.tensor, d_total: tl.tensor, d_addend: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr, SIGMOID: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    """The programs take the tiles in turn, and each writes its own share of the weight's gradient."""
    gains, d_gains = _gains(weight, D, BD, ZERO_CENTERED), tl.zeros([BR, BD], tl.float32)
    for number in range(tl.program_id(0), (rows - 1) // BR + 1, tl.num_programs(0)):
        element, inside = _tile(number, rows, D, BR, BD)
        values = tl.load(x + element, inside, 0.0).to(tl.float32)
        gradient = tl.load(dy + element, inside, 0.0).to(tl.float32)
        if gate is not None:
            gates = tl.load(gate + element, inside, 0.0)
        if d_total is not None:
            passed = tl.load(d_total + element, inside, 0.0)
        inverse = inverse_rms(values, eps, D)
        normed = values * tl.where(inside, inverse, 0.0)  # with eps = 0, rows past the end would give NaN
        result = normed * gains
        if gate is not None:
            factor, slope = gate_and_slope(gates.to(tl.float32), SIGMOID)
            tl.store(d_gate + element, gradient * result * slope, inside)
            gradient, result = gradient * factor, result * factor
        if y is not None:
            tl.store(y + element, result, inside)
        d_gains += gradient * normed
        gradient *= gains
        gradient = inverse * (gradient - normed * (tl.sum(gradient * normed, 1, keep_dims=True) / D))
        if d_total is not None:
            gradient += passed
        tl.store(dx + element, gradient, inside)
        if d_addend is not None:
            tl.store(d_addend + element, gradient, inside)
    if weight is not None:
        channel = tl.arange(0, BD)
        tl.store(d_weights + tl.program_id(0) * D + channel, tl.sum(d_gains, 0), channel < D)


def bind_activation_backward(
    inputs: Activation, learning: list[bool], of_addend: torch.dtype | None
) -> Callable[[Any], tuple[Any, ...]]:
    """Takes what the forward pass saved. The result takes that too, and a gradient or None for each output."""
    device, is_normed, rows = inputs.x.device, inputs.eps is not None, inputs.x.shape[:-1].numel()
    if is_normed:
        tiles, bound = _tiling(inputs)
        programs = min(tiles, gpu_info(device).multiprocessors * 16 // bound["num_warps"])
        launch = Launch(rms_norm_backward_kernel, programs, device, **bound)
        if inputs.weight is not None:
            new_shares, sum_shares = bind_sum(programs, [inputs.weight])
    else:
        launch = pointwise_launch(swiglu_backward_kernel, inputs.x, SIGMOID=inputs.activation == "sigmoid")
    sizes, returns_x = [len(x) for x in inputs.matrices], inputs.returns_x
    # For many narrow maps, two large products repay the copy. For SwiGLU's two wide ones they do not.
    joins, writes_y = is_normed and len(sizes) > 2 and all(learning), any(learning)
    padding = -sum(sizes) % 8  # cuBLAS's fastest kernels need rows of a multiple of 16 bytes

    def run(task: tuple[Any, ...]) -> tuple[Any, ...]:
        (x, gate, weight, matrices), cotangents = task[0][:4], task[3]
        lefts = [
            matrices[0].new_zeros(rows, size) if d is None else d.reshape(rows, size)
            for d, size in zip(cotangents, sizes, strict=False)
        ]
        if joins and padding:
            lefts.append(lefts[0].new_zeros(rows, padding))
            matrices = [*matrices, matrices[0].new_zeros(padding, x.shape[-1])]
        if joins:
            lefts, matrices = [torch.cat(lefts, 1)], [torch.cat(matrices)]
        dy = torch.mm(lefts[0], matrices[0]) if lefts else cotangents[0].contiguous()
        for index in range(1, len(lefts)):
            dy.addmm_(lefts[index], matrices[index])

        if gate is None and not is_normed:
            y: Any = x.reshape(dy.shape).to(dy.dtype)
            return dy.view(x.shape), None, None, _matrix_gradients(lefts, y, learning)
        x, gate = x.contiguous(), None if gate is None else gate.contiguous()
        dx, d_gate = torch.empty_like(x), None if gate is None else torch.empty_like(gate)
        y = torch.empty_like(dy) if writes_y else None
        weight, shares = (None, None) if weight is None else (weight.contiguous(), new_shares())
        d_addend = None if of_addend in (None, x.dtype) else torch.empty_like(x, dtype=of_addend)
        if is_normed:
            d_total = cotangents[-1] if returns_x else None
            if returns_x:
                d_total = torch.zeros_like(x) if d_total is None else d_total.contiguous()
            launch(dy, y, x, gate, weight, dx, d_gate, shares, d_total, d_addend)
        else:
            launch(dy, y, gate, x, d_gate, dx)
        d_matrices: Any = _matrix_gradients(lefts, y, learning)
        d_matrices = d_matrices[0].split_with_sizes([*sizes, padding])[:-1] if joins else d_matrices
        d_weight = None if shares is None else sum_shares(shares)[0]
        return dx, d_gate, d_weight, d_matrices, *_OPTIONS, dx if d_addend is None else d_addend

    return run


def _matrix_gradients(cotangents: list[Tensor], y: Tensor, learning: list[bool]) -> list[Tensor | None]:
    return [torch.mm(d.t(), y) if learns else None for d, learns in zip(cotangents, learning, strict=False)]
