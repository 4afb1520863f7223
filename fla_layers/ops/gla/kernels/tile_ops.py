"""Jitted pieces that the chunk kernels share.

Kernels call the chunk size C, the head count H and the head sizes K and V; BK and BV are the tiles of those.
A cell is one head of one chunk.
"""

import math

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import cumsum_from_middle
from fla_layers.ops.gla import records

C = tl.constexpr(records.CHUNK_SIZE)
LEVELS = tl.constexpr(records.CHUNK_SIZE.bit_length() - 1)
GATE_FLOOR = tl.constexpr(records.GATE_FLOOR)
MILD_LOG_DECAY = tl.constexpr(records.MILD_LOG_DECAY)
MILD_DECAY = tl.constexpr(math.exp(records.MILD_LOG_DECAY))
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """One instruction fewer per element than tl.exp, which keeps subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def token_tile(
    x: tl.tensor, first: tl.tensor, count: tl.tensor, columns: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Pointers and mask of a [C, columns] tile of x [tokens, H, WIDTH]. `first` is token * H + head."""
    rows = tl.arange(0, C)[:, None]
    return x + first * WIDTH + (rows * (H * WIDTH) + columns[None, :]), (rows < count) & (columns[None, :] < WIDTH)


@triton.jit
def load_tokens(
    x: tl.tensor, first: tl.tensor, count: tl.tensor, columns: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    pointers, inside = token_tile(x, first, count, columns, H, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tokens(
    x: tl.tensor, tile: tl.tensor, first: tl.tensor, count: tl.tensor, columns: tl.tensor,
    H: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pointers, inside = token_tile(x, first, count, columns, H, WIDTH)
    tl.store(pointers, tile, inside)


@triton.jit
def load_gates(
    g: tl.tensor, first: tl.tensor, count: tl.tensor, channels: tl.tensor, H: tl.constexpr, GATE_WIDTH: tl.constexpr
) -> tl.tensor:
    """A [C, channels] tile of finite gates, whether g has one per channel or one per head."""
    gates = load_tokens(g, first, count, channels * (0 if GATE_WIDTH == 1 else 1), H, GATE_WIDTH)
    return tl.maximum(gates, GATE_FLOOR, tl.PropagateNan.ALL).to(gates.dtype)


@triton.jit
def steep_level(gates: tl.tensor, level: tl.tensor, COARSE: tl.constexpr) -> tl.tuple:
    """Returns (factors, pairs): between tokens i and j with pairs[i, j], the decay is factors[i] * factors[j].

    No factor exceeds 1, however steep the gates. Each pair with i != j belongs to exactly one level.
    """
    halves = tl.arange(0, C) >> level
    return exp(cumsum_from_middle(gates, level, COARSE)), (halves[:, None] ^ halves[None, :]) == 1
