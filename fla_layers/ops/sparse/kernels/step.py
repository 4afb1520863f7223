"""The small stages of a decoding step, one launch each. They read each row's position on the device."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.kernels.softmax import LOWEST
from fla_layers.ops.sparse.kernels.pooling import pool_tile
from fla_layers.ops.sparse.records import RingPooling, Rotating, Writing
from fla_layers.ops.sparse.tiles import choose_compress_tile
from fla_layers.runtime.gpu import ceil_div, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator
from fla_layers.runtime.locate import locate_sequence

_BLOCK = 1024


@triton.jit
def _gained(
    x: tl.tensor, weight: tl.tensor, channel: tl.tensor, inside: tl.tensor, ZERO_CENTERED: tl.constexpr
) -> tl.tuple:
    """The channels as they are, and times the norm's gain."""
    values = tl.load(x + channel, inside, 0.0).to(tl.float32)
    gained = values
    if weight is not None:
        gained *= tl.load(weight + channel, inside, 0.0).to(tl.float32) + (1 if ZERO_CENTERED else 0)
    return values, gained


@triton.jit(do_not_specialize=["shift"])
def rotate_heads_kernel(
    y: tl.tensor, x: tl.tensor, positions: tl.tensor, rates: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    shift: tl.tensor, cos_factor: tl.tensor, sin_factor: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, R: tl.constexpr, BD: tl.constexpr, ADJACENT: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    head, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    if ADJACENT:
        within = channel - (D - R)
        is_first, pair, distance = within % 2 == 0, within // 2, 1
    else:
        within = channel
        is_first, pair, distance = within < R // 2, within % (R // 2), R // 2
    turns = (within >= 0) & (within < R)
    values, own = _gained(x + head * D, weight, channel, channel < D, ZERO_CENTERED)
    _, partners = _gained(x + head * D, weight, channel + tl.where(is_first, distance, -distance), turns, ZERO_CENTERED)
    angle = (tl.load(positions + head // H) + shift).to(tl.float64) * tl.load(rates + pair, turns, 0.0)
    cos, sin = tl.cos(angle).to(tl.float32) * cos_factor, tl.sin(angle).to(tl.float32) * sin_factor
    result = tl.where(turns, own * cos + tl.where(is_first, -partners, partners) * sin, own)
    if eps is not None:
        result *= tl.rsqrt(tl.sum(values * values) / D + eps)
    tl.store(y + head * D + channel, result, channel < D)


def bind_rotate_heads(inputs: Rotating) -> Callable[[Rotating], Tensor]:
    x, (rows, _, heads, size) = inputs.x, inputs.x.shape
    launch = Launch(
        rotate_heads_kernel, rows * heads, x.device, eps=inputs.eps, shift=inputs.shift, cos_factor=inputs.factor,
        sin_factor=-inputs.factor if inputs.undo else inputs.factor, H=heads, D=size, R=2 * len(inputs.rates),
        BD=next_power_of_2(size), ADJACENT=inputs.adjacent, ZERO_CENTERED=inputs.zero_centered,
        num_warps=2 if size <= 64 else 4,
    )  # fmt: skip
    new = allocator(x.shape, x.dtype, x.device)

    def rotate_heads(inputs: Rotating) -> Tensor:
        launch(y := new(), *inputs[:4])
        return y

    return rotate_heads


@triton.jit(do_not_specialize=["slots", "span", "rate"], debug=True)  # which keeps the assertion
def write_items_kernel(
    stores: tl.tuple, items: tl.tuple, positions: tl.tensor, boundaries: tl.tensor,
    slots: tl.tensor, span: tl.tensor, rate: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first, end = locate_sequence(row, boundaries, slots)
    slot = first + tl.load(positions + row) % span // rate
    tl.device_assert(slot < end, "a CUDA graph was replayed more often than its cache had reserved tokens")
    inside = channel < tl.where(slot < end, WIDTH, 0)
    for index in tl.static_range(len(stores)):
        item = tl.load(items[index] + row * WIDTH + channel, channel < WIDTH)
        tl.store(stores[index] + slot * WIDTH + channel, item, inside)


def bind_write_items(inputs: Writing) -> Callable[[Writing], None]:
    item = inputs.items[0]
    rows, width = len(item), item.shape[2:].numel()
    launch = Launch(
        write_items_kernel, (rows, ceil_div(width, _BLOCK)), item.device, slots=inputs.stores[0].shape[1],
        span=inputs.span, rate=inputs.rate, WIDTH=width, BLOCK=_BLOCK,
    )  # fmt: skip
    return lambda inputs: launch(tuple(inputs.stores), tuple(inputs.items), inputs.positions, inputs.boundaries)


@triton.jit(do_not_specialize=["slots"])
def pool_ring_kernel(
    pooled: tl.tensor, values: tl.tensor, logits: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    boundaries: tl.tensor, slots: tl.tensor,
    M: tl.constexpr, D: tl.constexpr, STREAMS: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BD + tl.arange(0, BD)
    first, end = locate_sequence(row, boundaries, slots)
    length = tl.load(positions + row) + 1
    peak, total, result = tl.full([BD], LOWEST, tl.float32), tl.zeros([BD], tl.float32), tl.zeros([BD], tl.float32)
    for stream in tl.static_range(STREAMS):
        block = length // M - STREAMS + stream
        for start in range(0, tl.where((length % M == 0) & (block >= 0), M, 0), BM):
            token = start + tl.arange(0, BM)[:, None].to(tl.int64)
            slot, within = first + block % STREAMS * M + token, stream * D + channel
            present, offset = (token < M) & (slot < end) & (channel < D), slot * (STREAMS * D) + within
            logit = tl.load(logits + offset, present, -float("inf")).to(tl.float32)
            logit += tl.load(bias + token * (STREAMS * D) + within, present, 0.0).to(tl.float32)
            value = tl.load(values + offset, present, 0.0).to(tl.float32)
            peak, total, result = pool_tile(peak, total, result, value, logit)
    tl.store(pooled + row * D + channel, result / tl.where(total == 0, 1.0, total), channel < D)


def bind_pool_ring(inputs: RingPooling) -> Callable[[RingPooling], Tensor]:
    values, rows, (block_size, width) = inputs.values, len(inputs.positions), inputs.bias.shape
    size, (tokens, channels) = width // inputs.streams, choose_compress_tile(block_size)
    launch = Launch(
        pool_ring_kernel, (rows, ceil_div(size, channels)), values.device, slots=values.shape[1], M=block_size, D=size,
        STREAMS=inputs.streams, BM=tokens, BD=channels,
    )  # fmt: skip
    new = allocator((rows, 1, size), values.dtype, values.device)

    def pool_ring(inputs: RingPooling) -> Tensor:
        launch(pooled := new(), *inputs[:5])
        return pooled

    return pool_ring
