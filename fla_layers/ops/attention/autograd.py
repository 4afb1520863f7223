"""Softmax attention over one or more levels of keys, as torch.library ops.

A level's gradients need only the merged output and lse, so the backward pass never goes through the merge.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.attention import pytorch
from fla_layers.ops.attention.checks import check_lengths
from fla_layers.ops.attention.pages import Slots
from fla_layers.ops.attention.records import AttentionLevel, Gradients, Inputs, Results
from fla_layers.ops.attention.tables import place_tables
from fla_layers.runtime.backend import accumulator_dtype, check_interpretable, uses_triton
from fla_layers.runtime.dispatch import needs_dispatcher, on_device_of, register_op

# `keys` holds each level's k and v. `tables` holds the tables that it has, and `kinds` says which, one bit for each.
_ARGUMENTS = (
    "Tensor q, Tensor[] keys, Tensor[] tables, Tensor? sink, int[] kinds, SymInt? window, float scale, str backend"
)
_TABLES = ("cu_seqlens_q", "cu_seqlens_k", "page_table", "used_keys")
_CAUSAL = 1 << len(_TABLES)


def attend(
    q: Tensor, levels: list[AttentionLevel], sink: Tensor | None, window: int | None, scale: float, backend: str
) -> tuple[Tensor, Tensor]:
    """Takes checked arguments. Where there are several levels, all are packed."""
    keys, tables, kinds = [], [], []
    for level in levels:
        keys += [level.k, level.v]
        kind = _CAUSAL if level.causal else 0
        for bit, name in enumerate(_TABLES):
            if (table := getattr(level, name)) is not None:
                tables.append(table)
                kind += 1 << bit
        kinds.append(kind)
    if needs_dispatcher((q, sink, *keys, *tables)):
        return _forward(q, keys, tables, sink, kinds, window, scale, backend)
    with running(q, levels, sink, window, scale, backend) as (path, inputs):
        return path.forward(inputs)


def _levels(keys: list[Tensor], tables: list[Tensor], kinds: list[int]) -> list[AttentionLevel]:
    remaining, levels = iter(tables), []
    for k, v, kind in zip(keys[::2], keys[1::2], kinds, strict=True):
        present: dict[str, Any] = {name: next(remaining) for bit, name in enumerate(_TABLES) if kind >> bit & 1}
        levels.append(AttentionLevel(k, v, causal=kind >= _CAUSAL, **present))
    return levels


def _running(
    q: Tensor,
    keys: list[Tensor],
    tables: list[Tensor],
    sink: Tensor | None,
    kinds: list[int],
    window: int | None,
    scale: float,
    backend: str,
) -> AbstractContextManager[tuple[ModuleType, Inputs]]:
    return running(q, _levels(keys, tables, kinds), sink, window, scale, backend)


@contextmanager
def running(
    q: Tensor, levels: list[AttentionLevel], sink: Tensor | None, window: int | None, scale: float, backend: str
) -> Iterator[tuple[ModuleType, Inputs]]:
    """Yields the backend's module and its inputs, in the context that it needs."""
    # Empty input leaves a kernel nothing to compute.
    triton = uses_triton(backend, q) and q.numel() > 0 and levels[0].v.shape[3] > 0
    device = q.device if triton else torch.device("cpu")
    for level in levels:
        check_lengths(q, level)
    levels = place_tables(levels, q.shape[1], window is not None, device)
    inputs = Inputs(q.contiguous(), levels, None if sink is None else sink.contiguous(), window, scale)
    if triton:
        from fla_layers.ops.attention import kernels

        check_interpretable(q)
        with on_device_of(q):
            yield kernels, inputs
    else:
        with torch.autocast(q.device.type, enabled=False):
            yield pytorch, inputs


@register_op("attention", schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    with _running(*arguments) as (path, inputs):
        return path.forward(inputs)


@register_op(
    "attention_backward",
    schema=f"(Tensor output, Tensor lse, Tensor d_output, Tensor? d_lse, {_ARGUMENTS}) -> (Tensor, Tensor[])",
)
def _backward(output: Tensor, lse: Tensor, d_output: Tensor, d_lse: Tensor | None, *arguments: Any) -> Any:
    """Returns the gradients of `q` and `keys`."""
    d_lse = None if d_lse is None else d_lse.contiguous()
    results = Results(output.contiguous(), lse.contiguous(), d_output.contiguous(), d_lse)
    with _running(*arguments) as (path, inputs):
        dq, *d_keys = _level_gradients(path, inputs, inputs.levels[0], results)
        for level in inputs.levels[1:]:
            more, *d_level = _level_gradients(path, inputs, level, results)
            dq += more
            d_keys += d_level
    return dq.to(inputs.q.dtype), d_keys


def _level_gradients(path: ModuleType, inputs: Inputs, level: AttentionLevel, results: Results) -> Gradients:
    if level.page_table is None:
        return path.backward(inputs, level, results)
    slots = Slots.of(level, level.page_table)
    dq, dk, dv = path.backward(inputs, slots.gather(level), results)
    return Gradients(dq, slots.scatter(dk, level.k), slots.scatter(dv, level.v))


@_forward.register_fake
def _(q: Tensor, keys: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], keys[1].shape[3]), q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype))


@_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, list[Tensor]]:
    q, keys = arguments[4:6]
    return q.new_empty(q.shape), [x.new_empty(x.shape) for x in keys]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, keys, tables, sink, *ctx.options = inputs
    ctx.key_count = len(keys)
    ctx.save_for_backward(*output, q, sink, *keys, *tables)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_output: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    output, lse, q, sink, *lists = ctx.saved_tensors
    keys, tables = lists[: ctx.key_count], lists[ctx.key_count :]
    results = Results(output, lse, torch.zeros_like(output) if d_output is None else d_output, d_lse)
    dq, d_keys = _backward(*results, q, keys, tables, sink, *ctx.options)
    d_sink = None if sink is None else pytorch.sink_gradient(sink, *pytorch.row_terms(results))
    return dq, d_keys, [None] * len(tables), d_sink, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
