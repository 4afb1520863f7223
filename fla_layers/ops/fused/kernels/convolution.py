"""The short convolution of width W over C channels. A tile is BT tokens of one sequence by BC channels.

Positions count from a sequence's first token, so its history lies at 1 - W to -1. The program of a sequence's first
tile also writes the next history, or the history's gradient, as a tile of BH rows.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.kernels.pointwise import silu_and_slope
from fla_layers.ops.fused.records import Convolution
from fla_layers.runtime.gpu import ceil_div, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator
from fla_layers.runtime.locate import clip, locate_sequence, search_chunk

_TILE, _ONE_TOKEN_TILE = (32, 64), (1, 256)
_SIZES = ["sequences", "time"]


def _launch(kernel: Any, tile: tuple[int, int], inputs: Convolution) -> Launch:
    sequences, (channels, _, width) = inputs.sequences, inputs.weight.shape
    return Launch(
        kernel, sequences.chunk_count(tile[0]) * ceil_div(channels, tile[1]), inputs.x.device, sequences=sequences.size,
        time=sequences.length, C=channels, W=width, BT=tile[0], BC=tile[1], BH=next_power_of_2(width - 1),
    )  # fmt: skip


@triton.jit
def _locate(
    boundaries: tl.tensor, sequences: tl.tensor, time: tl.tensor, C: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr
) -> tl.tuple:
    """This program's chunk in the batch and in its sequence, its channels, and (sequence, first token, length)."""
    number, block = tl.program_id(0) // tl.cdiv(C, BC), tl.program_id(0) % tl.cdiv(C, BC)
    sequence, chunk = search_chunk(number, BT, boundaries, sequences, time, 1)
    begin, end = locate_sequence(sequence, boundaries, time)
    return (
        number.to(tl.int64),
        chunk.to(tl.int64),
        block * BC + tl.arange(0, BC)[None, :],
        (sequence, begin, end - begin),
    )


@triton.jit
def _in_tokens(position: tl.tensor, channel: tl.tensor, span: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Offsets in a [B, T, C] tensor, and where they belong to the sequence."""
    return (span[1] + position) * C + channel, (position >= 0) & (position < span[2]) & (channel < C)


@triton.jit
def _in_history(position: tl.tensor, channel: tl.tensor, span: tl.tuple, C: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """The same in a [N, W - 1, C] tensor."""
    return ((span[0] + 1) * (W - 1) + position) * C + channel, (position > -W) & (position < 0) & (channel < C)


@triton.jit
def _read(
    x: tl.tensor, history: tl.tensor, position: tl.tensor, channel: tl.tensor, span: tl.tuple,
    C: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    element, inside = _in_tokens(position, channel, span, C)
    values = tl.load(x + element, inside, 0.0).to(tl.float32)
    if history is not None:
        element, inside = _in_history(position, channel, span, C, W)
        values += tl.load(history + element, inside, 0.0).to(tl.float32)
    return values


@triton.jit
def _filter(
    x: tl.tensor, history: tl.tensor, weight: tl.tensor, bias: tl.tensor, position: tl.tensor, channel: tl.tensor,
    span: tl.tuple, C: tl.constexpr, W: tl.constexpr, DIRECTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Looks back with a DIRECTION of -1, and ahead, as the gradient does, with 1."""
    total = tl.zeros([position.shape[0], channel.shape[1]], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < C, 0.0).to(tl.float32)
    for tap in tl.static_range(W):
        values = _read(x, history, position + DIRECTION * (W - 1 - tap), channel, span, C, W)
        total += values * tl.load(weight + channel * W + tap, channel < C, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=_SIZES)
def convolution_kernel(
    x: tl.tensor, bias: tl.tensor, history: tl.tensor, lengths: tl.tensor, y: tl.tensor, next_history: tl.tensor,
    weight: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, time: tl.tensor,
    C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    _, chunk, channel, span = _locate(boundaries, sequences, time, C, BT, BC)
    position = chunk * BT + tl.arange(0, BT)[:, None]
    silu, _slope = silu_and_slope(_filter(x, history, weight, bias, position, channel, span, C, W, -1))
    element, inside = _in_tokens(position, channel, span, C)
    tl.store(y + element, silu, inside)
    if next_history is not None:  # noqa: SIM102
        if chunk == 0:
            end, back = span[2], tl.arange(0, BH)[:, None] - BH
            if lengths is not None:
                end = clip(tl.load(lengths + span[0]), 0, end)
            slot, is_kept = _in_history(back, channel, span, C, W)
            tl.store(next_history + slot, _read(x, history, end + back, channel, span, C, W), is_kept)


def bind_convolution(inputs: Convolution) -> Callable[[Convolution], tuple[Tensor, Tensor | None]]:
    (_, time, channels), reach = inputs.x.shape, inputs.weight.shape[2] - 1
    launch = _launch(convolution_kernel, _ONE_TOKEN_TILE if time == 1 else _TILE, inputs)
    new_history = allocator((inputs.sequences.size, reach, channels), inputs.x.dtype, inputs.x.device)

    def convolve(inputs: Convolution) -> tuple[Tensor, Tensor | None]:
        x, weight, bias, history, boundaries, lengths, output_history, _ = inputs.placed()
        y, following = torch.empty_like(x), new_history() if output_history else None
        launch(x, bias, history if reach else None, lengths, y, following if reach else None, weight, boundaries)
        return y, following

    return convolve


@triton.jit(do_not_specialize=_SIZES)
def convolution_tap_gradients_kernel(
    x: tl.tensor, bias: tl.tensor, history: tl.tensor, dy: tl.tensor, d_sum: tl.tensor, shares: tl.tensor,
    weight: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, time: tl.tensor,
    C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient before SiLU, and the chunk's share of the gradients of the W taps and the bias."""
    number, chunk, channel, span = _locate(boundaries, sequences, time, C, BT, BC)
    position = chunk * BT + tl.arange(0, BT)[:, None]
    _, slope = silu_and_slope(_filter(x, history, weight, bias, position, channel, span, C, W, -1))
    element, inside = _in_tokens(position, channel, span, C)
    gradient = tl.load(dy + element, inside, 0.0).to(tl.float32) * slope
    tl.store(d_sum + element, gradient, inside)
    share = shares + number * (W + 1) * C + channel
    for tap in tl.static_range(W):
        values = _read(x, history, position - (W - 1 - tap), channel, span, C, W)
        tl.store(share + tap * C, tl.sum(gradient * values, 0, keep_dims=True), channel < C)
    tl.store(share + W * C, tl.sum(gradient, 0, keep_dims=True), channel < C)


@triton.jit(do_not_specialize=_SIZES)
def convolution_input_gradients_kernel(
    d_sum: tl.tensor, dx: tl.tensor, d_history: tl.tensor,
    weight: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, time: tl.tensor,
    C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    _, chunk, channel, span = _locate(boundaries, sequences, time, C, BT, BC)
    position = chunk * BT + tl.arange(0, BT)[:, None]
    element, inside = _in_tokens(position, channel, span, C)
    tl.store(dx + element, _filter(d_sum, None, weight, None, position, channel, span, C, W, 1), inside)
    if d_history is not None:  # noqa: SIM102
        if chunk == 0:
            back = tl.arange(0, BH)[:, None] - BH
            slot, is_kept = _in_history(back, channel, span, C, W)
            tl.store(d_history + slot, _filter(d_sum, None, weight, None, back, channel, span, C, W, 1), is_kept)


def bind_convolution_backward(task: tuple[Convolution, Tensor]) -> Callable[[Any], tuple[Tensor | None, ...]]:
    inputs = task[0]
    chunks, (channels, _, width) = inputs.sequences.chunk_count(_TILE[0]), inputs.weight.shape
    new_shares = allocator((chunks, width + 1, channels), torch.float32, inputs.x.device)
    of_taps = _launch(convolution_tap_gradients_kernel, _TILE, inputs)
    of_inputs = _launch(convolution_input_gradients_kernel, _TILE, inputs)

    def gradients(task: tuple[Convolution, Tensor]) -> tuple[Tensor | None, ...]:
        x, weight, bias, history, boundaries = task[0].placed()[:5]
        history, d_history = (None, None) if history is None or width == 1 else (history, torch.empty_like(history))
        d_sum, dx, shares = torch.empty_like(x), torch.empty_like(x), new_shares()
        of_taps(x, bias, history, task[1], d_sum, shares, weight, boundaries)
        of_inputs(d_sum, dx, d_history, weight, boundaries)
        totals = shares.sum(0)
        return dx, totals[:width].T[:, None], None if bias is None else totals[width], d_history

    return gradients
