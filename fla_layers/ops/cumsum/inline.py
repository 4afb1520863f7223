"""Running sums along the rows of one tile, for other kernels to inline.

They are matmuls with a constant matrix, so they run on the tensor cores. The values must be finite, since 0 * inf is
NaN. Results are float32.
"""

import triton
import triton.language as tl


@triton.jit
def leading_bits(x: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """float32 values, cut short. Dropping 13 bits leaves what a TF32 matmul reads, and 16 a bfloat16."""
    return (x.to(tl.int32, bitcast=True) & -(1 << DROPPED)).to(tl.float32, bitcast=True)


@triton.jit
def weighted_sums(x: tl.tensor, weights: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """`x @ weights`, for weights that are exact in any precision.

    Half-precision values enter exactly. float32 ones enter as two parts, which keep 21 bits, or 16 if COARSE.
    """
    if x.dtype != tl.float32:
        sums = tl.dot(x, weights.to(x.dtype))
    elif COARSE:
        high, weights = leading_bits(x, 16), weights.to(tl.bfloat16)
        sums = tl.dot(high.to(tl.bfloat16), weights, tl.dot((x - high).to(tl.bfloat16), weights))
    else:
        high = leading_bits(x, 13)
        sums = tl.dot(high, weights, tl.dot(x - high, weights))
    return sums


@triton.jit
def tile_cumsum(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, x.shape[1])
    return weighted_sums(x, tl.where(columns[:, None] <= columns[None, :], 1.0, 0.0), COARSE)


@triton.jit
def sums_before(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, x.shape[1])
    return weighted_sums(x, tl.where(columns[:, None] < columns[None, :], 1.0, 0.0), COARSE)


@triton.jit
def sums_after(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """For each column, the sum of the later ones. The total minus a cumsum would lose small values."""
    columns = tl.arange(0, x.shape[1])
    return weighted_sums(x, tl.where(columns[:, None] > columns[None, :], 1.0, 0.0), COARSE)


@triton.jit
def centred_cumsum(x: tl.tensor, COARSE: tl.constexpr) -> tl.tuple:
    """Returns (the cumsum minus half the total, half the total)."""
    columns = tl.arange(0, x.shape[1])
    centred = weighted_sums(x, tl.where(columns[:, None] <= columns[None, :], 0.5, -0.5), COARSE)
    return centred, tl.sum(tl.where(columns[None, :] == x.shape[1] - 1, centred, 0.0), 1)


@triton.jit
def cumsum_from_middle(x: tl.tensor, level: tl.tensor, COARSE: tl.constexpr, SIGNED: tl.constexpr = False) -> tl.tensor:
    """In each block of 2^(level + 1) columns, the sum between a column and the block's middle.

    Columns after the middle include themselves and columns before it do not. So for j before the middle and i after
    it, the two results add up to the sum of columns j + 1 to i. SIGNED negates the results before the middle.
    """
    columns = tl.arange(0, x.shape[1])
    middle = (columns >> level | 1) << level
    first, count = tl.minimum(middle, columns + 1), tl.abs(columns + 1 - middle)
    signs = tl.where(columns < middle, -1.0, 1.0)[None, :] if SIGNED else 1.0
    return weighted_sums(x, tl.where(within(columns[:, None], first[None, :], count[None, :]), signs, 0.0), COARSE)


@triton.jit
def within(index: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`first <= index < first + count`, in one comparison."""
    return (index - first).to(tl.uint32) < tl.cast(count, tl.uint32)
