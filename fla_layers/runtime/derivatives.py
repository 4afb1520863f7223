"""Refuses the derivatives that an op has no rule for. Left to torch, some of them would silently be zero."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad
from torch.library import CustomOpDef
from torch.utils._pytree import tree_leaves

_DEVICES = ("CPU", "CUDA", "MPS", "XPU", "XLA", "HPU", "PrivateUse1")
_library = torch.library.Library("fla_layers", "FRAGMENT")
_is_in_torch_func = torch._C._are_functorch_transforms_active


def register_op(
    name: str, *, mutates_args: Iterable[str] = (), schema: str | None = None
) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """`torch.library.custom_op` for `fla_layers::<name>`. The op itself refuses, also in an exported graph."""

    def register(compute: Callable[..., Any]) -> CustomOpDef:
        op = torch.library.custom_op(f"fla_layers::{name}", compute, mutates_args=mutates_args, schema=schema)
        if not mutates_args:  # until it is given a rule, which the op of a backward pass never is
            op.register_autograd(lambda *_: _refuse(name, "second derivatives"))
        differentiate = make_autograd_impl(getattr(torch.ops.fla_layers, name).default, op)

        def guarded(keys: Any, *arguments: Any) -> Any:
            if forward_ad._current_level >= 0 or _is_in_torch_func():
                _refuse_derivatives(name, *tree_leaves(arguments))
            return differentiate(keys, *arguments)

        for device in _DEVICES:
            _library.impl(name, guarded, f"Autograd{device}", with_keyset=True)
        return op

    return register


def refuse_transforms(name: str, *tensors: Tensor) -> None:
    """Before an `autograd.Function`, through which no transform of torch.func can pass."""
    _refuse_derivatives(name, *tensors)
    if _is_in_torch_func():
        _refuse(name, "the transforms of torch.func")


def _refuse_derivatives(name: str, *arguments: Any) -> None:
    """Lets through a call whose inputs are not being differentiated, as in the frozen first layers of a model."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        _refuse(name, "forward-mode derivatives (jvp, jacfwd, hessian, forward_ad)")
    if _is_in_torch_func() and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        _refuse(name, "torch.func's grad, vjp and jacrev")


def first_order_only(name: str, gradients: Callable[[], Any], *sources: Tensor | None) -> Any:
    """For a backward pass: `gradients()`, which refuse to be differentiated for any of the `sources` they depend on.

    `once_differentiable` cuts them off from the graph instead, so that `autograd.grad` just leaves their terms out.
    """
    if forward_ad._current_level >= 0:
        _refuse_derivatives(name, *sources)
    if not all(x is None or torch._C._has_storage(x) for x in sources):
        _refuse(name, "batched gradients (vmap)")
    return _Undifferentiable.apply(name, gradients, *sources) if torch.is_grad_enabled() else gradients()


def check_computed(name: str, needed: Iterable[Any], computed: Iterable[bool]) -> None:
    """For the backward pass of an op that works out its gradients in the forward pass, where it sees a need."""
    if any(wanted and not ready for wanted, ready in zip(needed, computed, strict=False)):
        raise NotImplementedError(
            f"fla_layers::{name} has no rule for gradients that its forward pass did not expect, "
            "as under vmap, or in a graph that was traced without them"
        )


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *sources: Tensor | None) -> Any:
        ctx.op_name = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        _refuse(ctx.op_name, "second derivatives")


def _refuse(name: str, derivatives: str) -> NoReturn:
    raise NotImplementedError(
        f"fla_layers::{name} has no rule for {derivatives}: "
        "it has only first-order gradients, from backward() and torch.autograd.grad"
    )
