"""GLA as torch.library ops. Both forms share the chunked backward pass.

An op cannot return None, so an empty tensor stands for a result that was not asked for.
Outputs are detached because autograd forbids changing a view that an op made in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.gla import pytorch
from fla_layers.ops.gla.records import Inputs, Prepared
from fla_layers.runtime.backend import accumulator_dtype, check_interpretable, uses_triton
from fla_layers.runtime.derivatives import register_op
from fla_layers.runtime.dispatch import needs_dispatcher
from fla_layers.runtime.export import is_exporting
from fla_layers.runtime.launch import on_device_of
from fla_layers.runtime.sequences import Sequences

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor? initial_state, Tensor? cu_seqlens, float scale, str backend"
)


def _path(q: Tensor, v: Tensor, backend: str) -> ModuleType:
    # Empty input leaves a kernel nothing to compute.
    if not uses_triton(backend, q) or q.numel() == 0 or v.numel() == 0:
        return pytorch
    from fla_layers.ops.gla import kernels

    return kernels


@contextmanager
def running(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    backend: str,
) -> Iterator[tuple[ModuleType, Inputs]]:
    """Yields the backend's module and its inputs, in the context that it needs."""
    path = _path(q, v, backend)
    q, k, v, g = q.contiguous(), k.contiguous(), v.contiguous(), g.contiguous()
    initial_state = None if initial_state is None else initial_state.contiguous()
    inputs = Inputs(q, k, v, g, initial_state, Sequences.of(q, cu_seqlens), scale)
    if path is not pytorch:
        check_interpretable(q, g)
    with torch.autocast(q.device.type, enabled=False) if path is pytorch else on_device_of(q):
        yield path, inputs


def _or_empty(x: Tensor | None, q: Tensor) -> Tensor:
    return q.new_empty(0) if x is None else x


@register_op(
    "chunk_gla",
    schema=f"({_ARGUMENTS}, bool keep_state) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def chunk_gla(*arguments: Any) -> tuple[Tensor, ...]:
    """Returns the output, the final state and the fields of `Prepared`."""
    with running(*arguments[:-1]) as (path, inputs):
        prepared = path.prepare(inputs)
        output, state = path.forward(inputs, prepared, keep_state=arguments[-1])
    return output.detach(), _or_empty(state, inputs.q), *prepared


def run(arguments: tuple[Any, ...], keep_state: bool, *, recurrent: bool) -> tuple[Tensor, Tensor | None]:
    """Either form, past the dispatcher where that has nothing to do. `arguments` are those of `running`."""
    if needs_dispatcher(arguments):
        op = recurrent_gla if recurrent else exported_gla if is_exporting() else chunk_gla
        return op(*arguments, keep_state)[:2]
    with running(*arguments) as (path, inputs):
        output, state = (path.recurrent if recurrent else path.infer)(inputs, keep_state)
    return output.detach(), state


@register_op("exported_gla", schema=f"({_ARGUMENTS}, bool keep_state) -> (Tensor, Tensor)")
def exported_gla(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`chunk_gla` without `Prepared`, whose number of chunks would tie an exported graph to some of the lengths."""
    with running(*arguments[:-1]) as (path, inputs):
        output, state = path.infer(inputs, arguments[-1])
    return output.detach(), _or_empty(state, inputs.q)


@register_op("recurrent_gla", schema=f"({_ARGUMENTS}, bool keep_state) -> (Tensor, Tensor)")
def recurrent_gla(*arguments: Any) -> tuple[Tensor, Tensor]:
    with running(*arguments[:-1]) as (path, inputs):
        output, state = path.recurrent(inputs, keep_state=arguments[-1])
    return output.detach(), _or_empty(state, inputs.q)


@register_op(
    "gla_backward",
    schema=f"(Tensor d_output, Tensor? d_state, Tensor[] prepared, {_ARGUMENTS}) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def gla_backward(d_output: Tensor, d_state: Tensor | None, saved: list[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    """Returns the fields of `Gradients`."""
    return _gradients(d_output, d_state, list(saved), *arguments)


def _gradients(d_output: Tensor, d_state: Tensor | None, saved: list[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    """Empties `saved`, so that the backend can free those tensors as soon as it is done with them."""
    with running(*arguments) as (path, inputs):
        d_output, d_state = d_output.contiguous(), None if d_state is None else d_state.contiguous()
        gradients = path.backward(inputs, _taken(saved) if saved else path.prepare(inputs), d_output, d_state)
    return tuple(_or_empty(x, inputs.q) for x in gradients)


def _taken(saved: list[Tensor]) -> Prepared:
    return Prepared(*(saved.pop(0).contiguous() for _ in Prepared._fields))


@exported_gla.register_fake
@recurrent_gla.register_fake
def _fake_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, _, v, _, _, cu_seqlens, _, _, keep_state = arguments
    shape = (Sequences(q.shape[0], q.shape[1], cu_seqlens).size, *q.shape[2:], v.shape[3])
    return v.new_empty(v.shape), _or_empty(
        q.new_empty(shape, dtype=accumulator_dtype(q.dtype)) if keep_state else None, q
    )


@chunk_gla.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    q, _, v, _, _, cu_seqlens, _, backend, _ = arguments
    dtype = _path(q, v, backend).operand_dtype(q.dtype)
    return *_fake_results(*arguments), *Prepared.empty(q, Sequences(q.shape[0], q.shape[1], cu_seqlens), dtype)


@gla_backward.register_fake
def _(d_output: Tensor, d_state: Tensor | None, saved: list[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(d_output.new_empty(0) if x is None else x.new_empty(x.shape) for x in arguments[:5])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.scale, ctx.backend, ctx.keep_state = inputs
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[2 if ctx.keep_state else 1 :])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_output: Tensor | None, d_state: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    q, k, v, g, initial_state, cu_seqlens, *prepared = ctx.saved_tensors
    d_output = torch.zeros_like(v) if d_output is None else d_output
    d_state = d_state if ctx.keep_state else None
    arguments = q, k, v, g, initial_state, cu_seqlens, ctx.scale, ctx.backend
    if needs_dispatcher((d_output, d_state, *prepared, *arguments)):
        gradients = gla_backward(d_output, d_state, prepared, *arguments)
    else:
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        gradients = [x.detach() for x in _gradients(d_output, d_state, prepared, *arguments)]
    return *(x if needed else None for x, needed in zip(gradients, ctx.needs_input_grad, strict=False)), *[None] * 4


chunk_gla.register_autograd(_backward, setup_context=_save)
exported_gla.register_autograd(_backward, setup_context=_save)
recurrent_gla.register_autograd(_backward, setup_context=_save)
