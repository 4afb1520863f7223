"""Last stage of the backward pass for one gate a head, parallel over chunks and tiles of K.

A gate weighs every path across it: from a write or the incoming state before it, to a read or the outgoing state after.
Going back through a norm removes a gradient's part along its vector, and the same sums over paths give that part.
"""

import triton
import triton.language as tl

from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import (
    FLOOR,
    MIN_DIVISOR,
    factor,
    factor_row,
    in_base_2,
    load_per_token,
    pair_decays,
    store_per_token,
)
from fla_layers.ops.recurrence.access import C, load_heads, load_state, load_tokens, locate_cell, store_tokens
from fla_layers.ops.recurrence.masks import diagonal, diagonal_of, strictly_causal


@triton.jit(do_not_specialize=["sequences", "length"])
def head_gradients_kernel(
    q_in: tl.tensor, k_in: tl.tensor, errors_in: tl.tensor, d_output_in: tl.tensor, dv_in: tl.tensor,
    states_in: tl.tensor, d_states_in: tl.tensor, dq_out: tl.tensor, dk_out: tl.tensor, dg_out: tl.tensor,
    d_beta_out: tl.tensor, g_in: tl.tensor, factors: tl.tensor, boundaries: tl.tensor,
    scale: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    QKV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, NORMALIZE: tl.constexpr, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr, D_STATE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Without a beta, the errors are v."""
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    IS_DELTA: tl.constexpr = d_beta_out is not None
    ERRORS: tl.constexpr = (H * V, V, V, 1) if IS_DELTA else QKV[2]
    cell, key_block = (tl.program_id(0) // KEY_BLOCKS).to(tl.int64), tl.program_id(0) % KEY_BLOCKS
    place, column = locate_cell(cell, boundaries, sequences, length, H), key_block * BK
    if place[2] == 0:
        return

    # Asked for together, so that the program waits for memory once.
    read_q, read_k = factor(factors, cell, rows.READ_Q), factor(factors, cell, rows.READ_K)
    norm_q, norm_k = factor(factors, cell, rows.NORM_Q), factor(factors, cell, rows.NORM_K)
    sums = factor(factors, cell, rows.HIGH)[:, None], factor(factors, cell, rows.LOW)[:, None]
    beta, to_end = factor(factors, cell, rows.BETA), factor(factors, cell, rows.TO_END)
    decay, gates = factor(factors, cell, rows.DECAY), load_per_token(g_in, place, H)
    q = load_heads(q_in, place, column, BK, QKV[0]).to(OPERAND)
    k = load_heads(k_in, place, column, BK, QKV[1]).to(OPERAND)

    # Two loops over the values, since all their sums at once would not fit the registers.
    d_scores, d_overlaps, dq = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32), tl.zeros([C, BK], tl.float32)
    for offset in tl.range(0, V, BV, num_stages=STAGES):
        errors = tl.trans(load_heads(errors_in, place, offset, BV, ERRORS).to(OPERAND))
        d_output = load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND)
        d_scores = tl.dot(d_output, errors, d_scores, PRECISION)
        if IS_DELTA:
            d_overlaps = tl.dot(load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND), errors, d_overlaps, PRECISION)
        dq = tl.dot(d_output, load_state(states_in, cell, offset, column, BV, BK, 1, K, V), dq, PRECISION)
    dq *= read_q[:, None]
    reads = _row_dots(dq, q, PRECISION)

    decays = pair_decays(sums, (factor_row(factors, cell, rows.HIGH), factor_row(factors, cell, rows.LOW)), OPERAND)
    betas = 1.0
    if IS_DELTA:
        quotient = tl.where(key_block == 0, diagonal_of(d_overlaps), 0.0) / tl.maximum(beta, MIN_DIVISOR)
        decays, betas = decays * factor_row(factors, cell, rows.NORM_K), factor_row(factors, cell, rows.BETA)
        d_overlaps = strictly_causal(d_overlaps * decays * -norm_k[:, None])
    d_scores *= decays * (norm_q * scale)[:, None]
    paths = d_scores * tl.dot(q, tl.trans(k), input_precision=PRECISION)
    along_q, d_scores = reads + tl.sum(paths * betas, 1), (d_scores * betas).to(OPERAND)
    if IS_DELTA:
        key_paths = d_overlaps * tl.dot(k, tl.trans(k), input_precision=PRECISION)
        paths += key_paths
        along_k, d_overlaps = tl.sum(key_paths * betas, 1), (d_overlaps * betas).to(OPERAND)
    paths = _sums_from(paths, OPERAND, PRECISION)
    dg, d_beta = tl.sum(strictly_causal(paths * betas), 1), diagonal_of(paths)

    dq = tl.dot(d_scores, k, dq, PRECISION)
    if NORMALIZE:
        dq = _less(dq, along_q * norm_q * norm_q, q, PRECISION)
    store_tokens(dq_out, dq.to(OPERAND), place, column, H, K)

    dk, d_reader, through = tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32), tl.zeros([BV], tl.float32)
    for offset in tl.range(0, V, BV, num_stages=STAGES):
        state = load_state(states_in, cell, offset, column, BV, BK, 1, K, V)
        d_state = load_state(d_states_in, cell, offset, column, BV, BK, D_STATE_HEADS, K, V)
        if IS_DELTA:
            d_reader = tl.dot(load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND), state, d_reader, PRECISION)
        dk = tl.dot(load_heads(errors_in, place, offset, BV, ERRORS).to(OPERAND), d_state, dk, PRECISION)
        through += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
    writes = _row_dots(dk, k, PRECISION) * to_end
    dk, d_beta = dk * (to_end * beta)[:, None], d_beta + writes
    if IS_DELTA:
        recalls = _row_dots(d_reader, k, PRECISION) * -read_k
        dk, reads = dk - d_reader * read_k[:, None], reads + recalls
        dk = tl.dot(tl.trans(d_overlaps), k, tl.dot(d_overlaps, k, dk, PRECISION), PRECISION)
        store_per_token(d_beta_out, tl.where(beta >= MIN_DIVISOR, quotient, d_beta), place, key_block, H, KEY_BLOCKS)
    dk = tl.dot(tl.trans(d_scores), q, dk, PRECISION)
    if NORMALIZE:
        dk = _less(dk, (along_k + recalls + beta * d_beta) * norm_k * norm_k, k, PRECISION)
    store_tokens(dk_out, dk.to(OPERAND), place, column, H, K)

    # The last token's write crosses no gate of this chunk, and would drown the small dg of steep ones.
    writes = tl.where(tl.arange(0, C) < place[2] - 1, beta * writes, 0.0)
    dg += tl.cumsum(reads - writes, 0, reverse=True) + tl.sum(writes) + decay * tl.sum(through)
    store_per_token(dg_out, tl.where(in_base_2(gates) <= FLOOR, 0.0, dg), place, key_block, H, KEY_BLOCKS)


@triton.jit
def _sums_from(x: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Each row plus all below it. The zeros come from x, so that Triton builds the matrix in x's layout."""
    upper = tl.where(tl.arange(0, C)[None, :] >= tl.arange(0, C)[:, None], 1.0, 0.0 * x)
    return tl.dot(upper.to(OPERAND), x.to(OPERAND), input_precision=PRECISION)


@triton.jit
def _row_dots(dx: tl.tensor, x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Through a matmul, like `_less`, so that x stays in shared memory."""
    return diagonal_of(tl.dot(dx.to(x.dtype), tl.trans(x), input_precision=PRECISION))


@triton.jit
def _less(dx: tl.tensor, weights: tl.tensor, x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`dx - weights[:, None] * x`."""
    return tl.dot(diagonal(-weights[:, None] + tl.zeros([C, C], tl.float32)).to(x.dtype), x, dx, PRECISION)
