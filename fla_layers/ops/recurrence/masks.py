"""Masks on the pairs of tokens in a chunk."""

import triton
import triton.language as tl

from fla_layers.ops.recurrence.access import C


@triton.jit
def causal(scores: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, C)[None, :] <= tl.arange(0, C)[:, None], scores, 0.0)


@triton.jit
def strictly_causal(scores: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, C)[None, :] < tl.arange(0, C)[:, None], scores, 0.0)


@triton.jit
def diagonal(x: tl.tensor) -> tl.tensor:
    """`x` with zeros off its diagonal."""
    return tl.where(tl.arange(0, x.shape[0])[:, None] == tl.arange(0, x.shape[1])[None, :], x, 0.0)


@triton.jit
def diagonal_of(x: tl.tensor) -> tl.tensor:
    """That of a [C, C] tile. By way of each warp's block of 16, a thread needs 8 comparisons and not 32."""
    rows = tl.arange(0, C)
    is_own = rows[:, None, None] // 16 == tl.arange(0, C // 16)[None, :, None]
    blocks = tl.sum(tl.where(is_own, x.reshape(C, C // 16, 16), 0.0), 1)
    return tl.sum(tl.where(rows[:, None] % 16 == tl.arange(0, 16)[None, :], blocks, 0.0), 1)
