"""What the merges take."""

from typing import NamedTuple

from torch import Tensor


class Pair(NamedTuple):
    v_a: Tensor
    s_a: Tensor
    v_b: Tensor
    s_b: Tensor
    base: float
    backend: str


class InPlace(NamedTuple):
    v: Tensor
    s: Tensor
    v_other: Tensor
    s_other: Tensor
    mask: Tensor | None
    base: float
    backend: str


class Stack(NamedTuple):
    v: Tensor  # [..., states, heads, D]
    s: Tensor
    base: float
    backend: str


class Backward(NamedTuple):
    v: Tensor  # [..., states, heads, D]
    weights: Tensor  # each state's share of the merged v
    d_merged: Tensor
    backend: str
