"""Last stage of KDA's backward pass, parallel over chunks and tiles of K.

A gate weighs every path across it. One kernel stores the terms of the paths that pass through a state, and another adds
those within the chunk, a level at a time. Held in registers all at once, they would spill.
"""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import leading_bits, sums_before
from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import (
    FLOOR,
    MIN_DIVISOR,
    factor,
    factor_row,
    in_base_2,
    load_per_token,
    store_per_token,
)
from fla_layers.ops.delta.kernels.levels import TOP_LEVEL, level_factors
from fla_layers.ops.recurrence.access import (
    C,
    add_tokens,
    in_prepared,
    load_heads,
    load_state,
    load_tile,
    load_tokens,
    locate_cell,
    store_tokens,
)
from fla_layers.ops.recurrence.launches import rounded
from fla_layers.ops.recurrence.masks import diagonal_of


@triton.jit(do_not_specialize=["sequences", "length"])
def channel_states_kernel(
    q_in: tl.tensor, k_in: tl.tensor, errors_in: tl.tensor, d_output_in: tl.tensor, dv_in: tl.tensor,
    states_in: tl.tensor, d_states_in: tl.tensor, dq_out: tl.tensor, dk_out: tl.tensor, dg_out: tl.tensor,
    d_beta_out: tl.tensor, g_in: tl.tensor, factors: tl.tensor, boundaries: tl.tensor, d_pairs_out: tl.tensor,
    scale: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    QKV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are [tokens, channels]. It takes a token's score with itself too, and stores the other pairs' gradients."""
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    cell, key_block = (tl.program_id(0) // KEY_BLOCKS).to(tl.int64), tl.program_id(0) % KEY_BLOCKS
    place, column = locate_cell(cell, boundaries, sequences, length, H), key_block * BK
    if place[2] == 0:
        return
    norm_q, norm_k = factor(factors, cell, rows.NORM_Q) * scale, factor(factors, cell, rows.NORM_K)
    beta = factor(factors, cell, rows.BETA)

    dq, dk, d_writers = tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32)
    d_scores, d_overlaps = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32)
    through = tl.zeros([BK, BK], tl.float32)
    for offset in range(0, V, BV):
        errors = load_tokens(errors_in, place, offset, BV, H, V)
        d_output = load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND)
        dv = load_tokens(dv_in, place, offset, BV, H, V)
        state = load_state(states_in, cell, offset, column, BV, BK, 1, K, V)
        d_state = load_state(d_states_in, cell, offset, column, BV, BK, 1, K, V)
        dq, dk = tl.dot(d_output, state, dq, PRECISION), tl.dot(dv, state, dk, PRECISION)
        d_writers = tl.dot(errors, d_state, d_writers, PRECISION)
        through = tl.dot(tl.trans(state), d_state, through, PRECISION)
        d_scores = tl.dot(d_output, tl.trans(errors), d_scores, PRECISION)
        d_overlaps = tl.dot(dv, tl.trans(errors), d_overlaps, PRECISION)
    if key_block == 0:
        of_writers, first = factor_row(factors, cell, rows.NORM_K), 2 * cell
        store_tokens(d_pairs_out, (d_scores * norm_q[:, None] * of_writers).to(OPERAND), in_prepared(first), 0, 1, C)
        d_pairs = d_overlaps * -norm_k[:, None] * of_writers
        store_tokens(d_pairs_out, d_pairs.to(OPERAND), in_prepared(first + 1), 0, 1, C)
    d_own, through = diagonal_of(d_scores) * norm_q * norm_k, diagonal_of(through)
    quotient = tl.where(key_block == 0, diagonal_of(d_overlaps), 0.0) / tl.maximum(beta, MIN_DIVISOR)

    gates = in_base_2(load_tokens(g_in, place, column, BK, H, K))
    q, k = load_heads(q_in, place, column, BK, QKV[0]), load_heads(k_in, place, column, BK, QKV[1])
    through *= tl.exp2(tl.sum(gates, 0))
    ahead = tl.arange(0, C)[None, :] - tl.arange(0, C)[:, None]
    upper, strictly_upper = tl.where(ahead >= 0, 1.0, 0.0).to(OPERAND), tl.where(ahead > 0, 1.0, 0.0).to(OPERAND)
    from_start = tl.exp2(_sums(tl.trans(upper), gates))
    dq, dk = dq * from_start * norm_q[:, None], dk * from_start * -norm_k[:, None]
    dg = _sums(upper, q * dq + k * dk)
    store_tokens(dq_out, (dq + (d_own * beta)[:, None] * k).to(OPERAND), place, column, H, K)
    d_writers *= tl.exp2(_sums(strictly_upper, gates)) * norm_k[:, None]
    dg += _sums(tl.trans(strictly_upper), k * d_writers * beta[:, None])
    d_writers += d_own[:, None] * q
    store_tokens(dk_out, (dk + d_writers * beta[:, None]).to(OPERAND), place, column, H, K)
    store_tokens(dg_out, dg + through[None, :], place, column, H, K)
    d_beta = tl.where(beta >= MIN_DIVISOR, quotient, tl.sum(k * d_writers, 1))
    store_per_token(d_beta_out, d_beta, place, key_block, H, KEY_BLOCKS)


@triton.jit(do_not_specialize=["sequences", "length"])
def channel_levels_kernel(
    q_in: tl.tensor, k_in: tl.tensor, dq: tl.tensor, dk: tl.tensor, dg: tl.tensor, d_beta: tl.tensor, g_in: tl.tensor,
    factors: tl.tensor, boundaries: tl.tensor, d_pairs_in: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, H: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr, BK: tl.constexpr, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """As in GLA, dg steps by what a token writes less what it reads, so both come from the same rounded operands."""
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    cell, key_block = (tl.program_id(0) // KEY_BLOCKS).to(tl.int64), tl.program_id(0) % KEY_BLOCKS
    place, column = locate_cell(cell, boundaries, sequences, length, H), key_block * BK
    of_beta = place[0], place[1] * KEY_BLOCKS + key_block, place[2]
    is_small = (factor(factors, cell, rows.BETA) < MIN_DIVISOR) & (tl.arange(0, C) < place[2])
    has_small, is_done = tl.max(is_small.to(tl.int32)) > 0, place[2] == 0
    for level in tl.range(TOP_LEVEL, -1, -1, disable_licm=True):
        if not is_done:
            q, k, gates = load_tile((q_in, k_in, g_in), place, column, BK, H, K, QKV)
            gates = in_base_2(gates)
            d_scores = load_tokens(d_pairs_in, in_prepared(2 * cell), 0, C, 1, C)
            d_overlaps = load_tokens(d_pairs_in, in_prepared(2 * cell + 1), 0, C, 1, C)
            reads, writes, pairs, is_done = level_factors(gates, level, OPERAND.is_bf16())
            pairs = tl.where(pairs, 1.0, 0.0).to(OPERAND)
            d_scores, d_overlaps = d_scores * pairs, d_overlaps * pairs
            queries, readers = rounded(q * reads, OPERAND, PRECISION), rounded(k * reads, OPERAND, PRECISION)
            d_writers = tl.dot(queries, d_scores, tl.dot(readers, d_overlaps, input_precision=PRECISION), PRECISION)
            if has_small:
                sums = tl.where(is_small, tl.sum(k * writes * d_writers, 0), 0.0)
                sums += load_per_token(d_beta, of_beta, H * KEY_BLOCKS)
                store_per_token(d_beta, sums, place, key_block, H, KEY_BLOCKS)
            writes *= factor_row(factors, cell, rows.BETA)
            writers = rounded(k * writes, OPERAND, PRECISION)
            d_readers = tl.dot(writers, tl.trans(d_overlaps), input_precision=PRECISION)
            add_tokens(dk, tl.trans(d_writers * writes + d_readers * reads), place, column, H, K)
            steps = writers * d_writers - readers * d_readers
            d_queries = tl.dot(writers, tl.trans(d_scores), input_precision=PRECISION)
            add_tokens(dq, tl.trans(d_queries * reads), place, column, H, K)
            steps = tl.trans(sums_before(steps - queries * d_queries, OPERAND.is_bf16()))
            if (level < TOP_LEVEL) | ~is_done:  # the steps cancel at a cliff, but not to the last bit
                steps = tl.where(in_base_2(load_tokens(g_in, place, column, BK, H, K)) <= FLOOR, 0.0, steps)
            add_tokens(dg, steps, place, column, H, K)
            tl.debug_barrier()  # the next level adds to the same entries


@triton.jit
def _sums(weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`weighted_sums` for tiles of [tokens, channels]."""
    high = leading_bits(x, 16 if weights.dtype.is_bf16() else 13)
    return tl.dot(weights, high.to(weights.dtype), tl.dot(weights, (x - high).to(weights.dtype)))
