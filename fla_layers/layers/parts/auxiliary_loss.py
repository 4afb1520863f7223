"""Lets an auxiliary loss take part in a backward pass whose loss leaves it out."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fla_layers.runtime.backend import accumulator_dtype


def attach_loss(x: Tensor, loss: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """Returns `x` [B, T, D] and `loss`, a scalar or [B, T]. If only `x` gets a gradient, `loss` is given one.

    A token's share is `weight` times how much the real loss depends on it: the norm of its gradient, times its RMS. So
    it follows loss scaling and the divisor of accumulated batches, and is zero where nothing is learnt.
    """
    dtype = accumulator_dtype(x.dtype)
    shares = vector_norm(x.detach(), dim=2, dtype=dtype) * (weight * x.shape[2] ** -0.5)
    return _Attach.apply(x, loss, shares)


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, loss: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        return x.clone(), loss.clone()  # a view could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, dx: Tensor, d_loss: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        (shares,) = ctx.saved_tensors
        implied = (shares * vector_norm(dx.detach(), dim=2, dtype=shares.dtype)).sum_to_size(d_loss.shape)
        return dx, torch.where(d_loss == 0, implied.to(d_loss), d_loss), None
