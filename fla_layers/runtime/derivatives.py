"""Gives ops their derivatives, and refuses those that they have no rule for. Left to torch, some would be zero."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fla_layers.runtime.export import never_compiled_alone
from fla_layers.runtime.records import per_tensor, put_tensors, take_tensors

_has_storage = torch._C._has_storage
_is_in_torch_func = torch._C._are_functorch_transforms_active


class Derivatives:
    """Those of one op, from the arguments of `define_op`."""

    def __init__(
        self, name: str, save: Callable[[Any, Any], tuple] | None, backward: Callable[..., Sequence[Any]] | None,
        tangent: Callable[[Any, Tensor], Tensor] | None, remedy: str,
    ) -> None:  # fmt: skip
        self.name, self.save, self.backward, self.tangent, self.remedy = name, save, backward, tangent, remedy
        # The class names the node in profiles. `Function.apply` would first search each argument for torch.func.
        self.apply = super(torch.autograd.Function, type(name, (_Node,), {})).apply  # type: ignore[misc]

    def transform(self, op: Callable[..., Any], inputs: tuple) -> Any:
        """`op(inputs)` under forward mode or torch.func, for which a registered op can have no rule."""
        tensors: list[Tensor] = []
        # A partial, since torch.func would take a tuple apart.
        return _Transformable.apply(partial(op, self, take_tensors(inputs, tensors)), *tensors)

    def keep(self, ctx: Any, inputs: tuple, skeleton: tuple, tensors: list[Tensor], results: Any) -> list[Tensor]:
        saved = skeleton if self.save is None else take_tensors(self.save(inputs, results), tensors := [])
        ctx.call = self, skeleton, saved
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tensors


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, *_: Tensor) -> Any:
        derivatives, run, skipped_keys, inputs, skeleton, tensors = call
        with torch._C._ExcludeDispatchKeyGuard(skipped_keys):
            results = run(inputs)
        derivatives.keep(ctx, inputs, skeleton, tensors, results)
        return results

    @staticmethod
    @never_compiled_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (op, skeleton, saved), tensors = ctx.call, ctx.saved_tensors
        saved, given = put_tensors(saved, iter(tensors)), [x for x in cotangents if x is not None]
        if op.backward is None:
            _refuse(op.name, "gradients")
        is_differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
        if op.tangent is None and given and (is_differentiated or not all(map(_has_storage, given))):

            def gradients() -> tuple[Tensor | None, ...]:
                return tuple(per_tensor(skeleton, op.backward(saved, *cotangents)))

            return None, *first_order_only(op.name, gradients, *given, *tensors, remedy=op.remedy)
        if op.tangent is None and not torch.compiler.is_dynamo_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained, the op may now free them midway
        del tensors
        return None, *per_tensor(skeleton, op.backward(saved, *cotangents) if given else ())


class _Transformable(_Node):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: partial, *tensors: Tensor) -> Any:  # type: ignore[override]
        return call.func(put_tensors(call.args[1], iter(tensors)))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple, results: Any) -> None:
        call, *tensors = arguments
        derivatives, skeleton = call.args
        ctx.save_for_forward(*derivatives.keep(ctx, put_tensors(skeleton, iter(tensors)), skeleton, tensors, results))

    @staticmethod
    def jvp(ctx: Any, _: None, change: Tensor, *others: None) -> Tensor:
        derivatives, _, saved = ctx.call
        return derivatives.tangent(put_tensors(saved, iter(ctx.saved_tensors)), change)


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or _is_in_torch_func()


def refuse_transforms(name: str, *tensors: Tensor) -> None:
    """Before an `autograd.Function`, through which no transform of torch.func can pass."""
    refuse_derivatives(name, *tensors)
    if _is_in_torch_func():
        _refuse(name, "the transforms of torch.func")


def refuse_derivatives(name: str, *tensors: Tensor, remedy: str = "") -> None:
    """Lets through a call whose inputs are not being differentiated, as in the frozen first layers of a model."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        _refuse(name, "forward-mode derivatives (jvp, jacfwd, hessian, forward_ad)", remedy)
    if _is_in_torch_func() and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        _refuse(name, "torch.func's grad, vjp and jacrev", remedy)


def first_order_only(name: str, gradients: Callable[[], Any], *sources: Tensor | None, remedy: str = "") -> Any:
    """For a backward pass: `gradients()`, which refuse to be differentiated for any of the `sources` they depend on.

    `once_differentiable` cuts them off from the graph instead, so that `autograd.grad` just leaves their terms out.
    """
    tensors = [x for x in sources if x is not None]
    if forward_ad._current_level >= 0:
        refuse_derivatives(name, *tensors, remedy=remedy)
    if not all(map(_has_storage, tensors)):
        _refuse(name, "batched gradients (vmap)", remedy)
    return _Undifferentiable.apply(name, remedy, gradients, *tensors) if torch.is_grad_enabled() else gradients()


def check_computed(name: str, needed: Iterable[Any], computed: Iterable[bool]) -> None:
    """For the backward pass of an op that works out its gradients in the forward pass, where it sees a need."""
    if any(wanted and not ready for wanted, ready in zip(needed, computed, strict=False)):
        raise NotImplementedError(
            f"fla_layers::{name} has no rule for gradients that its forward pass did not expect, "
            "as under vmap, or in a graph that was traced without them"
        )


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, remedy: str, compute: Callable[[], Any], *sources: Tensor) -> Any:
        ctx.refuse = partial(_refuse, name, "second derivatives", remedy)
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        ctx.refuse()


def _refuse(name: str, derivatives: str, remedy: str = "") -> NoReturn:
    raise NotImplementedError(
        f"fla_layers::{name} has no rule for {derivatives}: it has only first-order gradients, "
        f"from backward() and torch.autograd.grad{remedy and f'; use {remedy}'}"
    )
