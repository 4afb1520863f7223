"""The one way to define an op. docs/architecture.md follows a call through it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fla_layers.runtime import records
from fla_layers.runtime.backend import check_backend, needs_gradient
from fla_layers.runtime.checks import remember
from fla_layers.runtime.derivatives import Derivatives, is_transformed, refuse_derivatives
from fla_layers.runtime.export import is_exporting_to_onnx, never_compiled_alone
from fla_layers.runtime.precompile import can_precompile, compile_launches_of, kind_of
from fla_layers.runtime.records import SPECIAL_KEYS, dispatch_keys, layout_of, tensors_of

_Inputs = TypeVar("_Inputs", bound=tuple)
_Results = TypeVar("_Results")

_torch: Any = torch._C
_library = torch.library.Library("fla_layers", "FRAGMENT")
_NO_KEYS = dispatch_keys("Undefined")
_AUTOGRAD = dispatch_keys("AutogradFunctionality", "ADInplaceOrView")
_AUTOCAST = dispatch_keys("AutocastCPU", "AutocastCUDA", "AutocastMPS", "AutocastXPU")
_all_plans: list[dict[Hashable, Any]] = []


class _Plan(NamedTuple):
    cast: Callable[[Any], Any] | None
    run: Callable[[Any], Any]
    skipped_keys: Any  # of the dispatcher, while it runs
    skeleton: tuple | None  # of the inputs, if they need gradients


def define_op(
    name: str,
    *,
    plan: Callable[[_Inputs], Callable[[_Inputs], _Results] | None],
    check: Callable[[_Inputs], None] | None = None,
    cast: Callable[[_Inputs], _Inputs] | None = None,
    fake: Callable[[_Inputs], _Results] | None = None,
    expression: Callable[[_Inputs], _Results] | None = None,
    onnx: Callable[[_Inputs], Any] | None = None,
    save: Callable[[_Inputs, _Results], tuple] | None = None,
    backward: Callable[..., Sequence[Any]] | None = None,
    tangent: Callable[[Any, Tensor], Tensor] | None = None,
    mutates: tuple[str, ...] = (),
    remedy: str = "",
    precompile: bool = False,
) -> Callable[[_Inputs], _Results]:
    """An op from a record of inputs to None, a tensor, or a flat tuple of tensors and None.

    A layout is all that `records.layout_of` sees, with the modes of gradients, autocast and TF32.

    Args:
        plan: Runs once for each layout, and returns the function that computes. That function must keep no tensor,
            and has to check whatever depends on values. It runs without autocast, unless there is an `expression`
            and no gradient is needed.
        check: Runs before `plan`, on arguments as they came, and raises if their layout is wrong. A field named
            `backend` is checked in any case.
        cast: Runs in each call, outside the op, to convert or view the checked inputs. If it returns the same fields,
            it is left out for that layout.
        fake: Gives empty results. With it, tracers see the op `fla_layers::<name>`, whose schema comes from this
            function's annotations. There an empty tensor stands for each None among the results.
        expression: Or else tracers see this PyTorch expression, which autograd differentiates. So do eager calls for
            which `plan` returns None. An op with neither is for the backward pass of such a one.
        onnx: The PyTorch expression that `torch.onnx.export` sees in place of the registered op. It may leave out
            final results that only the backward pass reads.
        save: Maps inputs and results to what the backward pass needs, nested at will. By default that is the inputs.
            Compiled autograd may drop `requires_grad` from a saved tensor, so save that as a value.
        backward: Maps what was saved, and a gradient or None for each result, to the gradients of the inputs. They
            are nested like the inputs, and may end early. It usually calls another op, which has plans of its own.
        tangent: Maps what was saved, and the first input's tangent, to the result's. With it `backward` must be
            differentiable, and all transforms work. Without it, all but first-order gradients are refused.
        mutates: The inputs that the op overwrites.
        remedy: What to advise when a derivative is refused.
        precompile: The first eager call of its kind that needs gradients does a dry run of both passes, to compile
            their kernels side by side. There launches do nothing, so PyTorch's ops among them must be safe on any
            values in the kernels' results, and must change no input.
    """
    plans: dict[Hashable, _Plan] = {}
    _all_plans.append(plans)
    derivatives = Derivatives(name, save, backward, tangent, remedy)
    precompiled: dict[Hashable, None] = {}
    _all_plans.append(precompiled)

    def make_plan(inputs: _Inputs, is_cast: bool, is_dispatched: bool, is_watched: bool) -> _Plan:
        convert, run = cast if is_cast else None, plan(inputs)
        if run is None:
            return _Plan(convert, expression, _NO_KEYS, None)  # type: ignore[arg-type]
        tensors: list[Tensor] = []
        skeleton = records.take_tensors(inputs, tensors)
        is_node = not is_dispatched and needs_gradient(*tensors)
        # An op's inside needs no record of views or versions, which is a fifth of what torch's ops cost the host.
        skipped = _AUTOCAST if is_watched else _AUTOCAST | _AUTOGRAD
        if expression is not None and not is_node and _torch._is_any_autocast_enabled():
            skipped = _NO_KEYS  # autocast keeps the weights that it casts, and a later call may need their gradients
        if precompile and is_node and not is_watched and (kind := kind_of(inputs)) not in precompiled:
            remember(precompiled, kind, None)
            if can_precompile(getattr(inputs, "backend", "auto"), tensors):
                with _torch._ExcludeDispatchKeyGuard(skipped):
                    compile_launches_of(partial(_both_passes, derivatives, run, inputs))
        return _Plan(convert, run, skipped, skeleton if is_node else None)

    def checked(inputs: _Inputs) -> _Inputs:
        check_backend(getattr(inputs, "backend", "auto"))
        if check is not None:
            check(inputs)
        return inputs if cast is None else cast(inputs)

    @never_compiled_alone
    def call(inputs: _Inputs, is_dispatched: bool = False) -> Any:
        """Each line costs every call time on the host, which is what most calls wait for."""
        if is_dynamo_compiling():
            return trace(inputs)
        is_watched = not is_dispatched and (
            _torch._dispatch_tls_local_include_set().raw_repr() & SPECIAL_KEYS
            or _torch._is_torch_function_mode_enabled()
            or forward_ad._current_level >= 0
        )
        if is_watched and (fake is not None or torch.compiler.is_compiling() or is_transformed() or _is_recorded()):
            return trace(inputs)
        autocast = _torch._is_any_autocast_enabled() and _autocast_dtypes()
        grad, tf32 = torch.is_grad_enabled(), _torch._get_fp32_precision_getter("cuda", "matmul")
        tensors: list[Tensor] = []
        try:
            key: Hashable = layout_of(inputs, tensors), is_dispatched, is_watched, grad, autocast, tf32
            found = plans.get(key)
        except (TypeError, RuntimeError):
            key = found = None
        if found is None:
            is_special = key is None or any(_torch._dispatch_keys(x).raw_repr() & SPECIAL_KEYS for x in tensors)
            if is_special and not is_dispatched:
                return trace(inputs)
            # Once, as in a repeated call: selective checkpointing counts on the same ops in both.
            given, inputs = inputs, inputs if is_dispatched else checked(inputs)
            found = make_plan(inputs, not all(map(is_, given, inputs)), is_dispatched, is_watched)
            tensors = tensors_of(inputs)
            if not is_special:
                remember(plans, key, found)
        elif found.cast is not None:
            tensors = tensors_of(inputs := found.cast(inputs))
        _, run, skipped, skeleton = found
        for field in mutates:  # a kernel writes behind autograd's back, which may have saved this tensor
            _torch._increment_version((getattr(inputs, field),))
        if skeleton is not None:
            return derivatives.apply((derivatives, run, skipped, inputs, skeleton, tensors), *tensors)
        del tensors  # a backward pass may free some midway
        with _torch._ExcludeDispatchKeyGuard(skipped):
            return run(inputs)

    def trace(inputs: _Inputs) -> Any:
        inputs = checked(inputs)
        if expression is not None:
            return expression(inputs)
        if fake is None:
            return below_dispatcher(_in_memory(name, inputs))
        if onnx is not None and is_exporting_to_onnx():
            return onnx(inputs)
        if tangent is not None and is_transformed():
            return derivatives.transform(dispatch, inputs)
        return dispatch(inputs)

    def dispatch(inputs: _Inputs) -> Any:
        results = registered(*records.to_arguments(inputs))
        return tuple(results) if isinstance(results, list) else results

    below_dispatcher = torch._disable_dynamo(lambda inputs: call(inputs, True))
    if fake is not None:
        registered = _register(name, below_dispatcher, fake, derivatives, mutates)
    return call


def plan_stage(path: ModuleType, stage: str, inputs: tuple, **options: object) -> Callable[[Any], Any]:
    """The usual plan, on contiguous inputs: what `bind_<stage>` of the kernels returns, or else `<stage>` itself."""
    bind = getattr(path, f"bind_{stage}", None)
    run = partial(getattr(path, stage), **options) if bind is None else bind(inputs, **options)
    if all(x.is_contiguous() for x in tensors_of(inputs)):
        return run
    return lambda inputs: run(records.made_contiguous(inputs))


def forget_plans() -> None:
    """For those who change what plans are made from, such as the tiles."""
    for plans in _all_plans:
        plans.clear()


def _both_passes(derivatives: Any, run: Callable[[Any], Any], inputs: tuple) -> None:
    """For a gradient of the first result, which stands in for it. It holds no more memory than the real passes."""
    results = run(inputs)
    saved = inputs if derivatives.save is None else derivatives.save(inputs, results)
    cotangents = [results] if isinstance(results, Tensor) else [results[0], *[None] * (len(results) - 1)]
    del results
    derivatives.backward(saved, *cotangents)


def _register(
    name: str, run: Callable[[Any], Any], fake: Callable[[Any], Any], derivatives: Derivatives, mutates: tuple[str, ...]
) -> Any:
    kind, returned = get_type_hints(fake).values()
    parameters = [
        f"Tensor({argument}!) {argument}" if argument in mutates else f"{schema_type} {argument}"
        for schema_type, argument in records.schema_of(kind)
    ]
    count = 1 if returned is Tensor else len(get_args(returned))
    results = "Tensor[]" if ... in get_args(returned) else f"({', '.join(['Tensor'] * count)})"
    _library.define(f"{name}({', '.join(parameters)}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.fla_layers, name).default

    def on_arguments(function: Callable[[Any], Any]) -> Callable[..., Any]:
        def kernel(*arguments: object) -> Any:
            results = function(inputs := records.from_arguments(kind, iter(arguments)))
            if not isinstance(results, tuple):
                return results
            return tuple([tensors_of(inputs)[0].new_empty(0) if x is None else x for x in results])

        return kernel

    def differentiate(keys: Any, *arguments: object) -> Any:
        """The op itself refuses what it has no rule for, so an exported graph does too."""
        tensors = tensors_of(arguments)
        refuse_derivatives(name, *tensors)

        def below_autograd(_: object = None) -> Any:
            with _torch._AutoDispatchBelowAutograd():
                results = op.redispatch(keys & _torch._after_autograd_keyset, *arguments)
            return tuple(results) if isinstance(results, list) else results

        if not needs_gradient(*tensors):
            return below_autograd()
        inputs, tensors = records.from_arguments(kind, iter(arguments)), []
        skeleton = records.take_tensors(inputs, tensors)
        return derivatives.apply((derivatives, below_autograd, _NO_KEYS, inputs, skeleton, tensors), *tensors)

    _library.impl(name, on_arguments(run), "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd", with_keyset=True)
    torch.library.register_fake(op, on_arguments(fake), lib=_library)
    return op


def _in_memory(name: str, inputs: _Inputs) -> _Inputs:
    """What the dispatcher would do for a registered op: autograd may hand a backward pass lazy zeros."""
    tensors: list[Tensor] = []
    skeleton = records.take_tensors(inputs, tensors)
    if any(type(x) not in records.PLAIN_TENSORS for x in tensors):
        raise NotImplementedError(f"fla_layers::{name} has no rule for subclasses of Tensor; use backend='torch'")
    if _is_recorded():
        raise NotImplementedError(f"fla_layers::{name} cannot be traced without its forward pass; use backend='torch'")
    return records.put_tensors(skeleton, iter([x.clone() if x._is_zerotensor() or x.is_neg() else x for x in tensors]))


def _is_recorded() -> bool:
    """By torch.jit, make_fx or fake tensors, none of which sees a launch."""
    modes = _torch._TorchDispatchModeKey
    return _torch._is_tracing() or any(_torch._get_dispatch_mode(x) is not None for x in (modes.PROXY, modes.FAKE))


def _autocast_dtypes() -> Hashable:
    return tuple([torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")])
