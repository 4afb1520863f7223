"""The triangular system of a chunk, in which each token's error depends on those before it."""

import triton
import triton.language as tl

from fla_layers.ops.recurrence import records
from fla_layers.ops.recurrence.access import C, in_prepared, store_tokens
from fla_layers.ops.recurrence.masks import strictly_causal

NORM_EPS = tl.constexpr(records.NORM_EPS)
_BLOCK = tl.constexpr(16)  # the rows that one warp holds


@triton.jit
def inverse_norm(squares: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares + NORM_EPS) if NORMALIZE else tl.full(squares.shape, 1.0, tl.float32)


@triton.jit
def store_solved(
    scores_out: tl.tensor, solve_out: tl.tensor, cell: tl.tensor, scores: tl.tensor, overlaps: tl.tensor,
    NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the decayed products of q and of k with beta * k."""
    OPERAND: tl.constexpr = solve_out.dtype.element_ty
    # With unit keys no entry of the inverse exceeds 2, so float16 has the range as well as TF32's digits.
    INNER: tl.constexpr = tl.float16 if NORMALIZE and OPERAND.is_bf16() else tl.float32
    scores = scores.to(OPERAND)
    solve = _invert(strictly_causal(-overlaps), INNER, PRECISION).to(OPERAND)
    store_tokens(solve_out, solve, in_prepared(cell), 0, 1, C)
    store_tokens(scores_out, tl.dot(scores, solve, input_precision=PRECISION).to(OPERAND), in_prepared(cell), 0, 1, C)


@triton.jit
def _invert(a: tl.tensor, INNER: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """(I - a)^-1 for a strictly lower a. Each warp first inverts its own diagonal block."""
    BLOCKS: tl.constexpr = C // _BLOCK
    on_diagonal = tl.arange(0, BLOCKS)[:, None, None, None] == tl.arange(0, BLOCKS)[None, None, :, None]
    blocks = tl.sum(tl.where(on_diagonal, a.reshape(BLOCKS, _BLOCK, BLOCKS, _BLOCK), 0.0), 2)
    apart = tl.arange(0, _BLOCK)[None, :, None] ^ tl.arange(0, _BLOCK)[None, None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, blocks, 0.0))
    inverse = _double(inverse, blocks.to(INNER), apart, 1, 4, PRECISION)
    inverse = tl.where(on_diagonal, inverse[:, :, None, :], 0.0).reshape(C, C)
    return _double(inverse, a.to(INNER), tl.arange(0, C)[:, None] ^ tl.arange(0, C)[None, :], 4, 6, PRECISION)


@triton.jit
def _double(
    inverse: tl.tensor, a: tl.tensor, apart: tl.tensor, FIRST: tl.constexpr, LAST: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """From the inverses of the diagonal blocks of 2^FIRST tokens to those of 2^LAST. `apart` is row ^ column.

    Each step gives a true inverse. The powers of a Neumann series would overflow on near-identical keys.
    """
    for level in tl.static_range(FIRST, LAST):
        rounded, corners = inverse.to(a.dtype), tl.where(apart >> level == 1, a, 0.0).to(a.dtype)
        inverse = tl.dot(tl.dot(rounded, corners, input_precision=PRECISION).to(a.dtype), rounded, inverse, PRECISION)
    return inverse
