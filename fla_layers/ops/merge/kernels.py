"""Merging in Triton, with the same functions as the PyTorch path.

A row is one head of one token. Kernels call the head count H and the head size D; BR, BS and BD are tiles of rows,
states and channels.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.runtime.dispatch import Relaunch, layout_of, remember
from fla_layers.runtime.gpu import GpuInfo, ceil_div, gpu_info, next_power_of_2

_launches: dict[Hashable, Callable[..., None]] = {}


class Tile(NamedTuple):
    rows: int
    states: int
    channels: int
    warps: int = 4

    def launch(self, kernel: Any, rows: int, *scalars: Any) -> Callable[..., None]:
        """Takes the kernel's tensors, which come before `rows` and `scalars`."""
        relaunch = Relaunch(kernel, ceil_div(rows, self.rows), num_warps=self.warps, enable_fp_fusion=True)
        return lambda *tensors: relaunch(*tensors, rows, *scalars, self.rows, self.channels)


def choose_tile(rows: int, states: int, head_size: int, gpu: GpuInfo) -> Tile:
    """Where the rows are too few to keep the card's memory busy, a program loads more states at once."""
    channels = max(next_power_of_2(head_size), 16)
    if states <= 2 or channels > 512:
        return Tile(max(2048 // channels, 1), 2, channels)
    if rows * channels < 4 * 2048 * gpu.multiprocessors:
        return Tile(512 // channels, 16, channels)
    return Tile(2048 // channels, 4, channels)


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


def prepare_stack(rows: int, states: int, heads: int, size: int, log_base: float, gpu: GpuInfo) -> Callable[..., None]:
    """The result takes v, s and the merged v and s, in the same layout each time."""
    tile = choose_tile(rows, states, size, gpu)
    return tile.launch(merge_stack_kernel, rows, states, log_base / math.log(2), heads, size, tile.states)


def merge_stack(v: Tensor, s: Tensor, log_base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    *leading, states, heads, size = v.shape
    merged_v, merged_s = v.new_empty(*leading, heads, size, dtype=dtype), s.new_empty(*leading, heads)
    gpu = gpu_info(v.device)
    key = layout_of(v), layout_of(s), log_base, dtype, gpu
    launch = _launches.get(key)
    if launch is None:
        launch = remember(_launches, key, prepare_stack(merged_s.numel(), states, heads, size, log_base, gpu))
    launch(v, s, merged_v, merged_s)
    return merged_v, merged_s


@triton.jit(do_not_specialize=["rows"])
def merge_pair_kernel(
    v_a: tl.tensor, s_a: tl.tensor, v_b: tl.tensor, s_b: tl.tensor, merged_v: tl.tensor, merged_s: tl.tensor,
    mask: tl.tensor, rows: tl.tensor, log2_base: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    chosen = row < rows
    if mask is not None:
        chosen &= tl.load(mask + row // H, chosen, 0) != 0
    channel = tl.arange(0, BD)[None, :]
    element, inside = row * D + channel, chosen & (channel < D)

    left, right = tl.load(s_a + row, chosen, 0.0).to(tl.float32), tl.load(s_b + row, chosen, 0.0)
    left_v, right_v = tl.load(v_a + element, inside, 0.0), tl.load(v_b + element, inside, 0.0)
    peak = tl.maximum(left, right)
    left, right = _weight(left, peak, log2_base), _weight(right, peak, log2_base)
    result_v, result_s = _normalise(_weighted(left_v, left) + _weighted(right_v, right), left + right, peak, log2_base)
    tl.debug_barrier()  # in place, one thread overwrites the s that all threads of its row read
    tl.store(merged_v + element, result_v, inside)
    tl.store(merged_s + row, result_s, chosen)


def _launch_pair(*tensors: Tensor, mask: Tensor | None, log_base: float) -> None:
    gpu = gpu_info(tensors[0].device)
    key = *map(layout_of, tensors), layout_of(mask), log_base, gpu
    launch = _launches.get(key)
    if launch is None:
        rows, (heads, size) = tensors[1].numel(), tensors[0].shape[-2:]
        tile = choose_tile(rows, 2, size, gpu)
        launch = remember(_launches, key, tile.launch(merge_pair_kernel, rows, log_base / math.log(2), heads, size))
    launch(*tensors, mask)


def merge_pair(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, log_base: float) -> tuple[Tensor, Tensor]:
    merged = torch.empty_like(v_a), torch.empty_like(s_a)
    _launch_pair(v_a, s_a, v_b, s_b, *merged, mask=None, log_base=log_base)
    return merged


def merge_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None, log_base: float
) -> None:
    state = v.contiguous(), s.contiguous()
    mask = None if mask is None else mask.contiguous()
    _launch_pair(*state, v_other, s_other, *state, mask=mask, log_base=log_base)
    for target, merged in zip((v, s), state, strict=True):
        if merged is not target:
            target.copy_(merged)


@triton.jit(do_not_specialize=["rows", "states"])
def spread_kernel(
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


def spread(d_merged: Tensor, v: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    states, heads, size = v.shape[-3:]
    dv, dots = torch.empty_like(v), torch.empty_like(weights)
    rows = dots.numel()
    tile = choose_tile(rows, 1, size, gpu_info(v.device))
    tile.launch(spread_kernel, rows, states, heads, size)(d_merged, v, weights, dv, dots)
    return dv, dots
