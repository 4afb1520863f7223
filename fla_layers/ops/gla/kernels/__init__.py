"""GLA in Triton. Each `bind_x` plans for a layout, and returns a function like `x` of the PyTorch path."""

from collections.abc import Callable

from torch import Tensor

from fla_layers.ops.gla.kernels.gradients import bind_gradients
from fla_layers.ops.gla.kernels.hopper import bind_single_pass
from fla_layers.ops.gla.kernels.prepare import bind_prepare
from fla_layers.ops.gla.kernels.sweep import bind_pass
from fla_layers.ops.gla.tiles import choose_single_pass
from fla_layers.ops.recurrence.records import Backward, Gradients, Inputs, Results, Sweep
from fla_layers.ops.recurrence.recurrent import bind_recurrent
from fla_layers.runtime.gpu import gpu_info

__all__ = ["bind_backward", "bind_forward", "bind_prepare", "bind_recurrent", "bind_sweep"]


def bind_forward(inputs: Inputs) -> Callable[[Inputs], Results]:
    if not inputs.keep_prepared and (tile := choose_single_pass(inputs, gpu_info(inputs.q.device))):
        return bind_single_pass(inputs, tile)
    prepare, sweep = bind_prepare(inputs), bind_pass(inputs, keep_output=True, keep_final=inputs.keep_state)

    def forward(inputs: Inputs) -> Results:
        prepared = prepare(inputs)
        output, _, state = sweep(prepared, inputs.v, inputs.initial_state, inputs.cu_seqlens)
        return output, state, *(prepared if inputs.keep_prepared else ())

    return forward


def bind_sweep(task: Sweep) -> Callable[[Sweep], tuple[Tensor | None, Tensor | None]]:
    sweep = bind_pass(task.inputs, task.reverse, keep_output=task.keep_output, keep_final=not task.keep_output)
    return lambda task: sweep(task.prepared, task.x, task.initial, task.inputs.cu_seqlens)[::2]


def bind_backward(task: Backward) -> Callable[[Backward], Gradients]:
    inputs = task.inputs
    prepare, gradients = bind_prepare(inputs), bind_gradients(inputs)
    # Sweeping again is cheap, and saves holding a state per chunk between the two passes.
    sweep = bind_pass(inputs, keep_states=True)
    sweep_back = bind_pass(
        inputs, True, keep_output=True, keep_states=True, keep_final=inputs.initial_state is not None
    )

    def backward(task: Backward) -> Gradients:
        inputs, saved, d_output, d_state = task
        prepared = saved or list(prepare(inputs))
        _, states, _ = sweep(prepared, inputs.v, inputs.initial_state, inputs.cu_seqlens)
        dv, d_states, d_initial = sweep_back(prepared, d_output, d_state, inputs.cu_seqlens)
        prepared.clear()
        dq, dk, dg = gradients(inputs, d_output, states, d_states)
        return dq, dk, dv, dg, None, d_initial

    return backward
