"""RMS norms that keep activations in half precision under autocast."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fla_layers.ops import gated_rms_norm
from fla_layers.ops.fused import check_gate_activation
from fla_layers.runtime.backend import Backend, autocast_is_on
from fla_layers.runtime.checks import check_integers


class RMSNorm(nn.RMSNorm):
    """Returns the input's dtype. PyTorch's leaves its fused kernel when the weight has another."""

    eps: float
    residual: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self._normalise(x, None if self.weight is None else self.weight.to(x.dtype))

    def beside(self, residual: Tensor) -> "RMSNorm":
        """A copy for one call, whose input also goes around the layer. The caller then adds the copy's `residual`.

        A fused op may replace that by an alias, and so gets both gradients of the input to add in its own kernel.
        """
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, residual=residual)
        return copy

    def _normalise(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if not autocast_is_on(x):
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)
        # The kernel accumulates in float32 anyway; autocast would add a float32 copy of x.
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)


class GatedRMSNorm(RMSNorm):
    """The RMS norm of each head, times SiLU or the sigmoid of a gate.

    Args:
        head_size: The channels that are normalised together. All heads share one weight of this size.
        eps: Added to the mean square.
        elementwise_affine: Whether there is a weight.
        activation: Of the gate: "silu" or "sigmoid".
    """

    activation = "silu"

    def __init__(
        self, head_size: int, eps: float = 1e-5, elementwise_affine: bool = True, *, activation: str = "silu"
    ) -> None:
        check_integers(1, head_size=head_size)
        check_gate_activation(activation)
        super().__init__(head_size, eps, elementwise_affine)
        self.activation = activation

    def forward(self, x: Tensor, gate: Tensor | None = None, *, backend: Backend = "auto") -> Tensor:
        """`x` and `gate` are [..., channels], with any number of heads side by side."""
        size, eps = self.normalized_shape[0], self.eps
        return gated_rms_norm(
            x, gate, self.weight, head_size=size, eps=eps, activation=self.activation, backend=backend
        )


class GroupedRMSNorm(RMSNorm):
    """Normalises each group of [..., groups, size] by itself. Its weight has a gain for every channel of them all."""

    def __init__(self, groups: int, size: int, eps: float) -> None:
        super().__init__(groups * size, eps)
        self.normalized_shape = (size,)

    def forward(self, x: Tensor) -> Tensor:
        return self._normalise(x, None) * self.weight.to(x.dtype).view(x.shape[-2:])


class OffsetRMSNorm(RMSNorm):
    """Its gain is one plus its weight."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        # In half precision, one plus a small weight would round to one.
        normed = self._normalise(x, None)
        return torch.addcmul(normed, normed, self.weight.to(x.dtype)).to(x.dtype)
