"""Token-by-token float64 definitions of the ops. They share no code with the package."""

from itertools import pairwise

import torch


def gla_recurrence(q, k, v, g, scale=None, initial_state=None, cu_seqlens=None):
    """Returns (output, final state) in float64."""
    q, k, v = q.double(), k.double(), v.double()
    if cu_seqlens is not None:
        parts = [
            gla_recurrence(
                *(x if x is None else x[:, start:end] for x in (q, k, v, g)),
                scale,
                None if initial_state is None else initial_state[index : index + 1],
            )
            for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist()))
        ]
        return torch.cat([output for output, _ in parts], 1), torch.cat([state for _, state in parts])

    batch, _, heads, key_size = q.shape
    scale = key_size**-0.5 if scale is None else scale
    state = q.new_zeros(batch, heads, key_size, v.shape[-1]) if initial_state is None else initial_state.double()
    decay = torch.ones_like(q) if g is None else g.double().exp()
    if decay.ndim == 3:
        decay = decay[..., None]
    outputs = []
    for q_t, k_t, v_t, decay_t in zip(q.unbind(1), k.unbind(1), v.unbind(1), decay.unbind(1), strict=True):
        state = decay_t[..., None] * state + k_t[..., None] * v_t[..., None, :]
        outputs.append(scale * (q_t[..., None] * state).sum(-2))
    return (torch.stack(outputs, 1) if outputs else v), state


def running_sums(x, chunk_size=None, reverse=False, boundaries=None):
    """Sums along axis 1 that restart at each boundary, and at each chunk counted from there."""
    rows = list(x.double().unbind(1))
    for start, end in pairwise([0, len(rows)] if boundaries is None else boundaries):
        size = chunk_size or max(end - start, 1)
        for first in range(start, end, size):
            tokens = range(first, min(first + size, end))
            for previous, current in pairwise(reversed(tokens) if reverse else tokens):
                rows[current] = rows[current] + rows[previous]
    return torch.stack(rows, 1)
