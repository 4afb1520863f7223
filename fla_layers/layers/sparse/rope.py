"""The rotary positions of one call, which follow a norm of each head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fla_layers.layers.parts.fusion import plain_parameters
from fla_layers.layers.parts.norms import OffsetRMSNorm, RMSNorm
from fla_layers.layers.parts.rotary import RopeScaling, Rotation, Yarn, rotary_rates
from fla_layers.ops.sparse import Rotating, rotate_heads


class Rope(NamedTuple):
    size: int
    theta: float
    scaling: RopeScaling | None = None
    adjacent: bool = False


class TableRotary:
    """For [B or 1, T] positions, and heads [B, T, H, D] of `dtype`."""

    def __init__(self, rope: Rope, positions: Tensor, dtype: torch.dtype) -> None:
        self._rotation = Rotation.at(positions, rope.size, rope.theta, dtype, rope.adjacent, rope.scaling)

    def apply(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        x = x if norm is None else norm(x)
        return self._rotation.apply(x)

    def undo(self, x: Tensor) -> Tensor:
        return self._rotation.undone().apply(x)


class FusedRotary(NamedTuple):
    """The same for one token in each row, without gradients, in one launch where the tables take a dozen."""

    rope: Rope
    positions: Tensor  # [B]
    rates: Tensor
    shift: int = 0  # added to the positions

    @classmethod
    def at(cls, rope: Rope, positions: Tensor) -> "FusedRotary":
        return cls(rope, positions, rotary_rates(rope.size, rope.theta, rope.scaling, positions.device))

    def apply(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        is_known = type(norm) in (RMSNorm, OffsetRMSNorm)
        if is_known and isinstance(norm, RMSNorm) and (plain := plain_parameters(norm)[0]):
            return self._rotate(x, plain[0], float(norm.eps), type(norm) is OffsetRMSNorm)
        return self._rotate(x if norm is None else norm(x))

    def undo(self, x: Tensor) -> Tensor:
        return self._rotate(x, undo=True)

    def _rotate(
        self, x: Tensor, weight: Tensor | None = None, eps: float | None = None, zero_centered: bool = False,
        undo: bool = False,
    ) -> Tensor:  # fmt: skip
        rope, positions, rates, shift = self
        factor = float(rope.scaling.attention_factor) if isinstance(rope.scaling, Yarn) else 1.0
        return rotate_heads(
            Rotating(x, positions, rates, weight, eps, zero_centered, rope.adjacent, factor, shift, undo)
        )


Rotary = TableRotary | FusedRotary
