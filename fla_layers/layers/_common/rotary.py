"""Rotary positions (Su et al., 2021, arXiv:2104.09864), pairing channel j with j + size / 2 as Llama does."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops._common.backend import accumulator_dtype


class Rotation(NamedTuple):
    """Computed in each call: a buffer would be rounded by `.bfloat16()` and left unset by loading on meta."""

    cos: Tensor  # [B or 1, T, 1, size]
    sin: Tensor  # negated in the first half

    @classmethod
    def at(cls, positions: Tensor, size: int, theta: float, dtype: torch.dtype) -> "Rotation":
        """For [B or 1, T] `positions`, and inputs of `dtype`."""
        # A float32 angle is off by 0.03 at a million tokens. Apple's GPUs have no float64.
        exact = positions.cpu() if positions.is_mps else positions
        rates = torch.logspace(0, 2 / size - 1, size // 2, theta, dtype=torch.float64, device=exact.device)
        angles = exact[..., None, None] * torch.cat([-rates, rates])
        return cls(*(x.to(accumulator_dtype(dtype)).to(positions.device) for x in (angles.cos(), angles.sin())))

    def apply(self, x: Tensor) -> Tensor:
        """Turns the first `size` channels of [B, T, H, D]."""
        size = self.cos.shape[-1]
        if size < x.shape[-1]:
            return torch.cat([self.apply(x[..., :size]), x[..., size:]], -1)
        return torch.addcmul(x * self.cos, x.roll(size // 2, -1), self.sin).to(x.dtype)
