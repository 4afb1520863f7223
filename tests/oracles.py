"""Token-by-token float64 definitions of the ops. They share no code with the package."""

from itertools import pairwise

import torch


def gla_recurrence(q, k, v, g, scale=None, initial_state=None, cu_seqlens=None):
    """Returns (output, final state) in float64."""
    return delta_recurrence(q, k, v, g, None, scale, initial_state, cu_seqlens=cu_seqlens)


def delta_recurrence(q, k, v, g, beta, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
    """The same for the delta rule, with any form of gate. Without a beta, a token writes its value as it is."""
    q, k, v = q.double(), k.double(), v.double()
    g = torch.zeros_like(v[..., 0]) if g is None else g.double()
    g = g.expand(v.shape[:3])[..., None] if g.ndim < 4 else g
    if cu_seqlens is not None:
        parts = [
            delta_recurrence(
                *(x if x is None else x[:, start:end] for x in (q, k, v, g, beta)),
                scale,
                None if initial_state is None else initial_state[index : index + 1],
                use_qk_l2norm_in_kernel,
            )
            for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist()))
        ]
        return torch.cat([output for output, _ in parts], 1), torch.cat([state for _, state in parts])

    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if q.shape[2] != v.shape[2]:
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    batch, time, heads, key_size = q.shape
    scale = key_size**-0.5 if scale is None else scale
    state = q.new_zeros(batch, heads, key_size, v.shape[-1]) if initial_state is None else initial_state.double()
    betas = [None] * time if beta is None else beta.double().unbind(1)
    outputs = []
    for q_t, k_t, v_t, decay_t, beta_t in zip(*(x.unbind(1) for x in (q, k, v, g.exp())), betas, strict=True):
        state, written = decay_t[..., None] * state, v_t
        if beta_t is not None:
            written = beta_t[..., None] * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * written[..., None, :]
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


def softmax_attention(q, k, v, visible, scale=None, sink=None, softcap=None):
    """(output, lse) in float64 of q [T, H, K] over k and v [S, Hkv, ...], from the whole score matrix."""
    q, k, v = q.double(), *(x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("thd,shd->ths", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    visible = visible.to(q.device)[:, None].expand_as(scores)
    if sink is not None:
        scores = torch.cat([scores, sink.double()[:, None].expand(len(q), -1, 1)], 2)
        visible = torch.cat([visible, visible.new_ones(*q.shape[:2], 1)], 2)
    sees = visible.any(2)
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(~sees[..., None], 0)
    output = torch.einsum("ths,shd->thd", scores.softmax(2)[..., : len(k)], v)
    return output * sees[..., None], scores.logsumexp(2).masked_fill(~sees, -torch.inf)


def visible_in_groups(boundaries_q, boundaries_k, causal):
    """[queries, keys]: query group i sees key group i."""
    visible = torch.zeros(boundaries_q[-1], boundaries_k[-1], dtype=torch.bool)
    for (top, bottom), (left, right) in zip(pairwise(boundaries_q), pairwise(boundaries_k), strict=True):
        block = torch.ones(bottom - top, right - left, dtype=torch.bool)
        visible[top:bottom, left:right] = block.tril(block.shape[1] - block.shape[0]) if causal else block
    return visible


def keep_last(visible, window):
    return visible if window is None else visible & (visible.flip(1).cumsum(1).flip(1) <= window)
