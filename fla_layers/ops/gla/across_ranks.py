"""GLA over a sequence of which each rank holds a slice.

A slice turns the state before it into `decay * state + written`. Each rank finds its own pair without knowing that
state, and one all-gather later, every rank can fold the pairs before it. The state's gradient runs the other way,
through the same decays.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.ops.gla import plan
from fla_layers.ops.gla.checks import cast_inputs, check_inputs
from fla_layers.ops.gla.records import Backward, Inputs, Sweep
from fla_layers.runtime.backend import Backend, check_backend
from fla_layers.runtime.collectives import all_gather, not_compiled
from fla_layers.runtime.derivatives import first_order_only, refuse_transforms


@not_compiled
def gla_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, cu_seqlens: Tensor | None, group: ProcessGroup, backend: Backend
) -> Tensor:
    """`chunk_gla` of this rank's slice, whose first sequence, empty or not, continues the rank before's last."""
    check_backend(backend)
    check_inputs(inputs := Inputs(q, k, v, g, None, cu_seqlens, None, backend))
    tensors = cast_inputs(inputs)[:4]
    refuse_transforms("gla_across_ranks", *tensors)
    return _AcrossRanks.apply(*tensors, inputs[4:], group)


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, options: tuple, group: ProcessGroup) -> Tensor:
        inputs = Inputs(q, k, v, g, *options)
        prepared, rows = list(plan.prepare(inputs)), len(q)
        written = plan.sweep(Sweep(inputs, prepared, v, None))[1][-rows:]
        pairs = all_gather(torch.cat([written, _total_decay(inputs, prepared[3])], 3), group)
        decays = pairs[..., -1:].clone()
        initial = _fold(pairs[..., :-1], decays, range(group.rank()))
        ctx.save_for_backward(q, k, v, g, initial, decays, *prepared)
        ctx.options, ctx.group = options, group
        initial = _among_zeros(initial, after=inputs.sequences.size - rows)
        return plan.sweep(Sweep(inputs, prepared, v, initial, keep_output=True))[0]

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = partial(_gradients, saved, d_output.contiguous(), ctx.options, ctx.group)
        return *first_order_only("gla_across_ranks", gradients, d_output, *saved), None, None


def _gradients(saved: tuple[Tensor, ...], d_output: Tensor, options: tuple, group: ProcessGroup) -> tuple[Tensor, ...]:
    q, k, v, g, initial, decays, *prepared = saved
    inputs = Inputs(q, k, v, g, *options)
    rows, others = len(q), inputs.sequences.size - len(q)
    written = all_gather(plan.sweep(Sweep(inputs, prepared, d_output, None, reverse=True))[1][:rows], group)
    d_final = _among_zeros(_fold(written, decays, range(group.size() - 1, group.rank(), -1)), before=others)
    inputs = inputs._replace(initial_state=_among_zeros(initial, after=others))
    return plan.gla_backward(Backward(inputs, prepared, d_output, d_final))[:4]


def _total_decay(inputs: Inputs, decay: Tensor) -> Tensor:
    """[rows, H, K, 1], from each chunk's. No state gets past the start of a document."""
    rows = inputs.sequences.rows
    total = decay.unflatten(0, (rows, len(decay) // max(rows, 1))).prod(1)[..., None]
    return total if inputs.sequences.size == rows else total.zero_()


def _fold(written: Tensor, decays: Tensor, ranks: range) -> Tensor:
    state = written.new_zeros(written.shape[1:])
    for rank in ranks:
        state = torch.addcmul(written[rank], decays[rank], state)
    return state


def _among_zeros(states: Tensor, before: int = 0, after: int = 0) -> Tensor:
    return F.pad(states, (0, 0, 0, 0, 0, 0, before, after))
