"""KDA's decays between the tokens of a chunk, as factors for a matmul's two sides. Tiles are [channels, tokens].

Exponents are measured from the middle of each block of 64 tokens, then of 32, and so on. A level pairs the two halves
of its blocks, or all that is left as soon as its factors are in range. Each loads its tiles again, which is quicker
than spilling them from registers.
"""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import cumsum_from_middle, within
from fla_layers.ops.recurrence.access import C

TOP_LEVEL = tl.constexpr(C.value.bit_length() - 2)
_RANGE = tl.constexpr(60.0)  # of a factor's exponent in base 2, as in GLA's mild tiles


@triton.jit
def level_factors(gates: tl.tensor, level: tl.tensor, COARSE: tl.constexpr) -> tl.tuple:
    """Returns (reads, writes, pairs, is the last level). Where pairs[i, j], j decays by reads[:, i] * writes[:, j]."""
    tokens = tl.arange(0, C)
    exponents = cumsum_from_middle(gates, level, COARSE, SIGNED=True)
    is_last = tl.max(tl.abs(exponents)) <= _RANGE
    start = tokens >> (level + 1) << (level + 1)
    earlier = tl.where(is_last, tokens - start, tokens & 1 << level)
    reads, writes = tl.exp2(tl.minimum(exponents, _RANGE)), tl.exp2(tl.minimum(-exponents, _RANGE))
    return reads, writes, within(tokens[None, :], start[:, None], earlier[:, None]), is_last
