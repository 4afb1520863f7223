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
