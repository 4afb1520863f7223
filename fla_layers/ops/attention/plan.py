"""Softmax attention over one or more levels of keys, as ops.

A level's gradients need only the merged output and lse, so the backward pass never goes through the merge.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.attention import pytorch, tables
from fla_layers.ops.attention.checks import cast_inputs, check_inputs, check_lengths
from fla_layers.ops.attention.records import AttentionLevel, Backward, Inputs, Results
from fla_layers.ops.attention.tables import Slots
from fla_layers.runtime.backend import accumulator_dtype, backend_module
from fla_layers.runtime.checks import assert_boundaries
from fla_layers.runtime.op import define_op
from fla_layers.runtime.records import made_contiguous

Forward = Callable[[Inputs], tuple[Tensor, Tensor]]


def _path(inputs: Inputs) -> tuple[Any, Callable[..., Inputs] | None]:
    """The backend's module, and what makes such inputs ready for it unless they are."""
    # Empty input leaves a kernel nothing to compute.
    path = backend_module(__package__, inputs.backend, inputs.q)
    path = path if inputs.output_shape[-1] else pytorch
    device = torch.device("cpu") if path is pytorch else inputs.q.device
    return path, None if tables.is_ready(inputs, device) else partial(tables.made_ready, device=device)


def _assert_nothing(inputs: Inputs) -> None:
    pass


def _plan_forward(inputs: Inputs, assert_tables: Callable[[Inputs], None] = _assert_nothing) -> Forward:
    check_lengths(inputs)
    path, made_ready = _path(inputs)
    run = path.forward if path is pytorch else path.bind_forward(inputs)
    if not inputs.check_tables or not any(x.is_cuda for level in inputs.levels for x in level.tables):
        assert_tables = _assert_nothing
    if made_ready is not None:
        return lambda inputs: run(made_ready(inputs, assert_tables=assert_tables))

    def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
        assert_tables(inputs)
        return run(inputs)

    return forward


def _plan_backward(task: Backward) -> Callable[[Backward], tuple[Tensor, ...]]:
    """Returns the gradients of q, and of each level's k and v."""
    inputs, results, dq_dtype = task
    path, made_ready = _path(inputs)
    is_contiguous = all(x is None or x.is_contiguous() for x in results)
    sum_dtype = dq_dtype if len(inputs.levels) == 1 else results.lse.dtype
    bind = (lambda *_: pytorch.backward) if path is pytorch else path.bind_backward
    runs: list[Any] = [bind(inputs, level, sum_dtype) if level.page_table is None else None for level in inputs.levels]

    def backward(task: Backward) -> tuple[Tensor, ...]:
        inputs = task.inputs if made_ready is None else made_ready(task.inputs)
        results = task.results if is_contiguous else made_contiguous(task.results)
        dq, d_keys = None, []
        for level, given, run in zip(inputs.levels, task.inputs.levels, runs, strict=True):
            if level.page_table is None:
                more, *d_level = run(inputs, level, results)
            else:
                more, *d_level = _paged_gradients(Backward(inputs, results, sum_dtype), level, given)
            dq = more if dq is None else dq.add_(more)
            d_keys += d_level
        return dq.to(dq_dtype), *d_keys  # type: ignore[union-attr]

    return backward


def _paged_gradients(task: Backward, level: AttentionLevel, given: AttentionLevel) -> tuple[Tensor, ...]:
    """The number of slots may depend on the tables' values, so the gathered level has a plan of its own."""
    slots = Slots.of(level, given)
    dq, dk, dv = attention_backward(task._replace(inputs=task.inputs._replace(levels=[slots.gather(level)])))
    return dq, slots.scatter(dk, level.k), slots.scatter(dv, level.v)


def _assert_boundaries(inputs: Inputs) -> None:
    (level,) = inputs.levels
    for name, boundaries, x in (("q", level.cu_seqlens_q, inputs.q), ("k", level.cu_seqlens_k, level.k)):
        assert_boundaries(f"cu_seqlens_{name}", boundaries, x.shape[1])  # type: ignore[arg-type]


def _fake(inputs: Inputs) -> tuple[Tensor, Tensor]:
    q = inputs.q
    return q.new_empty(inputs.output_shape), q.new_empty(q.shape[:-1], dtype=accumulator_dtype(q.dtype))


def _fake_gradients(task: Backward) -> tuple[Tensor, ...]:
    q, levels = task.inputs[:2]
    return q.new_empty(q.shape, dtype=task.dq_dtype), *[x.new_empty(x.shape) for level in levels for x in level[:2]]


def _backward(saved: tuple[Inputs, tuple[Tensor, Tensor]], d_output: Tensor | None, d_lse: Tensor | None) -> tuple:
    inputs, (output, lse) = saved
    results = Results(output, lse, torch.zeros_like(output) if d_output is None else d_output, d_lse)
    dq, *d_keys = attention_backward(Backward(inputs, results, inputs.q.dtype))
    d_sink = None if inputs.sink is None else pytorch.sink_gradient(inputs.sink, *pytorch.row_terms(results))
    return dq, list(zip(d_keys[::2], d_keys[1::2], strict=True)), d_sink


def define_attention(name: str, check: Callable[[Inputs], None], assert_tables: Callable[[Inputs], None]) -> Forward:
    """`assert_tables` has the GPU check the values of the tables that lie there."""
    return define_op(
        name, check=check, cast=cast_inputs, plan=partial(_plan_forward, assert_tables=assert_tables), fake=_fake,
        save=lambda inputs, results: (inputs, results), backward=_backward, precompile=True,
    )  # fmt: skip


attention = define_attention("attention", check_inputs, _assert_boundaries)
attention_backward = define_op("attention_backward", plan=_plan_backward, fake=_fake_gradients)
# For ranks, which check their arguments once and then attend over a level at a time.
attend_unchecked = define_op("attention_across_ranks", plan=_plan_forward)
