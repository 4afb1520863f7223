"""Attention over one or more parts. Their states are merged, and the backward pass needs only the merged one."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.attention.pytorch import sink_gradient
from fla_layers.ops.attention.records import Results
from fla_layers.ops.merge import merge_state_in_place
from fla_layers.ops.sparse.pattern import Part, flatten, unflatten
from fla_layers.ops.sparse.records import QueryGradients
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.dispatch import chosen_path, register_op


def attend(q: Tensor, parts: list[Part], sink: Tensor | None, scale: float, backend: str) -> tuple[Tensor, Tensor]:
    """Returns the output and the lse. Either all parts have values, or none."""
    keys = [x for part in parts for x in (part.k, part.v) if x is not None]
    sink = None if sink is None else sink.to(accumulator_dtype(q.dtype))
    return _forward(q, keys, sink, *flatten(*(part.pattern for part in parts)), scale, backend)


def _parts(q: Tensor, keys: list[Tensor], tables: list[Tensor], numbers: list[int]) -> list[Part]:
    patterns = unflatten(tables, numbers)
    if len(keys) == len(patterns):
        return [Part(k, None, pattern).placed(q) for k, pattern in zip(keys, patterns, strict=True)]
    return [Part(*part).placed(q) for part in zip(keys[::2], keys[1::2], patterns, strict=True)]


@register_op("sparse_attention")
def _forward(
    q: Tensor, keys: list[Tensor], sink: Tensor | None, tables: list[Tensor], numbers: list[int], scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q, (first, *others) = q.contiguous(), _parts(q, keys, tables, numbers)
    with chosen_path("sparse", backend, q, *first.tensors) as path:
        state = path.attend(q, first, None if sink is None else sink.contiguous(), scale)
    for part in others:
        if all(x.numel() for x in part.tensors):
            with chosen_path("sparse", backend, q) as path:
                merge_state_in_place(*state, *path.attend(q, part, None, scale), backend=backend)
    return state


@register_op("sparse_attention_backward")
def _backward(
    output: Tensor, lse: Tensor, d_output: Tensor, d_lse: Tensor | None,
    q: Tensor, keys: list[Tensor], tables: list[Tensor], numbers: list[int], scale: float, backend: str,
) -> tuple[Tensor, Tensor, list[Tensor]]:  # fmt: skip
    """Returns the gradient of `q`, the rows' baselines, and the gradients of `keys`."""
    d_lse = None if d_lse is None else d_lse.contiguous()
    q, results = q.contiguous(), Results(output.contiguous(), lse.contiguous(), d_output.contiguous(), d_lse)
    into, d_keys = QueryGradients(q.new_empty(q.shape), lse.new_empty(lse.shape)), []
    for index, part in enumerate(_parts(q, keys, tables, numbers)):
        if index and not all(x.numel() for x in part.tensors):
            d_keys += [torch.zeros_like(x) for x in (part.k, part.v) if x is not None]
            continue
        with chosen_path("sparse", backend, q, *part.tensors) as path:
            d_keys += path.attend_backward(q, part, results, scale, into, add=index > 0)
    return *into, [x.to(q.dtype) for x in d_keys]


@_forward.register_fake
def _(q: Tensor, keys: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], keys[-1].shape[3]), q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype))


@_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    lse, q, keys = arguments[1], *arguments[4:6]
    return q.new_empty(q.shape), lse.new_empty(lse.shape), [x.new_empty(x.shape) for x in keys]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, keys, sink, tables, *ctx.options = inputs
    ctx.key_count = len(keys)
    ctx.save_for_backward(*output, q, sink, *keys, *tables)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_output: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    output, lse, q, sink, *lists = ctx.saved_tensors
    keys, tables = lists[: ctx.key_count], lists[ctx.key_count :]
    d_output = torch.zeros_like(output) if d_output is None else d_output
    dq, baselines, d_keys = _backward(output, lse, d_output, d_lse, q, keys, tables, *ctx.options)
    d_sink = None if sink is None else sink_gradient(sink, lse.masked_fill(lse == -torch.inf, 0), baselines)
    return dq, d_keys, d_sink, [None] * len(tables), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
