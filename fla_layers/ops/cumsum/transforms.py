"""Registers an op, and adds forward mode and `torch.func`, which a registered op has no rule for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fla_layers.runtime.dispatch import register_op, shortest_way


def differentiable_op(
    name: str,
    compute: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    save: Callable[..., None],
    gradient: Callable[..., Any],
    tangent: Callable[..., Tensor],
) -> Callable[..., Tensor]:
    """The result takes the shortest way to `compute` that serves the caller."""
    op = register_op(name)(compute)
    op.register_fake(fake)
    op.register_autograd(gradient, setup_context=save)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context, backward, jvp = staticmethod(save), staticmethod(gradient), staticmethod(tangent)

        @staticmethod
        def forward(*args: Any) -> Tensor:
            return op(*args)

    untransformed = shortest_way(op, compute)

    def call(*args: Any) -> Tensor:
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return Transformable.apply(*args)
        return untransformed(*args)

    return call
