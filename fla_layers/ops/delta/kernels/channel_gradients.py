"""Last stage of KDA's backward pass, parallel over chunks and tiles of K. Tiles are [channels, tokens].

As in GLA, dg steps from token to token by what a token writes less what it reads. The registers do not hold all the
terms at once, so a program first stores those from within the chunk, and then adds those that pass through a state.
"""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import sums_after, sums_before, tile_cumsum
from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import FLOOR, factor, store_per_token
from fla_layers.ops.delta.kernels.levels import TOP_LEVEL, level_factors, load_gates, split_gates
from fla_layers.ops.recurrence.access import C, load_heads, load_state, load_tokens, locate_cell, store_tokens
from fla_layers.ops.recurrence.launches import rounded
from fla_layers.ops.recurrence.masks import diagonal, diagonal_of


@triton.jit(do_not_specialize=["sequences", "length"])
def channel_gradients_kernel(
    q_in: tl.tensor, k_in: tl.tensor, errors_in: tl.tensor, d_output_in: tl.tensor, dv_in: tl.tensor,
    states_in: tl.tensor, d_states_in: tl.tensor, dq_out: tl.tensor, dk_out: tl.tensor, dg_out: tl.tensor,
    d_beta_out: tl.tensor, g_in: tl.tensor, beta_in: tl.tensor, factors: tl.tensor, boundaries: tl.tensor,
    scale: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    QKV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    cell, key_block = (tl.program_id(0) // KEY_BLOCKS).to(tl.int64), tl.program_id(0) % KEY_BLOCKS
    place = locate_cell(cell, boundaries, sequences, length, H)
    if place[2] == 0:
        return
    tensors = q_in, k_in, g_in, errors_in, d_output_in, dv_in, factors, dq_out, dk_out, dg_out
    tile = cell, place, key_block * BK
    d_beta = _within_chunk(tensors, tile, scale, H, K, V, QKV, BK, BV, OPERAND, PRECISION)
    tl.debug_barrier()
    d_beta += _through_states(tensors, (states_in, d_states_in), tile, scale, H, K, V, QKV, BK, BV, OPERAND, PRECISION)
    store_per_token(d_beta_out, d_beta, place, key_block, H, KEY_BLOCKS)


@triton.jit
def _within_chunk(
    tensors: tl.tuple, tile: tl.tuple, scale: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    QKV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores its terms of dq, dk and dg, and returns those of d_beta."""
    q_in, k_in, g_in, errors_in, d_output_in, dv_in, factors, dq_out, dk_out, dg_out = tensors
    cell, place, column = tile
    COARSE: tl.constexpr = OPERAND.is_bf16()
    d_scores, d_overlaps = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32)
    for offset in range(0, V, BV):
        errors = tl.trans(load_tokens(errors_in, place, offset, BV, H, V))
        d_scores = tl.dot(load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND), errors, d_scores, PRECISION)
        d_overlaps = tl.dot(load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND), errors, d_overlaps, PRECISION)
    norm_q, norm_k = factor(factors, cell, rows.NORM_Q) * scale, factor(factors, cell, rows.NORM_K)
    d_scores = (d_scores * norm_q[:, None] * norm_k[None, :]).to(OPERAND)
    d_overlaps = (d_overlaps * -norm_k[:, None] * norm_k[None, :]).to(OPERAND)

    # Until they are stored, the gradients are those of q and k with the gates' fractions folded in.
    whole, fractions = split_gates(load_gates(g_in, place, column, BK, H, K), COARSE)
    q, k = tl.trans(load_heads(q_in, place, column, BK, QKV[0])), tl.trans(load_heads(k_in, place, column, BK, QKV[1]))
    writers = rounded(k * tl.exp2(-fractions) * factor(factors, cell, rows.BETA)[None, :], OPERAND, PRECISION)
    q, k = rounded(q * tl.exp2(fractions), OPERAND, PRECISION), rounded(k * tl.exp2(fractions), OPERAND, PRECISION)
    dq, dk, d_writers = tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32)
    is_done = False
    for level in tl.range(TOP_LEVEL, -1, -1, disable_licm=True):
        if not is_done:
            reads, writes, pairs, is_done = level_factors(whole, level)
            of_q, of_k = tl.where(pairs, d_scores, 0.0).to(OPERAND), tl.where(pairs, d_overlaps, 0.0).to(OPERAND)
            by_keys = tl.dot((k * reads).to(OPERAND), of_k, input_precision=PRECISION)
            d_writers += tl.dot((q * reads).to(OPERAND), of_q, by_keys, PRECISION) * writes
            decayed = (writers * writes).to(OPERAND)
            dq += tl.dot(decayed, tl.trans(of_q), input_precision=PRECISION) * reads
            dk += tl.dot(decayed, tl.trans(of_k), input_precision=PRECISION) * reads
    store_tokens(dg_out, tl.trans(sums_before(writers * d_writers - q * dq - k * dk, COARSE)), place, column, H, K)

    # A token's score with itself crosses no gate.
    d_own = diagonal(d_scores).to(OPERAND)
    dq, d_writers = tl.dot(writers, d_own, dq, PRECISION), tl.dot(q, d_own, d_writers, PRECISION)

    # Loading again is quicker than spilling from registers.
    fractions = split_gates(load_gates(g_in, place, column, BK, H, K), COARSE)[1]
    store_tokens(dq_out, tl.trans((dq * tl.exp2(fractions)).to(OPERAND)), place, column, H, K)
    d_writers *= tl.exp2(-fractions)
    dk = dk * tl.exp2(fractions) + d_writers * factor(factors, cell, rows.BETA)[None, :]
    store_tokens(dk_out, tl.trans(dk.to(OPERAND)), place, column, H, K)
    return tl.sum(tl.trans(load_heads(k_in, place, column, BK, QKV[1])) * d_writers, 0)


@triton.jit
def _through_states(
    tensors: tl.tuple, states: tl.tuple, tile: tl.tuple, scale: tl.tensor, H: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, QKV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds its terms to the stored dq, dk and dg, and returns those of d_beta."""
    q_in, k_in, g_in, errors_in, d_output_in, dv_in, factors, dq_out, dk_out, dg_out = tensors
    cell, place, column = tile
    COARSE: tl.constexpr = OPERAND.is_bf16()
    dq, dk, d_writers = tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32)
    through = tl.zeros([BK, BK], tl.float32)
    for offset in range(0, V, BV):
        state = tl.trans(load_state(states[0], cell, offset, column, BV, BK, 1, K, V))
        d_state = load_state(states[1], cell, offset, column, BV, BK, 1, K, V)
        errors = tl.trans(load_tokens(errors_in, place, offset, BV, H, V))
        dq = tl.dot(state, tl.trans(load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND)), dq, PRECISION)
        dk = tl.dot(state, tl.trans(load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND)), dk, PRECISION)
        d_writers = tl.dot(tl.trans(d_state), errors, d_writers, PRECISION)
        through = tl.dot(state, d_state, through, PRECISION)

    gates = load_gates(g_in, place, column, BK, H, K)
    q, k = tl.trans(load_heads(q_in, place, column, BK, QKV[0])), tl.trans(load_heads(k_in, place, column, BK, QKV[1]))
    norm_k, beta = factor(factors, cell, rows.NORM_K)[None, :], factor(factors, cell, rows.BETA)[None, :]
    from_start = tl.exp2(tile_cumsum(gates, COARSE))
    dq, dk = dq * from_start * (factor(factors, cell, rows.NORM_Q) * scale)[None, :], dk * from_start * -norm_k
    store_tokens(dq_out, tl.trans(_plus_stored(dq, dq_out, place, column, H, K).to(OPERAND)), place, column, H, K)
    reads = q * dq + k * dk
    d_writers *= tl.exp2(sums_after(gates, COARSE)) * norm_k
    dk = _plus_stored(dk + d_writers * beta, dk_out, place, column, H, K)
    store_tokens(dk_out, tl.trans(dk.to(OPERAND)), place, column, H, K)
    writes = k * d_writers
    first_dg = diagonal_of(through) * tl.exp2(tl.sum(gates, 1)) + tl.sum(reads, 1)
    dg = _plus_stored(first_dg[:, None] + sums_before(writes * beta - reads, COARSE), dg_out, place, column, H, K)
    store_tokens(dg_out, tl.trans(tl.where(gates <= FLOOR, 0.0, dg)), place, column, H, K)
    return tl.sum(writes, 0)


@triton.jit
def _plus_stored(
    dx: tl.tensor, stored: tl.tensor, place: tl.tuple, column: tl.tensor, H: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    return dx + tl.trans(load_tokens(stored, place, column, dx.shape[0], H, K))
