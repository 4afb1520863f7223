"""Rotary positions (Su et al., 2021, arXiv:2104.09864)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_layers.layers.checks import check_positive
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.checks import check_flags, check_integers


class LinearScaling(NamedTuple):
    """Position interpolation, which slows all pairs alike (Chen et al., 2023, arXiv:2306.15595)."""

    factor: float

    def slow_down(self, rates: Tensor, theta: float) -> Tensor:
        return rates / self.factor


class Llama3Scaling(NamedTuple):
    """Slows the pairs that turn fewer than `high_freq_factor` times in the original length, fully below the low one."""

    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float

    def slow_down(self, rates: Tensor, theta: float) -> Tensor:
        turns = rates * (self.original_max_position_embeddings / (2 * math.pi))
        share = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
        return _slowed(rates, self.factor, share)


class Yarn(NamedTuple):
    """Slows the pairs that turn few times within the original length (Peng et al., 2023, arXiv:2309.00071)."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies the channels that turn

    def slow_down(self, rates: Tensor, theta: float) -> Tensor:
        pairs, turns = len(rates), self.original_max_position_embeddings / (2 * math.pi)
        fast, slow = (pairs * math.log(turns / beta, theta) for beta in (self.beta_fast, self.beta_slow))
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        first, last = max(fast, 0), min(slow, 2 * pairs - 1)
        share = (torch.arange(pairs, device=rates.device, dtype=rates.dtype) - first) / ((last - first) or 1e-3)
        return _slowed(rates, self.factor, share)


RopeScaling = LinearScaling | Llama3Scaling | Yarn
# By transformers' `rope_type`. Its other types follow the length of a call, which keys in a cache cannot.
ROPE_SCALINGS: dict[str, Any] = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": Yarn}


def _slowed(rates: Tensor, factor: float, share: Tensor) -> Tensor:
    return rates * (1 - (1 - 1 / factor) * share.clamp(0, 1))


def rotary_rates(size: int, theta: float, scaling: RopeScaling | None, device: torch.device) -> Tensor:
    """The angle by which each pair turns from one token to the next, in float64."""
    rates = torch.logspace(0, 2 / max(size, 2) - 1, size // 2, theta, dtype=torch.float64, device=device)
    return rates if scaling is None else scaling.slow_down(rates, theta)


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
        scaling: RopeScaling | None = None,
    ) -> "Rotation":  # fmt: skip
        """For [B or 1, T] `positions`, and inputs of `dtype`."""
        # A float32 angle is off by 0.03 at a million tokens. Apple's GPUs have no float64.
        exact = positions.cpu() if positions.is_mps else positions
        rates = rotary_rates(size, theta, scaling, exact.device)
        angles = exact[..., None, None] * torch.stack([-rates, rates], int(adjacent)).flatten()
        cos, sin = angles.cos(), angles.sin()
        if isinstance(scaling, Yarn) and scaling.attention_factor != 1:
            cos, sin = cos * scaling.attention_factor, sin * scaling.attention_factor
        cos, sin = (x.to(accumulator_dtype(dtype)).to(positions.device) for x in (cos, sin))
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


def checked_rope_scaling(rope_scaling: dict[str, Any] | None, theta: float) -> RopeScaling | None:
    """From a dict with the keys and defaults of transformers' `rope_parameters`."""
    if rope_scaling is None:
        return None
    if not isinstance(rope_scaling, dict):
        raise TypeError(f"rope_scaling is {rope_scaling!r}, expected None or a dict with a rope_type")
    options = dict(rope_scaling)
    name = options.pop("rope_type", None)
    if not isinstance(name, str) or name not in ROPE_SCALINGS:
        raise ValueError(f"rope_scaling has the rope_type {name!r}, expected one of {list(ROPE_SCALINGS)}")
    kind = ROPE_SCALINGS[name]
    if unknown := [key for key in options if key not in kind._fields]:
        raise ValueError(f"rope_scaling has the unknown keys {unknown}, expected any of {list(kind._fields)}")
    if missing := [key for key in kind._fields if key not in options and key not in kind._field_defaults]:
        raise ValueError(f"rope_scaling lacks {missing}, expected them with the rope_type {name!r}")
    for key, value in options.items():
        (check_flags if key == "truncate" else check_positive)(**{f"rope_scaling[{key!r}]": value})
    if kind is Yarn:
        options.setdefault("attention_factor", 1 + 0.1 * math.log(max(options["factor"], 1)))
    scaling = kind(**options)
    if kind is Llama3Scaling and scaling.high_freq_factor <= scaling.low_freq_factor:
        raise ValueError(f"rope_scaling is {rope_scaling}, expected a high_freq_factor above the low_freq_factor")
    if kind is Yarn and scaling.beta_fast < scaling.beta_slow:
        raise ValueError(f"rope_scaling is {rope_scaling}, expected a beta_fast no lower than beta_slow")
    if kind is Yarn and theta <= 1:
        raise ValueError(f"rope_theta is {theta}, expected more than 1 with the rope_type 'yarn'")
    return scaling
