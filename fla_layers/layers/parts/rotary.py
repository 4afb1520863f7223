"""Rotary positions (Su et al., 2021, arXiv:2104.09864)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.checks import check_integers


class Yarn(NamedTuple):
    """Slows the pairs that turn few times within the original `length` (Peng et al., 2023, arXiv:2309.00071)."""

    factor: float
    length: int

    def slow_down(self, rates: Tensor, theta: float) -> Tensor:
        pairs = len(rates)
        fast, slow = (pairs * math.log(self.length / (2 * math.pi * turns), theta) for turns in (32, 1))
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
        share = (torch.arange(pairs, device=rates.device, dtype=rates.dtype) - first) / ((last - first) or 1e-3)
        return rates * (1 - (1 - 1 / self.factor) * share.clamp(0, 1))


class Rotation(NamedTuple):
    """Computed in each call: a buffer would be rounded by `.bfloat16()` and left unset by loading on meta.

    Llama's turns the first `size` channels, pairing j with j + size / 2. DeepSeek's turns `adjacent` pairs of the last.
    """

    cos: Tensor  # [B or 1, T, 1, size]
    sin: Tensor  # negated for the first of each pair
    adjacent: bool

    @classmethod
    def at(
        cls, positions: Tensor, size: int, theta: float, dtype: torch.dtype, adjacent: bool = False,
        yarn: Yarn | None = None,
    ) -> "Rotation":  # fmt: skip
        """For [B or 1, T] `positions`, and inputs of `dtype`."""
        # A float32 angle is off by 0.03 at a million tokens. Apple's GPUs have no float64.
        exact = positions.cpu() if positions.is_mps else positions
        rates = torch.logspace(0, 2 / max(size, 2) - 1, size // 2, theta, dtype=torch.float64, device=exact.device)
        rates = rates if yarn is None else yarn.slow_down(rates, theta)
        angles = exact[..., None, None] * torch.stack([-rates, rates], int(adjacent)).flatten()
        cos, sin = (x.to(accumulator_dtype(dtype)).to(positions.device) for x in (angles.cos(), angles.sin()))
        return cls(cos, sin, adjacent)

    def undone(self) -> "Rotation":
        return Rotation(self.cos, -self.sin, self.adjacent)

    def apply(self, x: Tensor) -> Tensor:
        """To [B, T, H, D]."""
        size = self.cos.shape[-1]
        if not size:
            return x
        if size < x.shape[-1]:
            if self.adjacent:
                kept, turned = x.split([x.shape[-1] - size, size], -1)
                return torch.cat([kept, self.apply(turned)], -1)
            return torch.cat([self.apply(x[..., :size]), x[..., size:]], -1)
        partners = x.unflatten(-1, (size // 2, 2)).flip(-1).flatten(-2) if self.adjacent else x.roll(size // 2, -1)
        return torch.addcmul(x * self.cos, partners, self.sin).to(x.dtype)


def checked_rotary_dim(rotary_dim: int, **head_sizes: int) -> int:
    check_integers(0, rotary_dim=rotary_dim)
    for name, size in head_sizes.items():
        if rotary_dim % 2 or rotary_dim > size:
            raise ValueError(f"rotary_dim is {rotary_dim}, expected an even number up to {name}={size}")
    return rotary_dim
