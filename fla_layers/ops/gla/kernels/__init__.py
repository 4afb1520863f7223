"""GLA in Triton, with the same functions as the PyTorch path."""

from torch import Tensor

from fla_layers.ops.gla.kernels.gradients import chunk_gradients
from fla_layers.ops.gla.kernels.plan import operand_dtype
from fla_layers.ops.gla.kernels.prepare import prepare
from fla_layers.ops.gla.kernels.recurrent import recurrent
from fla_layers.ops.gla.kernels.single_pass import single_pass
from fla_layers.ops.gla.kernels.sweep import sweep
from fla_layers.ops.gla.records import Gradients, Inputs, Prepared
from fla_layers.ops.gla.tiles import choose_single_pass
from fla_layers.runtime.gpu import gpu_info

__all__ = ["backward", "forward", "infer", "last_states", "operand_dtype", "prepare", "recurrent"]


def forward(inputs: Inputs, prepared: Prepared, keep_state: bool) -> tuple[Tensor, Tensor | None]:
    output, _, final_state = sweep(inputs, prepared, inputs.v, inputs.initial_state, keep_final=keep_state)
    return output, final_state


def infer(inputs: Inputs, keep_state: bool) -> tuple[Tensor, Tensor | None]:
    """The forward pass, where no backward pass follows."""
    tile = choose_single_pass(inputs, gpu_info(inputs.q.device))
    return forward(inputs, prepare(inputs), keep_state) if tile is None else single_pass(inputs, tile, keep_state)


def last_states(inputs: Inputs, prepared: Prepared, x: Tensor, reverse: bool = False) -> Tensor | None:
    return sweep(inputs, prepared, x, None, reverse=reverse, keep_output=False, keep_final=True)[2]


def backward(inputs: Inputs, prepared: Prepared, d_output: Tensor, d_state: Tensor | None) -> Gradients:
    # Sweeping again is cheap, and saves holding a state per chunk between the two passes.
    _, states, _ = sweep(inputs, prepared, inputs.v, inputs.initial_state, keep_output=False, keep_states=True)
    dv, d_states, d_initial = sweep(
        inputs, prepared, d_output, d_state, reverse=True, keep_states=True, keep_final=inputs.initial_state is not None
    )
    del prepared  # where this was the last reference, the gradients take its place in memory
    dq, dk, dg = chunk_gradients(inputs, d_output, states, d_states)
    return Gradients(dq, dk, dv, dg, d_initial)
