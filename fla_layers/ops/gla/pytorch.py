"""GLA in plain PyTorch: all chunks at once, but for one loop that carries the state from chunk to chunk."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.ops.cumsum import chunk_local_cumsum
from fla_layers.ops.gla.records import (
    GATE_FLOOR,
    MILD_LOG_DECAY,
    NOTHING_PREPARED,
    Backward,
    Gradients,
    Inputs,
    Prepared,
    Results,
    Sweep,
)
from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.chunk_layout import ChunkLayout
from fla_layers.runtime.backend import accumulator_dtype


def prepare(inputs: Inputs) -> Prepared:
    layout, dtype = ChunkLayout(inputs.sequences, CHUNK_SIZE), accumulator_dtype(inputs.q.dtype)
    q, k = layout.split(inputs.q, dtype).mul_(inputs.output_scale), layout.split(inputs.k, dtype)
    decays = _Decays(inputs, layout)
    scores = torch.diag_embed(torch.linalg.vecdot(q, k))
    for q_factor, k_factor, pairs in decays.pairings():
        # Above the diagonal a product may overflow, which `pairs` alone would turn into NaN.
        scores.addcmul_(((q * q_factor) @ (k * k_factor).mT).tril_(), pairs)
    decay = decays.from_start[:, :, -1].expand(-1, -1, q.shape[-1]).contiguous()
    return Prepared(q.mul_(decays.from_start), k.mul_(decays.to_end), scores, decay)


def sweep(task: Sweep) -> tuple[Tensor | None, Tensor]:
    layout, (queries, keys, scores, decay) = ChunkLayout(task.inputs.sequences, CHUNK_SIZE), task.prepared
    x, writes = layout.split(task.x, keys.dtype), queries if task.reverse else keys
    states, final_state = _carry(writes.mT @ x, decay, task.initial, layout, task.reverse)
    if not task.keep_output:
        return None, final_state
    return layout.join(_add_product(queries @ states, scores, x), task.x.dtype), final_state


def forward(inputs: Inputs) -> Results:
    prepared = prepare(inputs)
    output, state = sweep(Sweep(inputs, list(prepared), inputs.v, inputs.initial_state, keep_output=True))
    return output, state if inputs.keep_state else None, *(prepared if inputs.keep_prepared else NOTHING_PREPARED)  # type: ignore[return-value]


def recurrent(inputs: Inputs, in_place: bool) -> tuple[Tensor, Tensor | None]:
    """`in_place` allows the final state to take the memory of the initial one."""
    if inputs.q.shape[1] != 1 or inputs.cu_seqlens is not None:
        return forward(inputs)[:2]
    dtype = accumulator_dtype(inputs.q.dtype)
    q, k, v = (x[:, 0, :, None].to(dtype) for x in (inputs.q, inputs.k, inputs.v))
    if (state := inputs.initial_state) is None:
        state = k.mT * v
    else:
        decay = inputs.g[:, 0, :, :, None].to(dtype).exp()
        state = torch.mul(state, decay, out=state if in_place else None).addcmul_(k.mT, v)
    output = (inputs.output_scale * q) @ state
    return output.view(inputs.v.shape).to(inputs.v.dtype).detach(), state if inputs.keep_state else None


def backward(task: Backward) -> Gradients:
    inputs, saved, d_output, d_state = task
    prepared = Prepared(*saved) if saved else prepare(inputs)
    layout, dtype = ChunkLayout(inputs.sequences, CHUNK_SIZE), prepared.keys.dtype
    v, d_output = layout.split(inputs.v, dtype), layout.split(d_output, dtype)
    states, _ = _carry(prepared.keys.mT @ v, prepared.decay, inputs.initial_state, layout)
    d_states, d_initial = _carry(prepared.queries.mT @ d_output, prepared.decay, d_state, layout, reverse=True)
    dv = layout.join(_add_product(prepared.keys @ d_states, prepared.scores.mT, d_output), inputs.v.dtype)
    d_prepared = Prepared(d_output @ states.mT, v @ d_states.mT, d_output @ v.mT, states.mul_(d_states).sum(-1))
    del v, d_output, states, d_states

    dq, dk, dg = _prepare_backward(inputs, layout, prepared.decay, d_prepared)
    return (
        layout.join(dq, inputs.q.dtype),
        layout.join(dk, inputs.k.dtype),
        dv,
        layout.join(dg, inputs.g.dtype),
        None if inputs.initial_state is None else d_initial,
    )


def _prepare_backward(
    inputs: Inputs, layout: ChunkLayout, decay: Tensor, d_prepared: Prepared
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dg in chunks, from the gradients of what `prepare` returns. Those are used up."""
    q, k = layout.split(inputs.q, decay.dtype).mul_(inputs.output_scale), layout.split(inputs.k, decay.dtype)
    decays = _Decays(inputs, layout)
    dq, dk = d_prepared.queries.mul_(decays.from_start), d_prepared.keys.mul_(decays.to_end)
    first_dg = (q * dq).sum(2) + decay * d_prepared.decay
    for q_factor, k_factor, pairs in decays.pairings():
        d_pairs = d_prepared.scores * pairs
        dq.addcmul_(d_pairs @ (k * k_factor), q_factor)
        dk.addcmul_(d_pairs.mT @ (q * q_factor), k_factor)
        del q_factor, k_factor, d_pairs

    # A chunk's first gate weighs every path from the incoming state. The next gate weighs the same paths, less
    # those that end in this token's query, plus those that start from its key.
    steps = torch.cat([first_dg[:, :, None], (k * dk).addcmul_(q, dq, value=-1)[:, :, :-1]], 2)
    dg = _sums(steps.sum_to_size(decays.gates.shape), CHUNK_SIZE)
    if not decays.mild:
        dg.masked_fill_(decays.gates <= GATE_FLOOR, 0)

    # A token's score with itself crosses no gate.
    d_own = d_prepared.scores.diagonal(dim1=-2, dim2=-1)[..., None]
    return dq.addcmul_(d_own, k).mul_(inputs.output_scale), dk.addcmul_(d_own, q), dg


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    total.flatten(0, 1).baddbmm_(a.flatten(0, 1), b.flatten(0, 1))
    return total


class _Decays:
    """The decays within each chunk, as [chunks, H, C, K or 1] factors that never overflow."""

    def __init__(self, inputs: Inputs, layout: ChunkLayout) -> None:
        self.gates = layout.split(inputs.g, accumulator_dtype(inputs.q.dtype)).clamp_(min=GATE_FLOOR)
        sums = _sums(self.gates, CHUNK_SIZE)
        total = sums[:, :, -1:]
        # Looking at the values would make another device wait, so there all gates count as steep.
        self.mild = total.device.type == "cpu" and bool((total > MILD_LOG_DECAY).all())
        self.to_end = (total - sums if self.mild else _sums_after(self.gates, CHUNK_SIZE)).exp_()
        self.from_start = sums.exp_()

    def pairings(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields (a, b, pairs): the decay from key j to query i is a[i] * b[j] wherever pairs[i, j] is 1.

        Each pair with j < i is 1 exactly once, and all others are 0.
        """
        rows = torch.arange(CHUNK_SIZE, device=self.gates.device)
        i, j = rows[:, None], rows[None, :]
        if self.mild:
            half = self.from_start[:, :, -1:].rsqrt()
            yield self.from_start * half, self.to_end * half, (j < i).to(half)
            return
        for level in range(CHUNK_SIZE.bit_length() - 1):
            size = 1 << level
            neighbours = (j < i) & ((i // size) ^ (j // size) == 1)
            yield _sums(self.gates, size).exp_(), _sums_after(self.gates, size).exp_(), neighbours.to(self.gates)


def _sums(x: Tensor, size: int, reverse: bool = False) -> Tensor:
    return chunk_local_cumsum(x, size, reverse, backend="torch")


def _sums_after(gates: Tensor, size: int) -> Tensor:
    """For each token, the sum of the later gates in its block. A difference of two sums would lose small gates."""
    blocks = _sums(gates, size, reverse=True).unflatten(2, (CHUNK_SIZE // size, size))
    return F.pad(blocks, (0, 0, 0, 1))[:, :, :, 1:].flatten(2, 3)


def _carry(
    updates: Tensor, decay: Tensor, initial: Tensor | None, layout: ChunkLayout, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Replaces each chunk's update [chunks, H, K, V] by the state on entry to it. Also returns the final states."""
    rows, steps = layout.sequences.rows, layout.chunks_per_row
    initial = updates.new_zeros(layout.sequences.size, *updates.shape[1:]) if initial is None else initial
    update, factor = (x.unflatten(0, (rows, steps)).unbind(1) for x in (updates, decay[..., None]))

    def advance(step: int, state: Tensor) -> Tensor:
        following = torch.addcmul(update[step], factor[step], state)
        update[step].copy_(state)
        return following

    states = initial.clone()
    for step in range(steps)[:: -1 if reverse else 1]:
        if layout.owners is None:
            states = advance(step, states)
        else:
            owner = layout.owners[step : step + 1]
            states.index_copy_(0, owner, advance(step, states.index_select(0, owner)))
    return updates, states
