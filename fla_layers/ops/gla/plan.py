"""GLA's ops. Both forms share the chunked backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.gla.checks import cast_inputs, check_in_place, check_inputs
from fla_layers.ops.gla.records import NOTHING_PREPARED, Backward, Gradients, Inputs, Prepared, Results
from fla_layers.ops.gla.tiles import operand_dtype
from fla_layers.runtime.backend import accumulator_dtype, backend_module, runs_kernels
from fla_layers.runtime.op import define_op, plan_stage
from fla_layers.runtime.sequences import placed_boundaries


def _plan(stage: str, task: Any, **options: bool) -> Callable[[Any], Any]:
    """For the function `stage` of the PyTorch path. `task` is `Inputs`, or a record that has them first."""
    inputs = task if isinstance(task, Inputs) else task.inputs
    run = plan_stage(backend_module(__package__, inputs.backend, inputs.q, inputs.v), stage, task, **options)
    return run if inputs.cu_seqlens is None else lambda task: run(_placed(task))


def _placed(task: Any) -> Any:
    if not isinstance(task, Inputs):
        return task._replace(inputs=_placed(task.inputs))
    return task._replace(cu_seqlens=placed_boundaries("cu_seqlens", task.cu_seqlens, task.q))  # type: ignore[arg-type]


def _plan_in_place(inputs: Inputs) -> Callable[[Inputs], Tensor]:
    recurrent = _plan("recurrent", inputs, in_place=True)

    def run(inputs: Any) -> Tensor:
        output, state = recurrent(inputs)
        if state is not inputs.initial_state:
            inputs.initial_state.copy_(state)
        return output

    return run


def _fake_output(inputs: Inputs) -> Tensor:
    return inputs.v.new_empty(inputs.v.shape)


def _fake_recurrent(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    shape, dtype = inputs.states_shape(inputs.sequences.size), accumulator_dtype(inputs.q.dtype)
    return _fake_output(inputs), inputs.q.new_empty(shape, dtype=dtype) if inputs.keep_state else None


def _fake_chunked(inputs: Inputs) -> Results:
    if not inputs.keep_prepared:
        return *_fake_recurrent(inputs), *NOTHING_PREPARED
    dtype = (operand_dtype if runs_kernels(inputs.backend, inputs.q, inputs.v) else accumulator_dtype)(inputs.q.dtype)
    prepared = Prepared(*[inputs.q.new_empty(shape, dtype=kind) for shape, kind in Prepared.layouts(inputs, dtype)])
    return *_fake_recurrent(inputs), *prepared


def _fake_gradients(task: Backward) -> Gradients:
    return tuple([None if x is None else x.new_empty(x.shape) for x in task.inputs[:5]])  # type: ignore[return-value]


def _save(inputs: Inputs, results: tuple[Any, ...]) -> tuple[Inputs, list[Tensor]]:
    return inputs, list(results[2:]) if inputs.keep_prepared else []


def _backward(
    saved: tuple[Inputs, list[Tensor]], d_output: Tensor | None, d_state: Tensor | None, *_: None
) -> Gradients:
    inputs, prepared = saved
    d_output = torch.zeros_like(inputs.v) if d_output is None else d_output
    return gla_backward(Backward(inputs, prepared, d_output, d_state if inputs.keep_state else None))


_define_form = partial(define_op, check=check_inputs, cast=cast_inputs, save=_save, backward=_backward)
chunk_gla = _define_form("chunk_gla", plan=partial(_plan, "forward"), fake=_fake_chunked)
recurrent_gla = _define_form("recurrent_gla", plan=partial(_plan, "recurrent", in_place=False), fake=_fake_recurrent)
recurrent_gla_in_place = define_op(
    "recurrent_gla_in_place", check=check_in_place, cast=cast_inputs, plan=_plan_in_place, fake=_fake_output,
    mutates=("initial_state",),
)  # fmt: skip
gla_backward = define_op("gla_backward", plan=partial(_plan, "backward"), fake=_fake_gradients)
# The two stages of the forward pass, between which ranks exchange their states.
prepare = define_op("gla_prepare", plan=partial(_plan, "prepare"))
sweep = define_op("gla_sweep", plan=partial(_plan, "sweep"))
