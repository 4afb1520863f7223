"""Running sums down the rows of one tile, for other kernels to inline.

They are matmuls with a 0/1 matrix, so they run on the tensor cores and never subtract one large sum from another.
The values must be finite, since 0 * inf is NaN. Results are float32.
"""

import triton
import triton.language as tl


@triton.jit
def tf32_part(x: tl.tensor) -> tl.tensor:
    """What a TF32 matmul reads of float32 values."""
    return (x.to(tl.int32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)


@triton.jit
def sum_selected(selected: tl.tensor, x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """Row i of the result sums the rows j of `x` with `selected[i, j]`.

    Half-precision values enter exactly. float32 ones enter as two parts, which keep 21 bits, or 16 if COARSE.
    """
    if x.dtype != tl.float32:
        sums = tl.dot(tl.where(selected, 1.0, 0.0).to(x.dtype), x)
    elif COARSE:
        ones = tl.where(selected, 1.0, 0.0).to(tl.bfloat16)
        high = x.to(tl.bfloat16)
        sums = tl.dot(ones, high, tl.dot(ones, (x - high).to(tl.bfloat16)))
    else:
        ones = tl.where(selected, 1.0, 0.0)
        high = tf32_part(x)
        sums = tl.dot(ones, high, tl.dot(ones, x - high))
    return sums


@triton.jit
def tile_cumsum(
    x: tl.tensor, COARSE: tl.constexpr, REVERSE: tl.constexpr = False, EXCLUSIVE: tl.constexpr = False
) -> tl.tensor:
    rows = tl.arange(0, x.shape[0])
    behind = rows[None, :] - rows[:, None] if REVERSE else rows[:, None] - rows[None, :]
    return sum_selected(behind >= (1 if EXCLUSIVE else 0), x, COARSE)


@triton.jit
def cumsum_from_middle(x: tl.tensor, level: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """In each block of 2^(level + 1) rows, the sum between a row and the block's middle.

    Rows after the middle include themselves and rows before it do not. So for j before the middle and i after it,
    the two results add up to the sum of rows j + 1 to i.
    """
    rows = tl.arange(0, x.shape[0])
    i, j = rows[:, None], rows[None, :]
    after_middle = (i >> level) % 2 == 1
    return sum_selected((i >> level == j >> level) & (after_middle == (j <= i)), x, COARSE)
