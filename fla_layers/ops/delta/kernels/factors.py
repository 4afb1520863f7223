"""The numbers for each token through which norms, beta and a head's gate enter, so that q and k stay as they are."""

import math

import triton
import triton.language as tl

from fla_layers.ops.delta import records
from fla_layers.ops.recurrence.access import C

FACTORS = tl.constexpr(records.FACTORS)
# The rows of `Prepared.factors`. G is the cumsum of a head's gates in base 2 and L its last value; for KDA both are 0.
READ_Q = tl.constexpr(0)  # NORM_Q * 2^G * scale
READ_K = tl.constexpr(1)  # NORM_K * 2^G
TO_END = tl.constexpr(2)  # NORM_K * 2^(L - G)
WRITE = tl.constexpr(3)  # TO_END * beta
NORM_Q = tl.constexpr(4)  # 1 / |q|
NORM_K = tl.constexpr(5)  # 1 / |k|
HIGH = tl.constexpr(6)  # G, rounded
LOW = tl.constexpr(7)  # the rest of G
DECAY = tl.constexpr(8)  # 2^L, for every token
BETA = tl.constexpr(9)

LOG2_E = tl.constexpr(math.log2(math.e))
FLOOR = tl.constexpr(-256.0)  # of a gate in base 2. It decays any float32 to 0
# From this beta on, its gradient is dv . errors / beta. Summing over paths adds up the rounding errors of a chunk's dv.
MIN_DIVISOR = tl.constexpr(2.0**-6)


@triton.jit
def in_base_2(gates: tl.tensor) -> tl.tensor:
    return tl.maximum(gates.to(tl.float32) * LOG2_E, FLOOR, tl.PropagateNan.ALL)


@triton.jit
def load_per_token(x: tl.tensor, place: tl.tuple, H: tl.constexpr) -> tl.tensor:
    """A cell's part of x [tokens, H] in float32, padded with zeros."""
    start, head, count = place
    return tl.load(x + (start * H + head) + tl.arange(0, C) * H, tl.arange(0, C) < count, 0.0).to(tl.float32)


@triton.jit
def store_per_token(
    x: tl.tensor, values: tl.tensor, place: tl.tuple, part: tl.tensor, H: tl.constexpr, PARTS: tl.constexpr
) -> None:
    """Into x [tokens, H, PARTS]."""
    start, head, count = place
    tl.store(x + ((start * H + head) * PARTS + part) + tl.arange(0, C) * (H * PARTS), values, tl.arange(0, C) < count)


@triton.jit
def factor(factors: tl.tensor, cell: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (cell * FACTORS + ROW) * C + tl.arange(0, C))


@triton.jit
def factor_row(factors: tl.tensor, cell: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    """As [1, C], which takes 16 registers. The policy keeps Triton from merging this with an earlier `factor`."""
    return tl.load(factors + (cell * FACTORS + ROW) * C + tl.arange(0, C), eviction_policy="evict_last")[None, :]


@triton.jit
def gate_sums(gates: tl.tensor) -> tl.tuple:
    """Returns (HIGH, LOW, L - G, L). After a cliff, float32 sums would have no digits left for mild gates."""
    gates = in_base_2(gates).to(tl.float64)
    sums, total = tl.cumsum(gates, 0), tl.sum(gates, 0)
    high = sums.to(tl.float32)
    return high, (sums - high).to(tl.float32), (total - sums).to(tl.float32), total.to(tl.float32)


@triton.jit
def factor_rows(sums: tl.tuple, norm_q: tl.tensor, norm_k: tl.tensor, beta: tl.tensor, scale: tl.tensor) -> tl.tuple:
    high, low, after, total = sums
    from_start, to_end = tl.exp2(high), norm_k * tl.exp2(after)
    read_q, read_k = norm_q * from_start * scale, norm_k * from_start
    return read_q, read_k, to_end, to_end * beta, norm_q, norm_k, high, low, tl.exp2(total), beta


@triton.jit
def store_factors(
    factors: tl.tensor, cell: tl.tensor, sums: tl.tuple, norm_q: tl.tensor, norm_k: tl.tensor, beta: tl.tensor,
    scale: tl.tensor,
) -> None:  # fmt: skip
    rows = factor_rows(sums, norm_q, norm_k, beta, scale)
    for row in tl.static_range(FACTORS):
        tl.store(factors + (cell * FACTORS + row) * C + tl.arange(0, C), rows[row])


@triton.jit
def pair_decays(of_i: tl.tuple, of_j: tl.tuple, OPERAND: tl.constexpr) -> tl.tensor:
    """From (HIGH, LOW) as [C, 1] and as [1, C]. Entry [i, j] is the decay from token j to i, or 0 if i comes first."""
    exponents = of_i[0] - of_j[0]
    if OPERAND.is_fp32():
        exponents += of_i[1] - of_j[1]
    return tl.exp2(tl.where(tl.arange(0, C)[None, :] <= tl.arange(0, C)[:, None], exponents, float("-inf")))
