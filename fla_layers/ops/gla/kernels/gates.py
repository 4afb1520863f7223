"""From gates to decays. Tiles are [channels, tokens] here, which keeps the sums over tokens within a few threads."""

import math

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import cumsum_from_middle, within
from fla_layers.ops.recurrence import records
from fla_layers.ops.recurrence.access import C

LEVELS = tl.constexpr(C.value.bit_length() - 1)
GATE_FLOOR = tl.constexpr(records.GATE_FLOOR)
MILD_HALF_GATE = tl.constexpr(records.MILD_LOG_DECAY / C.value / 2)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """One instruction fewer per element than tl.exp, which keeps subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def is_mild(half_total: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Whether the gates of every channel are mild on average. NaN, which an infinite gate may leave, is not."""
    return tl.min((half_total >= tokens * MILD_HALF_GATE).to(tl.int32)) == 1


@triton.jit
def finite(gates: tl.tensor) -> tl.tensor:
    return tl.maximum(gates, GATE_FLOOR, tl.PropagateNan.ALL).to(gates.dtype)


@triton.jit
def steep_level(gates: tl.tensor, level: tl.tensor, COARSE: tl.constexpr) -> tl.tuple:
    """Pairs the two halves of each block of 2^(level + 1) tokens: keys from the first with queries from the second.

    Returns (factors, is_query, pairs). Where pairs[i, j], the decay between i and j is factors[:, i] * factors[:, j].
    No factor exceeds 1, however steep the gates. Each pair with i != j belongs to exactly one level.
    """
    tokens = tl.arange(0, C)
    halves = tokens >> level
    pairs = within(tokens[None, :], (halves[:, None] ^ 1) << level, 1 << level)
    return exp(cumsum_from_middle(gates, level, COARSE)), halves[None, :] & 1 == 1, pairs
