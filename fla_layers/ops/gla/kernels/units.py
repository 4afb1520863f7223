"""float16 has the digits for states and decayed operands but not the range, so they are counted in units.

A unit is a power of two that brings the largest of some values close to float16's. Queries and keys have one for each
channel, and scores and states one for each tile. They are stored in rows of K. Other dtypes have None for that tensor.
"""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import leading_bits

QUERIES, KEYS, SCORES, PREPARED = (tl.constexpr(row) for row in range(4))  # a cell's rows, and their number


@triton.jit
def narrowed(x: tl.tensor, AXIS: tl.constexpr = None) -> tl.tuple:
    """Returns (x / unit as float16, unit). An infinite value leaves nothing finite once the unit is applied."""
    unit = tl.maximum(leading_bits(tl.max(tl.abs(x), AXIS, keep_dims=AXIS is not None), 23) * 2.0**-14, 2.0**-125)
    inverse = ((254 << 23) - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return (x * inverse).to(tl.float16), unit


@triton.jit
def narrow(
    x: tl.tensor, units: tl.tensor, row: tl.tensor, channels: tl.tensor, K: tl.constexpr, AXIS: tl.constexpr = None
) -> tl.tensor:
    """Returns `x` as it is to be stored, and stores its units."""
    if units is None:
        return x
    else:
        narrow_x, unit = narrowed(x, AXIS)
        tl.store(units + row * K + channels, unit, channels < K)
        return narrow_x


@triton.jit
def load_units(units: tl.tensor, row: tl.tensor, channels: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return 1.0 if units is None else tl.load(units + row * K + channels, channels < K, 0.0)


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, unit: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, where `unit` is that of the product."""
    return total + tl.dot(a, b) * unit if a.dtype.is_fp16() else tl.dot(a, b, total, PRECISION)
