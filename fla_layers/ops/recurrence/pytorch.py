"""Every recurrence in plain PyTorch: all chunks at once, but for one loop that carries the state from chunk to chunk.

Within a chunk, the delta rule is GLA with beta * k for keys and its errors for values. The errors are
`solve @ v + recall @ state`. docs/kernels.md and docs/delta-kernels.md have the maths.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.chunk_layout import ChunkLayout
from fla_layers.ops.recurrence.decays import Decays
from fla_layers.ops.recurrence.records import NORM_EPS, Backward, Gradients, Inputs, Layouts, Results, Sweep
from fla_layers.runtime.backend import accumulator_dtype


class Prepared(NamedTuple):
    """Each chunk with its gates folded in, padded with zeros. Only the delta rule has the last two."""

    queries: Tensor  # [chunks, HV, C, K], scaled and decayed from the start of the chunk
    keys: Tensor  # [chunks, HV, C, K], decayed to the end of the chunk
    scores: Tensor  # [chunks, HV, C, C], causal attention within the chunk
    decay: Tensor  # [chunks, HV, K], of the state across the chunk
    solve: Any = None  # [chunks, HV, C, C]
    recall: Any = None  # [chunks, HV, C, K]


def layouts(inputs: Inputs) -> Layouts:
    """What the backward pass reuses: nothing where that would be several times as large as q and k."""
    if inputs.beta is not None or inputs.group_size > 1:
        return []
    cells, key_size = (inputs.sequences.chunk_count(CHUNK_SIZE), inputs.v.shape[2]), inputs.q.shape[3]
    shapes = [(CHUNK_SIZE, key_size), (CHUNK_SIZE, key_size), (CHUNK_SIZE, CHUNK_SIZE), (key_size,)]
    return [((*cells, *shape), accumulator_dtype(inputs.q.dtype)) for shape in shapes]


def prepare(inputs: Inputs) -> tuple[Tensor, ...]:
    q, k, beta, decays = _in_chunks(inputs, ChunkLayout(inputs.sequences, CHUNK_SIZE))
    writers = k if beta is None else k * beta
    scores = torch.diag_embed(torch.linalg.vecdot(q, writers))
    overlaps = None if beta is None else torch.zeros_like(scores)
    for read_factor, write_factor, pairs in decays.pairings():
        decayed = (writers * write_factor).mT
        # Above the diagonal a product may overflow, which `pairs` alone would turn into NaN.
        scores.addcmul_(((q * read_factor) @ decayed).tril_(), pairs)
        if overlaps is not None:
            overlaps.addcmul_(((k * read_factor) @ decayed).tril_(), pairs)
    decay = decays.from_start[:, :, -1].expand(-1, -1, q.shape[-1]).contiguous()
    prepared = q.mul_(decays.from_start), writers.mul_(decays.to_end), scores, decay
    if overlaps is None:
        return prepared
    identity = torch.eye(CHUNK_SIZE, dtype=k.dtype, device=k.device).expand_as(overlaps)
    solve = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    return *prepared, solve, (solve @ k.mul_(decays.from_start)).neg_()


def sweep(task: Sweep) -> tuple[Tensor | None, Tensor]:
    layout, prepared = ChunkLayout(task.inputs.sequences, CHUNK_SIZE), Prepared(*task.prepared)
    x = layout.split(task.x, prepared.keys.dtype)
    values, states, final_state = (_sweep_back if task.reverse else _sweep_on)(prepared, x, task.initial, layout)
    if not task.keep_output:
        return None, final_state
    return layout.join(_add_product(prepared.queries @ states, prepared.scores, values), task.x.dtype), final_state


def forward(inputs: Inputs) -> Results:
    prepared = prepare(inputs)
    output, state = sweep(Sweep(inputs, list(prepared), inputs.v, inputs.initial_state, keep_output=True))
    return output, state if inputs.keep_state else None, *(prepared if inputs.keep_prepared and layouts(inputs) else ())


def recurrent(inputs: Inputs, in_place: bool) -> tuple[Tensor, Tensor | None]:
    """`in_place` allows the final state to take the memory of the initial one."""
    if inputs.q.shape[1] != 1 or inputs.cu_seqlens is not None:
        return forward(inputs)[:2]  # type: ignore[return-value]
    dtype = accumulator_dtype(inputs.q.dtype)
    q, k, v = (x[:, 0, :, None].to(dtype) for x in (inputs.q, inputs.k, inputs.v))
    q, k = _for_value_heads(q, inputs), _for_value_heads(k, inputs)
    if (state := inputs.initial_state) is not None:
        state = torch.mul(state, inputs.g[:, 0, :, :, None].to(dtype).exp(), out=state if in_place else None)
    if inputs.beta is not None:
        v = inputs.beta[:, 0, :, None, None].to(dtype) * (v if state is None else v - k @ state)
    state = k.mT * v if state is None else state.addcmul_(k.mT, v)
    output = (inputs.output_scale * q) @ state
    return output.view(inputs.v.shape).to(inputs.v.dtype).detach(), state if inputs.keep_state else None


def backward(task: Backward) -> Gradients:
    inputs, saved, d_output, d_state = task
    prepared = Prepared(*(saved or prepare(inputs)))
    layout, dtype = ChunkLayout(inputs.sequences, CHUNK_SIZE), prepared.keys.dtype
    d_output = layout.split(d_output, dtype)
    values, states, _ = _sweep_on(prepared, layout.split(inputs.v, dtype), inputs.initial_state, layout)
    dv, d_states, d_initial = _sweep_back(prepared, d_output, d_state, layout)
    d_recall: tuple[Tensor, ...] = ()
    if prepared.solve is None:
        dv = _add_product(prepared.keys @ d_states, prepared.scores.mT, d_output)
    else:
        dv = prepared.solve.mT @ dv
        d_recall = (dv @ values.mT).neg_(), (dv @ states.mT).neg_()
    d_prepared = Prepared(
        d_output @ states.mT, values @ d_states.mT, d_output @ values.mT, states.mul_(d_states).sum(-1), *d_recall
    )
    dv, decay = layout.join(dv, inputs.v.dtype), prepared.decay
    del prepared, values, d_output, states, d_states

    dq, dk, dg, d_beta = _prepare_backward(inputs, layout, decay, d_prepared)
    return (
        layout.join(_for_key_heads(dq, inputs.q, inputs, layout), inputs.q.dtype),
        layout.join(_for_key_heads(dk, inputs.k, inputs, layout), inputs.k.dtype),
        dv,
        layout.join(dg, inputs.g.dtype),
        None if inputs.beta is None else layout.join(d_beta, inputs.beta.dtype)[..., 0].detach(),
        None if inputs.initial_state is None else d_initial,
    )


def _prepare_backward(
    inputs: Inputs, layout: ChunkLayout, decay: Tensor, d_prepared: Prepared
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """The gradients of what `_in_chunks` returns. It uses up `d_prepared`.

    There, the last two fields are the gradients of the keys' overlaps and of the keys that read the state.
    """
    q, k, beta, decays = _in_chunks(inputs, layout)
    writers, d_writers = k if beta is None else k * beta, d_prepared.keys.mul_(decays.to_end)
    dq = d_prepared.queries.mul_(decays.from_start)
    readers = [(q, dq, d_prepared.scores)]
    if beta is not None:
        readers.append((k, d_prepared.recall.mul_(decays.from_start), d_prepared.solve))
    first_dg = sum(((x * dx).sum(2) for x, dx, _ in readers), decay * d_prepared.decay)
    for read_factor, write_factor, pairs in decays.pairings():
        for x, dx, d_scores in readers:
            d_pairs = d_scores * pairs
            dx.addcmul_(d_pairs @ (writers * write_factor), read_factor)
            d_writers.addcmul_(d_pairs.mT @ (x * read_factor), write_factor)
        del read_factor, write_factor, d_pairs

    # A chunk's first gate weighs every path from the incoming state. The next gate weighs the same paths, less
    # those that this token reads, plus those that it writes.
    steps = writers * d_writers
    for x, dx, _ in readers:
        steps.addcmul_(x, dx, value=-1)
    dg = decays.gradient(first_dg, steps)

    # A token's score with itself crosses no gate.
    d_own = d_prepared.scores.diagonal(dim1=-2, dim2=-1)[..., None]
    dq, d_writers = dq.addcmul_(d_own, writers).mul_(inputs.output_scale), d_writers.addcmul_(d_own, q)
    if beta is None:
        return dq, d_writers, dg, None
    return dq, d_prepared.recall.addcmul_(d_writers, beta), dg, torch.linalg.vecdot(k, d_writers)[..., None]


def _in_chunks(inputs: Inputs, layout: ChunkLayout) -> tuple[Tensor, Tensor, Tensor | None, Decays]:
    """The scaled q, k, beta and the decays, as [chunks, HV, C, K or 1]."""
    dtype = accumulator_dtype(inputs.q.dtype)
    q, k = (_for_value_heads(layout.split(x, dtype), inputs) for x in (inputs.q, inputs.k))
    beta = None if inputs.beta is None else layout.split(inputs.beta[..., None], dtype)
    return q.mul_(inputs.output_scale), k, beta, Decays(layout.split(inputs.g, dtype))


def _for_value_heads(x: Tensor, inputs: Inputs) -> Tensor:
    """q or k, with its heads on axis 1, as each value head sees it."""
    x = x * _inverse_norm(x) if inputs.normalize else x
    return x.repeat_interleave(inputs.group_size, 1) if inputs.group_size > 1 else x


def _for_key_heads(dx: Tensor, x: Tensor, inputs: Inputs, layout: ChunkLayout) -> Tensor:
    """The gradient through `_for_value_heads`."""
    dx = dx.unflatten(1, (-1, inputs.group_size)).sum(2) if inputs.group_size > 1 else dx
    if not inputs.normalize:
        return dx
    x = layout.split(x, dx.dtype)
    x *= (factor := _inverse_norm(x))
    return dx.addcmul_(x, torch.linalg.vecdot(x, dx)[..., None], value=-1).mul_(factor)


def _inverse_norm(x: Tensor) -> Tensor:
    return (torch.linalg.vecdot(x, x)[..., None] + NORM_EPS).rsqrt_()


def _sweep_on(prepared: Prepared, v: Tensor, initial: Tensor | None, layout: ChunkLayout) -> tuple[Tensor, ...]:
    """Returns the values that the keys write, the state on entry to each chunk, and the final states."""
    keys, decay, solve, recall = prepared.keys, prepared.decay, prepared.solve, prepared.recall
    if solve is None:
        return v, *_carry(keys.mT @ v, decay, initial, layout, False, None)
    errors, updates = solve @ v, v.new_zeros(*decay.shape, v.shape[3])
    return errors, *_carry(updates, decay, initial, layout, False, (errors, recall, keys))


def _sweep_back(prepared: Prepared, d_output: Tensor, d_final: Tensor | None, layout: ChunkLayout) -> tuple[Any, ...]:
    """Returns the gradients of the delta rule's errors, of the state after each chunk, and of the initial states."""
    updates = prepared.queries.mT @ d_output
    if prepared.solve is None:
        return None, *_carry(updates, prepared.decay, d_final, layout, True, None)
    d_errors = prepared.scores.mT @ d_output
    return d_errors, *_carry(updates, prepared.decay, d_final, layout, True, (d_errors, prepared.keys, prepared.recall))


def _carry(
    updates: Tensor, decay: Tensor, initial: Tensor | None, layout: ChunkLayout, reverse: bool,
    feedback: tuple[Tensor, Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Replaces each chunk's update [chunks, HV, K, V] by the state on entry to it. Also returns the final states.

    With `feedback` (x, reads, writes), a chunk adds `reads @ state` to its x, and then `writes^T @ x` to the state.
    """
    shape = layout.sequences.rows, layout.chunks_per_row
    update, factor, *loop = (x.unflatten(0, shape).unbind(1) for x in (updates, decay[..., None], *(feedback or ())))

    def advance(step: int, state: Tensor) -> Tensor:
        following = torch.addcmul(update[step], factor[step], state).contiguous()
        if loop:
            x, reads, writes = (tensors[step] for tensors in loop)
            _add_product(following, writes.mT, x.add_(reads @ state))
        update[step].copy_(state)
        return following

    states = updates.new_zeros(layout.sequences.size, *updates.shape[1:]) if initial is None else initial.clone()
    return updates, _each_chunk(advance, states, layout, reverse)


def _each_chunk(advance: Callable[[int, Tensor], Tensor], states: Tensor, layout: ChunkLayout, reverse: bool) -> Tensor:
    for step in range(layout.chunks_per_row)[:: -1 if reverse else 1]:
        if layout.owners is None:
            states = advance(step, states)
        else:
            owner = layout.owners[step : step + 1]
            states.index_copy_(0, owner, advance(step, states.index_select(0, owner)))
    return states


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    total.view(total.shape[0] * total.shape[1], *total.shape[2:]).baddbmm_(a.flatten(0, 1), b.flatten(0, 1))
    return total
