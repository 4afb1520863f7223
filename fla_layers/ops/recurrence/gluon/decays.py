"""From gates to decays. Tiles are [channels, tokens], so that each channel's tokens lie in four threads of one warp.

Every exponent is a difference of two running sums. Those stay small enough for that, since gates are raised to FLOOR.
"""

import math

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.recurrence import records
from fla_layers.ops.recurrence.access import C, locate_cell
from fla_layers.ops.recurrence.gluon import memory, registers
from fla_layers.ops.recurrence.gluon.registers import finish, multiply, operand
from fla_layers.runtime.locate import bisect_chunk

LEVELS = gl.constexpr(C.value.bit_length() - 1)
FLOOR = gl.constexpr(-104.0)  # exp() of this is 0 in float32
_LOG2_E = gl.constexpr(math.log2(math.e))
_MILD_GATE = gl.constexpr(records.MILD_LOG_DECAY / C.value)


@gluon.jit
def exp(x: gl.tensor) -> gl.tensor:
    return gl.exp2(x * _LOG2_E)


@gluon.jit
def as_earlier(earlier: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Fills a tile, so that a product with it gives each token the sum over those before it."""
    memory.share(earlier, 1.0 - registers.causal(registers.zeros(C) + 1.0))
    return earlier


@gluon.jit
def by_channel(tile: gl.shared_memory_descriptor) -> gl.tensor:
    x = registers.transposed(tile).load(registers.accumulator(C))
    return registers.widened(x) if x.dtype.is_bf16() else x


@gluon.jit
def plus_sums_before(first: gl.tensor, x: gl.tensor, earlier: gl.shared_memory_descriptor) -> gl.tensor:
    """`x` enters in two parts, which keep 16 bits."""
    high = operand(x, C)
    low = operand(x - registers.widened(high), C)
    return finish(0, (multiply(high, earlier, multiply(low, earlier, first + registers.zeros(C))), high, low))[0]


@gluon.jit
def gate_sums(tile: gl.shared_memory_descriptor, earlier: gl.shared_memory_descriptor) -> gl.tuple:
    """The running sums, and their last column."""
    gates = gl.maximum(by_channel(tile), FLOOR, tl.PropagateNan.ALL)
    if tile.dtype.is_bf16():
        rounded = operand(gates, C)
        sums = finish(0, (multiply(rounded, earlier, gates), rounded))[0]
    else:
        sums = plus_sums_before(gates, gates, earlier)
    return sums, gl.sum(_only_column(sums, C - 1, C), 1)[:, None]


@gluon.jit
def is_mild(total: gl.tensor, tokens: gl.tensor) -> gl.tensor:
    """As the plain kernels judge it."""
    return gl.min(gl.max((total >= tokens * _MILD_GATE).to(gl.int32), 1), 0) == 1


@gluon.jit
def is_query(like: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """A level pairs the halves of each block of 2^(LEVEL + 1) tokens: keys from the first, queries from the second."""
    return registers.column_parts(like)[LEVEL != 1 and LEVEL != 2] >> LEVEL & 1 == 1


@gluon.jit
def is_paired(like: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """For [tokens, tokens], both ways round. Level -1 pairs each token with itself."""
    SHIFT: gl.constexpr = max(LEVEL, 0)
    own, fixed = registers.column_parts(like)
    return registers.settled((registers.indices(like)[0] ^ own) >> SHIFT) == fixed >> SHIFT ^ (LEVEL >= 0)


@gluon.jit
def level_factors(sums: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """The decay between each token and the middle of its block."""
    SIZE: gl.constexpr = 2 << LEVEL
    blocks = _only_column(sums, SIZE // 2 - 1, SIZE).reshape(C, C // SIZE, SIZE)
    middles, _ = gl.broadcast(gl.sum(blocks, 2)[:, :, None], blocks)
    middles = gl.convert_layout(middles.reshape(C, C), sums.type.layout, assert_trivial=True)
    sign = gl.where(is_query(sums, LEVEL), _LOG2_E, -_LOG2_E)
    return gl.exp2(gl.fma(sums, sign, middles * -sign))


@gluon.jit
def _only_column(x: gl.tensor, COLUMN: gl.constexpr, PERIOD: gl.constexpr) -> gl.tensor:
    """The others are -0, which the compiler drops from a sum."""
    own, fixed = registers.column_parts(x)
    return gl.where((own & PERIOD - 1 == COLUMN & 6) & (fixed & PERIOD - 1 == COLUMN & ~6), x, -0.0)


@gluon.jit
def mirror(lower: gl.shared_memory_descriptor) -> None:
    """Makes a lower triangle symmetric, so that one product serves a level's queries and its keys."""
    both_ways = (registers.widened(lower.load(registers.accumulator(C))) + by_channel(lower)).to(gl.bfloat16)
    memory.sync()
    lower.store(both_ways)


@gluon.jit
def share_level(scratch: gl.shared_memory_descriptor, pairs: gl.shared_memory_descriptor, LEVEL: gl.constexpr) -> None:
    memory.sync()  # other warps may still be reading the last level's
    x = pairs.load(registers.accumulator(C))
    memory.share(scratch, registers.only(x, is_paired(x, LEVEL)))


@gluon.jit
def locate_tile(job: gl.tensor, tokens: gl.tuple, H: gl.constexpr, K: gl.constexpr) -> gl.tuple:
    """The cell, first channel and place of this program's job. `tokens` are (boundaries, sequences, length)."""
    BLOCKS: gl.constexpr = (K + C - 1) // C
    tile = memory.cell_at(job, 1).to(gl.int32)
    return (
        tile // BLOCKS,
        tile % BLOCKS * C,
        locate_cell(tile // BLOCKS, tokens[0], tokens[1], tokens[2], H, bisect_chunk),
    )
