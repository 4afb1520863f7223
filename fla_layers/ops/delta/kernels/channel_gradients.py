"""Last stage of KDA's backward pass, parallel over chunks and tiles of K. Tiles are [channels, tokens].

As in GLA, dg steps from token to token by what the token writes less what it reads.
"""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import sums_after, sums_before, tile_cumsum
from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import FLOOR, factor, in_base_2, load_per_token, store_per_token
from fla_layers.ops.delta.kernels.levels import TOP_LEVEL, level_factors, split_gates, pack, unpack
from fla_layers.ops.recurrence.access import C, load_heads, load_state, load_tokens, locate_cell, store_tokens
from fla_layers.ops.recurrence.launches import rounded
from fla_layers.ops.recurrence.masks import diagonal, diagonal_of


@triton.jit(do_not_specialize=["sequences", "length"])
def channel_gradients_kernel(
    q_in: tl.tensor, k_in: tl.tensor, errors_in: tl.tensor, d_output_in: tl.tensor, dv_in: tl.tensor,
    states_in: tl.tensor, d_states_in: tl.tensor, dq_out: tl.tensor, dk_out: tl.tensor, dg_out: tl.tensor,
    d_beta_out: tl.tensor, g_in: tl.tensor, beta_in: tl.tensor, factors: tl.tensor, boundaries: tl.tensor,
    sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, QKV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr, PART: tl.constexpr, PACK: tl.constexpr,
) -> None:  # fmt: skip
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    COARSE: tl.constexpr = OPERAND.is_bf16()
    cell, key_block = (tl.program_id(0) // KEY_BLOCKS).to(tl.int64), tl.program_id(0) % KEY_BLOCKS
    place, column = locate_cell(cell, boundaries, sequences, length, H), key_block * BK
    if place[2] == 0:
        return

    if PART & 1:
        d_scores, d_overlaps = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32)
        for offset in range(0, V, BV):
            errors = tl.trans(load_tokens(errors_in, place, offset, BV, H, V))
            d_scores = tl.dot(load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND), errors, d_scores, PRECISION)
            d_overlaps = tl.dot(load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND), errors, d_overlaps, PRECISION)
        norm_q, norm_k = factor(factors, cell, rows.NORM_Q), factor(factors, cell, rows.NORM_K)
        d_scores = (d_scores * norm_q[:, None] * norm_k[None, :]).to(OPERAND)
        d_overlaps = (d_overlaps * -norm_k[:, None] * norm_k[None, :]).to(OPERAND)

        whole, fractions = split_gates(in_base_2(tl.trans(load_tokens(g_in, place, column, BK, H, K))), COARSE)
        q, k = tl.trans(load_heads(q_in, place, column, BK, QKV[0])), tl.trans(load_heads(k_in, place, column, BK, QKV[1]))
        writers = rounded(k * tl.exp2(-fractions) * factor(factors, cell, rows.BETA)[None, :], OPERAND, PRECISION)
        q, k = rounded(q * tl.exp2(fractions), OPERAND, PRECISION), rounded(k * tl.exp2(fractions), OPERAND, PRECISION)
        dq, dk, d_writers = tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32)
        is_done = False
        p1, p2, p3 = pack(q, k, PACK), pack(writers, whole, PACK), pack(d_scores, d_overlaps, PACK)
        for level in tl.range(TOP_LEVEL, -1, -1, disable_licm=True):
            if not is_done:
                zero = (level * sequences) >> 31
                q_, k_ = unpack(p1, zero, PACK)
                writers_, whole_ = unpack(p2, zero, PACK)
                d_scores_, d_overlaps_ = unpack(p3, zero, PACK)
                reads, writes, pairs, is_done = level_factors(whole_.to(whole.dtype), level)
                of_q, of_k = tl.where(pairs, d_scores_, 0.0).to(OPERAND), tl.where(pairs, d_overlaps_, 0.0).to(OPERAND)
                d_writers += tl.dot((q_ * reads).to(OPERAND), of_q, tl.dot((k_ * reads).to(OPERAND), of_k, input_precision=PRECISION), PRECISION) * writes
                decayed = (writers_ * writes).to(OPERAND)
                dq += tl.dot(decayed, tl.trans(of_q), input_precision=PRECISION) * reads
                dk += tl.dot(decayed, tl.trans(of_k), input_precision=PRECISION) * reads
        zero = length >> 31
        q, k = unpack(p1, zero, PACK)
        writers, d_scores = unpack(p2, zero, PACK)[0], unpack(p3, zero, PACK)[0]
        store_tokens(dg_out, tl.trans(sums_before(writers * d_writers - q * dq - k * dk, COARSE)), place, column, H, K)

        # A token's score with itself crosses no gate.
        d_own = diagonal(d_scores).to(OPERAND)
        dq, d_writers = tl.dot(writers.to(OPERAND), d_own, dq, PRECISION), tl.dot(q.to(OPERAND), d_own, d_writers, PRECISION)

        # Loading these again is quicker than spilling them from registers.
        fractions = split_gates(in_base_2(tl.trans(load_tokens(g_in, place, column, BK, H, K))), COARSE)[1]
        store_tokens(dq_out, tl.trans((dq * tl.exp2(fractions)).to(OPERAND)), place, column, H, K)
        d_writers *= tl.exp2(-fractions)
        dk = dk * tl.exp2(fractions) + d_writers * factor(factors, cell, rows.BETA)[None, :]
        store_tokens(dk_out, tl.trans(dk.to(OPERAND)), place, column, H, K)
        d_beta = tl.sum(tl.trans(load_heads(k_in, place, column, BK, QKV[1])) * d_writers, 0)
        store_per_token(d_beta_out, d_beta, place, key_block, H, KEY_BLOCKS)
        tl.debug_barrier()
    if PART & 2:
        dq, dk, d_writers = tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32)
        through = tl.zeros([BK, BK], tl.float32)
        for offset in range(0, V, BV):
            errors = tl.trans(load_tokens(errors_in, place, offset, BV, H, V))
            d_output = load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND)
            dv = load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND)
            state = tl.trans(load_state(states_in, cell, offset, column, BV, BK, H, K, V))
            d_state = load_state(d_states_in, cell, offset, column, BV, BK, H, K, V)
            dq, dk = tl.dot(state, tl.trans(d_output), dq, PRECISION), tl.dot(state, tl.trans(dv), dk, PRECISION)
            d_writers, through = tl.dot(tl.trans(d_state), errors, d_writers, PRECISION), tl.dot(state, d_state, through, PRECISION)
        gates = in_base_2(tl.trans(load_tokens(g_in, place, column, BK, H, K)))
        q, k = tl.trans(load_heads(q_in, place, column, BK, QKV[0])), tl.trans(load_heads(k_in, place, column, BK, QKV[1]))
        from_start = tl.exp2(tile_cumsum(gates, COARSE))
        dq, dk = dq * from_start * factor(factors, cell, rows.NORM_Q)[None, :], dk * from_start * -factor(factors, cell, rows.NORM_K)[None, :]
        store_tokens(dq_out, tl.trans((dq + tl.trans(load_tokens(dq_out, place, column, BK, H, K))).to(OPERAND)), place, column, H, K)
        reads = q * dq + k * dk
        d_writers *= tl.exp2(sums_after(gates, COARSE)) * factor(factors, cell, rows.NORM_K)[None, :]
        beta = factor(factors, cell, rows.BETA)[None, :]
        dk += d_writers * beta + tl.trans(load_tokens(dk_out, place, column, BK, H, K))
        store_tokens(dk_out, tl.trans(dk.to(OPERAND)), place, column, H, K)
        d_writers *= k
        dg = sums_before(d_writers * beta - reads, COARSE) + (diagonal_of(through) * tl.exp2(tl.sum(gates, 1)) + tl.sum(reads, 1))[:, None]
        dg += tl.trans(load_tokens(dg_out, place, column, BK, H, K))
        store_tokens(dg_out, tl.trans(tl.where(gates <= FLOOR, 0.0, dg)), place, column, H, K)
        store_per_token(d_beta_out, tl.sum(d_writers, 0), place, key_block, H, KEY_BLOCKS)
