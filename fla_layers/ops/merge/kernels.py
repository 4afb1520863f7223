"""Merging in Triton. Each `bind_x` plans for a layout, and returns a function like `x` of the PyTorch path.

A row is one head of one token. Kernels call the head count H and the head size D; BR, BS and BD are tiles of rows,
states and channels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.merge.records import Backward, InPlace, Pair, Stack
from fla_layers.runtime.gpu import GpuInfo, ceil_div, gpu_info, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator


class Tile(NamedTuple):
    rows: int
    states: int
    channels: int


def choose_tile(rows: int, states: int, head_size: int, gpu: GpuInfo) -> Tile:
    """Where the rows are too few to keep the card's memory busy, a program loads more states at once."""
    channels = max(next_power_of_2(head_size), 16)
    if states <= 2 or channels > 512:
        return Tile(max(2048 // channels, 1), 2, channels)
    if rows * channels < 4 * 2048 * gpu.multiprocessors:
        return Tile(512 // channels, 16, channels)
    return Tile(2048 // channels, 4, channels)


def _launch(kernel: Any, shape: Sequence[int], states: int, device: torch.device, /, **bound: float) -> Launch:
    """Over the rows of `shape`, [..., heads, D], with the tile for so many `states`."""
    rows, size = math.prod(shape[:-1]), shape[-1]
    tile = choose_tile(rows, states, size, gpu_info(device))
    if kernel is merge_stack_kernel:
        bound |= {"states": states, "BS": tile.states}
    sizes = {"rows": rows, "H": shape[-2], "D": size, "BR": tile.rows, "BD": tile.channels}
    return Launch(kernel, ceil_div(rows, tile.rows), device, **sizes, **bound, num_warps=4)


@triton.jit
def _weight(s: tl.tensor, peak: tl.tensor, log2_base: tl.tensor) -> tl.tensor:
    gap = s - tl.where(peak == -float("inf"), 0.0, peak)
    return tl.exp2(tl.where(s == float("inf"), 0.0, gap) * log2_base)


@triton.jit
def _weighted(v: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(weight == 0, 0.0, v).to(tl.float32) * weight  # an empty state may hold NaN


@triton.jit
def _normalise(total_v: tl.tensor, total: tl.tensor, peak: tl.tensor, log2_base: tl.tensor) -> tl.tuple:
    total = tl.where(total == 0, 1.0, total)
    return total_v * (1 / total), peak + tl.log2(total) / log2_base


@triton.jit(do_not_specialize=["rows", "states"])
def merge_stack_kernel(
    v: tl.tensor, s: tl.tensor, merged_v: tl.tensor, merged_s: tl.tensor,
    rows: tl.tensor, states: tl.tensor, log2_base: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BS: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    channel = tl.arange(0, BD)[None, :]
    source = row // H * states * H + row % H
    peak, total = tl.full([BR, 1], -float("inf"), tl.float32), tl.zeros([BR, 1], tl.float32)
    total_v = tl.zeros([BR, BD], tl.float32)
    for first in range(0, states, BS):
        # BS states are on their way before any is used.
        parts_v: tl.tuple = ()
        parts_s: tl.tuple = ()
        for part in tl.static_range(BS):
            inside = row < tl.where(first + part < states, rows, 0)
            parts_v += (tl.load(v + source * D + channel + part * H * D, inside & (channel < D), 0.0),)
            parts_s += (tl.load(s + source + part * H, inside, -float("inf")),)
        next_peak = peak
        for part in tl.static_range(BS):
            next_peak = tl.maximum(next_peak, parts_s[part])
        kept = _weight(peak, next_peak, log2_base)
        peak, total, total_v = next_peak, total * kept, total_v * kept
        for part in tl.static_range(BS):
            weight = _weight(parts_s[part], peak, log2_base)
            total, total_v = total + weight, total_v + _weighted(parts_v[part], weight)
        source += BS * H

    result_v, result_s = _normalise(total_v, total, peak, log2_base)
    tl.store(merged_v + row * D + channel, result_v, (row < rows) & (channel < D))
    tl.store(merged_s + row, result_s, row < rows)


def stack_launch(shape: Sequence[int], states: int, device: torch.device, base: float = math.e) -> Launch:
    """It takes v, s, and the merged v, which has this `shape`, and s."""
    return _launch(merge_stack_kernel, shape, states, device, log2_base=math.log2(base))


def bind_stack(inputs: Stack) -> Callable[[Stack], tuple[Tensor, Tensor]]:
    (*leading, states, heads, size), device = inputs.v.shape, inputs.v.device
    shape = *leading, heads, size
    launch = stack_launch(shape, states, device, inputs.base)
    new_v, new_s = allocator(shape, inputs.v.dtype, device), allocator(shape[:-1], inputs.s.dtype, device)

    def stack(inputs: Stack) -> tuple[Tensor, Tensor]:
        merged = new_v(), new_s()
        launch(inputs.v, inputs.s, *merged)
        return merged

    return stack


@triton.jit(do_not_specialize=["rows"])
def merge_pair_kernel(
    v_a: tl.tensor, s_a: tl.tensor, v_b: tl.tensor, s_b: tl.tensor, merged_v: tl.tensor, merged_s: tl.tensor,
    mask: tl.tensor, rows: tl.tensor, log2_base: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * BR
    row = first + tl.arange(0, BR)[:, None]
    chosen = row < rows
    if mask is not None and H % BR == 0:  # the tile lies within one token
        if tl.load(mask + first // H) == 0:
            return
    elif mask is not None:
        chosen &= tl.load(mask + row // H, chosen, 0) != 0
    channel = tl.arange(0, BD)[None, :]
    element, inside = row * D + channel, chosen & (channel < D)

    left_v, right_v = tl.load(v_a + element, inside, 0.0), tl.load(v_b + element, inside, 0.0)
    left, right = tl.load(s_a + row, chosen, 0.0).to(tl.float32), tl.load(s_b + row, chosen, 0.0)
    peak = tl.maximum(left, right)
    left, right = _weight(left, peak, log2_base), _weight(right, peak, log2_base)
    result_v, result_s = _normalise(_weighted(left_v, left) + _weighted(right_v, right), left + right, peak, log2_base)
    tl.debug_barrier()  # in place, one thread overwrites the s that all threads of its row read
    tl.store(merged_v + element, result_v, inside)
    tl.store(merged_s + row, result_s, chosen)


def bind_pair(inputs: Pair) -> Callable[[Pair], tuple[Tensor, Tensor]]:
    launch = _launch(merge_pair_kernel, inputs.v_a.shape, 2, inputs.v_a.device, log2_base=math.log2(inputs.base))

    def pair(inputs: Pair) -> tuple[Tensor, Tensor]:
        merged = torch.empty_like(inputs.v_a), torch.empty_like(inputs.s_a)
        launch(*inputs[:4], *merged, None)
        return merged

    return pair


def bind_in_place(inputs: InPlace) -> Callable[[InPlace], None]:
    launch = _launch(merge_pair_kernel, inputs.v.shape, 2, inputs.v.device, log2_base=math.log2(inputs.base))
    return lambda inputs: launch(*inputs[:4], inputs.v, inputs.s, inputs.mask)


@triton.jit(do_not_specialize=["rows", "states"])
def merge_gradients_kernel(
    d_merged: tl.tensor, v: tl.tensor, weights: tl.tensor, dv: tl.tensor, dots: tl.tensor,
    rows: tl.tensor, states: tl.tensor, H: tl.constexpr, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    channel = tl.arange(0, BD)[None, :]
    inside = (row < rows) & (channel < D)
    gradient = tl.load(d_merged + (row // H // states * H + row % H) * D + channel, inside, 0.0).to(tl.float32)
    values = tl.load(v + row * D + channel, inside, 0.0).to(tl.float32)
    tl.store(dv + row * D + channel, gradient * tl.load(weights + row, row < rows, 0.0), inside)
    tl.store(dots + row, tl.sum(gradient * values, 1, keep_dims=True), row < rows)


def bind_backward(task: Backward) -> Callable[[Backward], tuple[Tensor, Tensor]]:
    launch = _launch(merge_gradients_kernel, task.v.shape, 1, task.v.device, states=task.v.shape[-3])

    def backward(task: Backward) -> tuple[Tensor, Tensor]:
        dv, dots = torch.empty_like(task.v), torch.empty_like(task.weights)
        launch(task.d_merged, task.v, task.weights, dv, dots)
        return dv, dots

    return backward
