"""The short convolution of width W over C channels. A tile is BT tokens of one sequence by BC channels.

Positions count from a sequence's first token, so its history lies at 1 - W to -1. The program of a sequence's first
tile also writes the next history, as a tile of BH rows, or the history's gradient.
"""
# mypy: disable-error-code="assignment"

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
_BACKWARD_TILE, _BACKWARD_OPTIONS = (128, 64), dict(RUN=32, GROUP=6)
_SIZES = ["sequences", "time"]


def _launch(kernel: Any, tile: tuple[int, int], inputs: Convolution, **bound: int) -> Launch:
    sequences, (channels, _, width) = inputs.sequences, inputs.weight.shape
    return Launch(
        kernel, sequences.chunk_count(tile[0]) * ceil_div(channels, tile[1]), inputs.x.device, sequences=sequences.size,
        time=sequences.length, C=channels, W=width, BT=tile[0], BC=tile[1], **bound,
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
def _end(lengths: tl.tensor, span: tl.tuple) -> tl.tensor:
    """The position that the next history comes before."""
    return span[2] if lengths is None else clip(tl.load(lengths + span[0]), 0, span[2])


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
    span: tl.tuple, C: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros([position.shape[0], channel.shape[1]], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < C, 0.0).to(tl.float32)
    for tap in tl.static_range(W):
        values = _read(x, history, position - (W - 1 - tap), channel, span, C, W)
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
    silu, _slope = silu_and_slope(_filter(x, history, weight, bias, position, channel, span, C, W))
    element, inside = _in_tokens(position, channel, span, C)
    tl.store(y + element, silu, inside)
    if next_history is not None:  # noqa: SIM102
        if chunk == 0:
            end, back = _end(lengths, span), tl.arange(0, BH)[:, None] - BH
            slot, is_kept = _in_history(back, channel, span, C, W)
            kept = _read(x, history, end + back, channel, span, C, W)
            tl.debug_barrier()  # a step overwrites the history, which other threads must have read
            tl.store(next_history + slot, kept, is_kept)


def bind_convolution(inputs: Convolution) -> Callable[[Convolution], tuple[Tensor, Tensor | None]]:
    (_, time, channels), reach = inputs.x.shape, inputs.weight.shape[2] - 1
    launch = _launch(convolution_kernel, _ONE_TOKEN_TILE if time == 1 else _TILE, inputs, BH=next_power_of_2(reach))
    new_history = allocator((inputs.sequences.size, reach, channels), inputs.x.dtype, inputs.x.device)

    def convolve(inputs: Convolution) -> tuple[Tensor, Tensor | None]:
        x, weight, bias, history, boundaries, lengths, output_history, _, may_overwrite = inputs.placed()
        y, following = torch.empty_like(x), history if may_overwrite else new_history() if output_history else None
        launch(x, bias, history if reach else None, lengths, y, following if reach else None, weight, boundaries)
        return y, following

    return convolve


@triton.jit(do_not_specialize=_SIZES)
def convolution_backward_kernel(
    x: tl.tensor, bias: tl.tensor, history: tl.tensor, lengths: tl.tensor, dy: tl.tensor, d_next_history: tl.tensor,
    dx: tl.tensor, d_history: tl.tensor, shares: tl.tensor, weight: tl.tensor, boundaries: tl.tensor,
    sequences: tl.tensor, time: tl.tensor,
    C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of the tile walks over RUN tokens and W - 1 more, and keeps the last W inputs and gradients at hand.

    So nothing is read twice, and the chunk's share of the gradients of the taps and the bias is summed only once.
    """
    number, chunk, channel, span = _locate(boundaries, sequences, time, C, BT, BC)
    first, zeros = chunk * BT + RUN * tl.arange(0, BT // RUN)[:, None], tl.zeros([BT // RUN, BC], tl.float32)
    offset = zeros if bias is None else zeros + tl.load(bias + channel, channel < C, 0.0).to(tl.float32)
    taps, inputs, d_sums, d_taps, d_bias, end = (), (), (), (), zeros, _end(lengths, span)
    for tap in tl.static_range(W):
        taps += (tl.load(weight + channel * W + tap, channel < C, 0.0).to(tl.float32),)
        inputs += (_read(x, history, first - W + tap, channel, span, C, W),)
        d_sums += (zeros,)
        d_taps += (zeros,)

    for group in range(0, clip(span[2] - chunk * BT, 0, RUN).to(tl.int32) + W - 1, GROUP):
        # Triton pipelines no load here, and moves none above a store.
        new_inputs, cotangents = (), ()
        for index in tl.static_range(GROUP):
            element, inside = _in_tokens(first + group + index, channel, span, C)
            new_inputs += (tl.load(x + element, inside, 0.0),)
            cotangents += (tl.load(dy + element, inside, 0.0),)
        for index in tl.static_range(GROUP):
            step = tl.zeros([BT // RUN, 1], tl.int32) + group + index
            inputs, total = _pushed(inputs, new_inputs[index].to(tl.float32), W), offset
            for tap in tl.static_range(W):
                total += inputs[tap] * taps[tap]
            element, inside = _in_tokens(first + step, channel, span, C)
            d_sum = tl.where(inside, cotangents[index].to(tl.float32) * silu_and_slope(total)[1], 0.0)
            d_sums, own, d_input, updated = _pushed(d_sums, d_sum, W), tl.where(step < RUN, d_sum, 0.0), zeros, ()
            for tap in tl.static_range(W):
                d_input += d_sums[W - 1 - tap] * taps[tap]
                updated += (d_taps[tap] + own * inputs[tap],)
            d_taps, d_bias = updated, d_bias + own

            finished = step - (W - 1)  # the token whose last reader this was
            if d_next_history is not None:
                element, inside = _in_history(first + finished - end, channel, span, C, W)
                d_input += tl.load(d_next_history + element, inside, 0.0).to(tl.float32)
            element, inside = _in_tokens(first + finished, channel, span, C)
            tl.store(dx + element, d_input, inside & (finished >= 0) & (finished < RUN))
            if d_history is not None:
                element, inside = _in_history(finished + first, channel, span, C, W)
                tl.store(d_history + element, d_input, inside & (first == 0))

    share = shares + number * (W + 1) * C + channel
    for tap in tl.static_range(W):
        tl.store(share + tap * C, tl.sum(d_taps[tap], 0, keep_dims=True), channel < C)
    tl.store(share + W * C, tl.sum(d_bias, 0, keep_dims=True), channel < C)


@triton.jit
def _pushed(window: tl.tuple, newest: tl.tensor, W: tl.constexpr) -> tl.tuple:
    moved = ()
    for index in tl.static_range(1, W):
        moved += (window[index],)
    moved += (newest,)
    return moved


def bind_convolution_backward(task: tuple[Convolution, Any, Any]) -> Callable[[Any], tuple[Tensor | None, ...]]:
    inputs = task[0]
    chunks, (channels, _, width) = inputs.sequences.chunk_count(_BACKWARD_TILE[0]), inputs.weight.shape
    new_shares = allocator((chunks, width + 1, channels), torch.float32, inputs.x.device)
    launch = _launch(convolution_backward_kernel, _BACKWARD_TILE, inputs, **_BACKWARD_OPTIONS)

    def gradients(task: tuple[Convolution, Tensor | None, Tensor | None]) -> tuple[Tensor | None, ...]:
        x, weight, bias, history, boundaries, lengths = task[0].placed()[:6]
        dy, d_following = torch.zeros_like(x) if task[1] is None else task[1], task[2] if width > 1 else None
        history, d_history = (None, None) if history is None or width == 1 else (history, torch.empty_like(history))
        dx, shares = torch.empty_like(x), new_shares()
        launch(x, bias, history, lengths, dy, d_following, dx, d_history, shares, weight, boundaries)
        totals = shares.sum(0)
        return dx, totals[:width].T[:, None], None if bias is None else totals[width], d_history

    return gradients
