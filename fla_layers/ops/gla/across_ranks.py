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

from fla_layers.ops.gla.api import checked_arguments
from fla_layers.ops.gla.autograd import running
from fla_layers.ops.gla.records import Inputs, Prepared
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.collectives import all_gather, not_compiled
from fla_layers.runtime.derivatives import first_order_only, refuse_transforms


@not_compiled
def gla_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, cu_seqlens: Tensor | None, group: ProcessGroup, backend: Backend
) -> Tensor:
    """`chunk_gla` of this rank's slice, whose first sequence, empty or not, continues the rank before's last."""
    q, k, v, g, _, cu_seqlens, scale, _ = checked_arguments(q, k, v, g, None, None, cu_seqlens, backend)
    refuse_transforms("gla_across_ranks", q, k, v, g)
    return _AcrossRanks.apply(q, k, v, g, (cu_seqlens, scale, backend), group)


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, options: tuple, group: ProcessGroup) -> Tensor:
        with running(q, k, v, g, None, *options) as (path, inputs):
            prepared, rows = path.prepare(inputs), len(q)
            written = path.last_states(inputs, prepared, inputs.v)[-rows:]
            pairs = all_gather(torch.cat([written, _total_decay(inputs, prepared)], 3), group)
            decays = pairs[..., -1:].clone()
            initial = _fold(pairs[..., :-1], decays, range(group.rank()))
            output, _ = path.forward(_starting_from(initial, inputs), prepared, keep_state=False)
        ctx.save_for_backward(q, k, v, g, initial, decays, *prepared)
        ctx.options, ctx.group = options, group
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = partial(_gradients, saved, d_output.contiguous(), ctx.options, ctx.group)
        return *first_order_only("gla_across_ranks", gradients, d_output, *saved), None, None


def _gradients(saved: tuple[Tensor, ...], d_output: Tensor, options: tuple, group: ProcessGroup) -> tuple[Tensor, ...]:
    q, k, v, g, initial, decays = saved[:6]
    prepared, rows = Prepared(*saved[6:]), len(q)
    with running(q, k, v, g, None, *options) as (path, inputs):
        written = all_gather(path.last_states(inputs, prepared, d_output, reverse=True)[:rows], group)
        d_final = _fold(written, decays, range(group.size() - 1, group.rank(), -1))
        d_final = _among_zeros(d_final, before=inputs.sequences.size - rows)
        return path.backward(_starting_from(initial, inputs), prepared, d_output, d_final)[:4]


def _total_decay(inputs: Inputs, prepared: Prepared) -> Tensor:
    """[rows, H, K, 1]. No state gets past the start of a document."""
    rows, decay = inputs.sequences.rows, prepared.decay
    total = decay.unflatten(0, (rows, len(decay) // max(rows, 1))).prod(1)[..., None]
    return total if inputs.sequences.size == rows else total.zero_()


def _fold(written: Tensor, decays: Tensor, ranks: range) -> Tensor:
    state = written.new_zeros(written.shape[1:])
    for rank in ranks:
        state = torch.addcmul(written[rank], decays[rank], state)
    return state


def _starting_from(initial: Tensor, inputs: Inputs) -> Inputs:
    return inputs._replace(initial_state=_among_zeros(initial, after=inputs.sequences.size - len(initial)))


def _among_zeros(states: Tensor, before: int = 0, after: int = 0) -> Tensor:
    return F.pad(states, (0, 0, 0, 0, 0, 0, before, after))
