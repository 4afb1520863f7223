"""Keeps activations in half precision under autocast."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def cast_for_projections(x: Tensor) -> Tensor:
    """Does autocast's cast once, where each projection of `x` would make and save a copy of its own."""
    if x.dtype != torch.float64 and _autocast_is_on(x):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


class RMSNorm(nn.RMSNorm):
    """Returns the input's dtype. PyTorch's leaves its fused kernel when the weight has another."""

    def forward(self, x: Tensor) -> Tensor:
        weight = None if self.weight is None else self.weight.to(x.dtype)
        if not _autocast_is_on(x):
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)
        # The kernel accumulates in float32 anyway; autocast would add a float32 copy of x.
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)


def _autocast_is_on(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
