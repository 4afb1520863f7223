"""KDA's decays between the tokens of a chunk, as factors for a matmul's two sides. Tiles are [channels, tokens].

A gate in base 2 is a whole number and a fraction. The fractions' sums stay small, and are folded into q and k once.
The whole numbers are measured from the middle of each block of 64 tokens, then of 32, and so on. A level pairs the two
halves of its blocks, or all that is left as soon as its factors are in range. They are powers of two, so every level
multiplies the same rounded operands.
"""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import weighted_sums, within
from fla_layers.ops.delta.kernels.factors import in_base_2
from fla_layers.ops.recurrence.access import C, load_tokens

TOP_LEVEL = tl.constexpr(C.value.bit_length() - 2)
_RANGE = tl.constexpr(60.0)  # of a factor's exponent, as in GLA's mild tiles


@triton.jit
def load_gates(
    g_in: tl.tensor, place: tl.tuple, column: tl.tensor, BK: tl.constexpr, H: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    return in_base_2(tl.trans(load_tokens(g_in, place, column, BK, H, K)))


@triton.jit
def split_gates(gates: tl.tensor, COARSE: tl.constexpr) -> tl.tuple:
    """Returns the whole numbers, and the cumsum of the fractions less half their total."""
    tokens = tl.arange(0, C)
    whole = tl.floor(gates + 0.5)
    halves = tl.where(tokens[:, None] <= tokens[None, :], 0.5, -0.5)
    return whole.to(tl.bfloat16 if COARSE else tl.float16), weighted_sums(gates - whole, halves, COARSE)


@triton.jit
def level_factors(whole: tl.tensor, level: tl.tensor) -> tl.tuple:
    """Returns (reads, writes, pairs, is the last level). Where pairs[i, j], j decays by reads[:, i] * writes[:, j]."""
    tokens = tl.arange(0, C)
    middle = (tokens >> level | 1) << level
    first, count = tl.minimum(middle, tokens + 1), tl.abs(tokens + 1 - middle)
    signs = tl.where(tokens < middle, -1.0, 1.0).to(whole.dtype)
    exponents = tl.dot(whole, tl.where(within(tokens[:, None], first[None, :], count[None, :]), signs[None, :], 0.0))
    is_last = tl.max(tl.abs(exponents)) <= _RANGE
    start = middle - (1 << level)
    earlier = tl.where(is_last, tokens - start, tl.where(tokens < middle, 0, 1 << level))
    pairs = within(tokens[None, :], start[:, None], earlier[:, None])
    reads, writes = tl.exp2(tl.minimum(exponents, _RANGE)), tl.exp2(tl.minimum(-exponents, _RANGE))
    return reads, writes, pairs, is_last
