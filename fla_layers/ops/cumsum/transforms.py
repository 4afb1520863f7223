"""Forward mode and `torch.func`, which a registered op cannot serve: its tangents would silently be zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def differentiable(
    op: Any, save: Callable[..., None], gradient: Callable[..., Any], tangent: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Registers the gradient of `op`. The result calls `op`, through an autograd function while a transform is on."""
    op.register_autograd(gradient, setup_context=save)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context, backward, jvp = staticmethod(save), staticmethod(gradient), staticmethod(tangent)

        @staticmethod
        def forward(*args: Any) -> Tensor:
            return op(*args)

    def call(*args: Any) -> Tensor:
        transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
        return Transformable.apply(*args) if transformed else op(*args)

    return call
