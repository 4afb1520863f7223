"""Keeps activations in half precision under autocast."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fla_layers.runtime.backend import autocast_is_on


class RMSNorm(nn.RMSNorm):
    """Returns the input's dtype. PyTorch's leaves its fused kernel when the weight has another."""

    def forward(self, x: Tensor) -> Tensor:
        return self._normalise(x, None if self.weight is None else self.weight.to(x.dtype))

    def _normalise(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if not autocast_is_on(x):
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)
        # The kernel accumulates in float32 anyway; autocast would add a float32 copy of x.
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)


class OffsetRMSNorm(RMSNorm):
    """Its gain is one plus its weight."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        # In half precision, one plus a small weight would round to one.
        normed = self._normalise(x, None)
        return torch.addcmul(normed, normed, self.weight.to(x.dtype)).to(x.dtype)
