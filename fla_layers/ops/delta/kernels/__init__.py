"""The delta rule and one gate a head in Triton. Each `bind_x` returns a function like `x` of the PyTorch path."""

from collections.abc import Callable

from torch import Tensor

from fla_layers.ops.delta.kernels import hopper
from fla_layers.ops.delta.kernels.channel_prepare import channel_prepare_kernel
from fla_layers.ops.delta.kernels.gradients import bind_gradients
from fla_layers.ops.delta.kernels.prepare import head_prepare_kernel
from fla_layers.ops.delta.kernels.sweep import bind_pass
from fla_layers.ops.delta.records import Prepared
from fla_layers.ops.delta.tiles import choose_tiles
from fla_layers.ops.recurrence.access import head_layouts, with_tma
from fla_layers.ops.recurrence.launches import chunk_launch
from fla_layers.ops.recurrence.records import Backward, Gradients, Inputs, Results, Sweep
from fla_layers.ops.recurrence.recurrent import bind_recurrent
from fla_layers.runtime.launch import allocator

__all__ = ["bind_backward", "bind_forward", "bind_prepare", "bind_recurrent", "bind_sweep"]


def bind_prepare(inputs: Inputs) -> Callable[[Inputs], tuple[Tensor, ...]]:
    tile, layouts = choose_tiles(inputs).prepare, Prepared.layouts(inputs)
    buffers, (chunks, heads, *_) = [allocator(*layout, inputs.q.device) for layout in layouts], layouts[0][0]
    if tile.gluon:
        run = hopper.bind_prepare(inputs, tile)
    else:
        launch = chunk_launch(
            channel_prepare_kernel if inputs.g.shape[3] > 1 else head_prepare_kernel, chunks * heads, inputs, tile,
            scale=inputs.output_scale, QKV=head_layouts(inputs), NORMALIZE=inputs.normalize,
        )  # fmt: skip
        shapes = [(tile.keys, x.shape[2]) for x in (inputs.q, inputs.k, inputs.g)]
        run = with_tma(launch, dict(enumerate(shapes)) if tile.use_tma else {})
    absent = (None, None) if inputs.beta is None else ()

    def prepare(inputs: Inputs) -> tuple[Tensor, ...]:
        prepared = tuple([new() for new in buffers])
        run(inputs.q, inputs.k, inputs.g, inputs.beta, inputs.cu_seqlens, *prepared, *absent)
        return prepared

    return prepare


def bind_forward(inputs: Inputs) -> Callable[[Inputs], Results]:
    prepare, sweep = bind_prepare(inputs), bind_pass(inputs, keep_output=True, keep_final=inputs.keep_state)

    def forward(inputs: Inputs) -> Results:
        prepared = prepare(inputs)
        output, _, state, _ = sweep(inputs, prepared, inputs.v, inputs.initial_state)
        return output, state, *(prepared if inputs.keep_prepared else ())

    return forward


def bind_sweep(task: Sweep) -> Callable[[Sweep], tuple[Tensor | None, Tensor | None]]:
    sweep = bind_pass(task.inputs, task.reverse, keep_output=task.keep_output, keep_final=not task.keep_output)
    return lambda task: sweep(*task[:4])[::2]


def bind_backward(task: Backward) -> Callable[[Backward], Gradients]:
    inputs = task.inputs
    prepare, gradients, sweep = bind_prepare(inputs), bind_gradients(inputs), bind_pass(inputs, keep_states=True)
    sweep_back = bind_pass(
        inputs, True, keep_output=True, keep_states=True, keep_final=inputs.initial_state is not None
    )

    def backward(task: Backward) -> Gradients:
        inputs, saved, d_output, d_state = task
        prepared = saved or list(prepare(inputs))
        errors, states, _, transitions = sweep(inputs, prepared, inputs.v, inputs.initial_state)
        dv, d_states, d_initial = sweep_back(inputs, prepared, d_output, d_state, transitions)[:3]
        factors, swept = prepared[0], [errors, d_output, dv, states, d_states]
        prepared.clear()
        del errors, states, d_states, transitions
        dq, dk, dg, d_beta = gradients(inputs, factors, swept)
        return dq, dk, dv.to(dq.dtype), dg, d_beta, d_initial

    return backward
