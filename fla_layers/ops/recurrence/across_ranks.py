"""A recurrence over a sequence of which each rank holds a slice.

A slice turns the state before it into `transition @ state + written`. Each rank finds its own pair without knowing
that state, and one all-gather later, every rank can fold the pairs before it. The state's gradient runs the other way,
through the transposed transitions. Without the delta rule they are diagonal, and only that column is sent.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.ops.recurrence.plan import Recurrence
from fla_layers.ops.recurrence.records import Backward, Inputs, Sweep
from fla_layers.runtime.backend import accumulator_dtype, check_backend
from fla_layers.runtime.collectives import all_gather, not_compiled
from fla_layers.runtime.derivatives import first_order_only, refuse_transforms


@not_compiled
def across_ranks(recurrence: Recurrence, arguments: tuple, group: ProcessGroup) -> Tensor:
    """The output for this rank's slice, whose first sequence, empty or not, continues the rank before's last."""
    inputs = Inputs(*arguments)
    check_backend(inputs.backend)
    recurrence.check(inputs)
    tensors = recurrence.cast(inputs)[:5]
    refuse_transforms(f"{recurrence.name}_across_ranks", *[x for x in tensors if x is not None])
    return _AcrossRanks.apply((recurrence, inputs[5:], group), *tensors)


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, *tensors: Any) -> Tensor:
        ctx.call = recurrence, options, group = call
        inputs = Inputs(*tensors, *options)
        prepared, (rows, _, _, value_size) = list(recurrence.prepare(inputs)), inputs.v.shape
        written = recurrence.sweep(Sweep(inputs, prepared, inputs.v, None))[1][-rows:]
        pairs = all_gather(torch.cat([written, _transition(recurrence, inputs, prepared)], 3), group)
        transitions = pairs[..., value_size:].clone()
        initial = _fold(pairs[..., :value_size], transitions, range(group.rank()))
        ctx.save_for_backward(*tensors, initial, transitions, *prepared)
        initial = _among_zeros(initial, after=inputs.sequences.size - rows)
        return recurrence.sweep(Sweep(inputs, prepared, inputs.v, initial, keep_output=True))[0]

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = partial(_gradients, saved, d_output.contiguous(), *ctx.call)
        return None, *first_order_only(f"{ctx.call[0].name}_across_ranks", gradients, d_output, *saved)


def _gradients(
    saved: tuple[Any, ...], d_output: Tensor, recurrence: Recurrence, options: tuple, group: ProcessGroup
) -> tuple[Tensor | None, ...]:
    inputs, (initial, transitions, *prepared) = Inputs(*saved[:5], *options), saved[5:]
    rows, others = len(d_output), inputs.sequences.size - len(d_output)
    written = all_gather(recurrence.sweep(Sweep(inputs, prepared, d_output, None, reverse=True))[1][:rows], group)
    later = range(group.size() - 1, group.rank(), -1)
    d_final = _among_zeros(_fold(written, transitions if inputs.beta is None else transitions.mT, later), before=others)
    inputs = inputs._replace(initial_state=_among_zeros(initial, after=others))
    return recurrence.backward(Backward(inputs, prepared, d_output, d_final))[:5]


def _transition(recurrence: Recurrence, inputs: Inputs, prepared: list[Tensor]) -> Tensor:
    """[rows, HV, K, K or 1]. No state gets past the start of a document."""
    rows, heads, key_size, _ = inputs.states_shape(len(inputs.v))
    dtype, shape = accumulator_dtype(inputs.q.dtype), (rows, heads, key_size, 1 if inputs.beta is None else key_size)
    if inputs.sequences.size != rows:
        return inputs.q.new_zeros(shape, dtype=dtype)
    if inputs.beta is None:
        return inputs.g.sum(1, dtype=dtype).exp()[..., None].expand(shape)
    # It is what becomes of the identity where all values are zero.
    zeros = inputs.v.new_zeros(*inputs.v.shape[:3], key_size)
    identity = torch.eye(key_size, dtype=dtype, device=zeros.device).expand(shape)
    return recurrence.sweep(Sweep(inputs._replace(v=zeros), prepared, zeros, identity))[1]


def _fold(written: Tensor, transitions: Tensor, ranks: range) -> Tensor:
    state = written.new_zeros(written.shape[1:])
    with torch.autocast(state.device.type, enabled=False):
        for rank in ranks:
            transition = transitions[rank]
            state = written[rank] + (transition * state if transition.shape[-1] == 1 else transition @ state)
    return state


def _among_zeros(states: Tensor, before: int = 0, after: int = 0) -> Tensor:
    return F.pad(states, (0, 0, 0, 0, 0, 0, before, after))
