"""GLA in plain PyTorch: all chunks at once, but for one loop that carries the state from chunk to chunk."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.ops._common.backend import accumulator_dtype
from fla_layers.ops._common.chunked import ChunkLayout
from fla_layers.ops.cumsum import chunk_local_cumsum
from fla_layers.ops.gla.records import CHUNK_SIZE, GATE_FLOOR, MILD_LOG_DECAY, Gradients, Inputs, Prepared

operand_dtype = accumulator_dtype


def prepare(inputs: Inputs) -> Prepared:
    layout, dtype = ChunkLayout(inputs.sequences, CHUNK_SIZE), operand_dtype(inputs.q.dtype)
    q, k = layout.split(inputs.q, dtype).mul_(inputs.scale), layout.split(inputs.k, dtype)
    decays = _Decays(inputs, layout)
    scores = q.new_zeros(*q.shape[:-1], CHUNK_SIZE)
    for q_factor, k_factor, pairs in decays.pairings():
        torch.where(pairs, (q * q_factor) @ (k * k_factor).mT, scores, out=scores)
    scores.diagonal(dim1=-2, dim2=-1).copy_(torch.linalg.vecdot(q, k))
    decay = decays.from_start[:, :, -1].expand(-1, -1, q.shape[-1]).contiguous()
    return Prepared(q.mul_(decays.from_start), k.mul_(decays.to_end), scores, decay)


def forward(inputs: Inputs, prepared: Prepared, keep_state: bool) -> tuple[Tensor, Tensor | None]:
    layout = ChunkLayout(inputs.sequences, CHUNK_SIZE)
    v = layout.split(inputs.v, prepared.keys.dtype)
    states, final_state = _carry(prepared.keys.mT @ v, prepared.decay, inputs.initial_state, layout)
    output = (prepared.queries @ states).add_(prepared.scores @ v)
    return layout.join(output, inputs.v.dtype), final_state if keep_state else None


def recurrent(inputs: Inputs, keep_state: bool) -> tuple[Tensor, Tensor | None]:
    if inputs.sequences.length != 1 or inputs.sequences.boundaries is not None:
        return forward(inputs, prepare(inputs), keep_state)
    dtype = operand_dtype(inputs.q.dtype)
    q, k, v = (x[:, 0, :, None].to(dtype) for x in (inputs.q, inputs.k, inputs.v))
    state = k.mT * v
    if inputs.initial_state is not None:
        state.addcmul_(inputs.g[:, 0, :, :, None].to(dtype).exp(), inputs.initial_state)
    output = (inputs.scale * q) @ state
    return output.view(inputs.v.shape).to(inputs.v.dtype), state if keep_state else None


def backward(inputs: Inputs, prepared: Prepared, d_output: Tensor, d_state: Tensor | None) -> Gradients:
    layout, dtype = ChunkLayout(inputs.sequences, CHUNK_SIZE), prepared.keys.dtype
    q, k, v, d_output = (layout.split(x, dtype) for x in (inputs.q, inputs.k, inputs.v, d_output))
    q.mul_(inputs.scale)
    states, _ = _carry(prepared.keys.mT @ v, prepared.decay, inputs.initial_state, layout)
    d_states, d_initial = _carry(prepared.queries.mT @ d_output, prepared.decay, d_state, layout, reverse=True)
    dv = (prepared.keys @ d_states).add_(prepared.scores.mT @ d_output)

    decays = _Decays(inputs, layout)
    d_scores = d_output @ v.mT
    dq = (d_output @ states.mT).mul_(decays.from_start)
    dk = (v @ d_states.mT).mul_(decays.to_end)
    first_dg = (q * dq).sum(2) + prepared.decay * torch.linalg.vecdot(states, d_states)
    for q_factor, k_factor, pairs in decays.pairings():
        d_pairs = torch.where(pairs, d_scores, 0)
        dq.addcmul_(d_pairs @ (k * k_factor), q_factor)
        dk.addcmul_(d_pairs.mT @ (q * q_factor), k_factor)

    # A chunk's first gate weighs every path from the incoming state. The next gate weighs the same paths, less
    # those that end in this token's query, plus those that start from its key.
    steps = (k * dk).addcmul_(q, dq, value=-1)
    dg = _sums(torch.cat([first_dg[:, :, None], steps[:, :, :-1]], 2).sum_to_size(decays.gates.shape), CHUNK_SIZE)
    if not decays.mild:
        dg.masked_fill_(decays.gates <= GATE_FLOOR, 0)

    # A token's score with itself crosses no gate.
    d_own = d_scores.diagonal(dim1=-2, dim2=-1)[..., None]
    dq.addcmul_(d_own, k).mul_(inputs.scale)
    dk.addcmul_(d_own, q)
    return Gradients(
        layout.join(dq, inputs.q.dtype),
        layout.join(dk, inputs.k.dtype),
        layout.join(dv, inputs.v.dtype),
        layout.join(dg, inputs.g.dtype),
        None if inputs.initial_state is None else d_initial,
    )


class _Decays:
    """The decays within each chunk, as [chunks, H, C, K or 1] factors that never overflow."""

    def __init__(self, inputs: Inputs, layout: ChunkLayout) -> None:
        self.gates = layout.split(inputs.g, operand_dtype(inputs.q.dtype)).clamp_(min=GATE_FLOOR)
        sums = _sums(self.gates, CHUNK_SIZE)
        total = sums[:, :, -1:]
        # Looking at the values would make another device wait, so there all gates count as steep.
        self.mild = total.device.type == "cpu" and bool((total > MILD_LOG_DECAY).all())
        self.from_start = sums.exp()
        self.to_end = (total - sums if self.mild else _sums_after(self.gates, CHUNK_SIZE)).exp_()

    def pairings(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields (a, b, pairs): the decay from key j to query i is a[i] * b[j] wherever pairs[i, j] is set.

        Each pair with j < i is set exactly once.
        """
        rows = torch.arange(CHUNK_SIZE, device=self.gates.device)
        i, j = rows[:, None], rows[None, :]
        if self.mild:
            half = self.from_start[:, :, -1:].rsqrt()
            yield self.from_start * half, self.to_end * half, j < i
            return
        for level in range(CHUNK_SIZE.bit_length() - 1):
            size = 1 << level
            neighbours = (j < i) & ((i // size) ^ (j // size) == 1)
            yield _sums(self.gates, size).exp_(), _sums_after(self.gates, size).exp_(), neighbours


def _sums(x: Tensor, size: int, reverse: bool = False) -> Tensor:
    return chunk_local_cumsum(x, size, reverse, backend="torch")


def _sums_after(gates: Tensor, size: int) -> Tensor:
    """For each token, the sum of the later gates in its block. A difference of two sums would lose small gates."""
    blocks = _sums(gates, size, reverse=True).unflatten(2, (CHUNK_SIZE // size, size))
    return F.pad(blocks, (0, 0, 0, 1))[:, :, :, 1:].flatten(2, 3)


def _carry(
    updates: Tensor, decay: Tensor, initial: Tensor | None, layout: ChunkLayout, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the state on entry to each chunk and after each sequence. `updates` [chunks, H, K, V] is used up."""
    rows, steps, shape = layout.sequences.rows, layout.chunks_per_row, updates.shape[1:]
    initial = updates.new_zeros(layout.sequences.size, *shape) if initial is None else initial
    entries = torch.empty_like(updates)
    entry, update, factor = (x.unflatten(0, (rows, steps)).unbind(1) for x in (entries, updates, decay[..., None]))
    order = range(steps)[:: -1 if reverse else 1]

    if layout.first_chunks is None:
        state = initial
        for step in order:
            state = update[step].addcmul_(factor[step], entry[step].copy_(state))
        return entries, state.clone()

    first, last = layout.first_chunks[:-1], layout.first_chunks[1:] - 1
    first, last = (last, first) if reverse else (first, last)
    opens = first.new_zeros(steps, dtype=torch.bool).index_fill_(0, first, True)
    entries.index_copy_(0, first, initial)
    state = initial[:1]
    for step in order:
        torch.where(opens[step], entry[step], state, out=entry[step])
        state = update[step].addcmul_(factor[step], entry[step])
    return entries, updates.index_select(0, last)
