"""Last stage of the backward pass for one gate a head, parallel over chunks and tiles of K.

A gate weighs every path across it: from a write or the incoming state before it, to a read or the outgoing state after.
"""

import triton
import triton.language as tl

from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import FLOOR, factor, in_base_2, load_per_token, pair_decays, store_per_token
from fla_layers.ops.recurrence.access import C, load_heads, load_state, load_tokens, locate_cell, store_tokens
from fla_layers.ops.recurrence.masks import causal, diagonal, diagonal_of, strictly_causal


@triton.jit
def _row_dots(a, b, EW: tl.constexpr, PRECISION: tl.constexpr):
    if EW:
        return tl.sum(a * b, 1)
    else:
        return diagonal_of(tl.dot(a.to(b.dtype), tl.trans(b), input_precision=PRECISION))


@triton.jit
def _less(dx, along, x, EW: tl.constexpr, PRECISION: tl.constexpr):
    if EW:
        return dx - along[:, None] * x
    else:
        return tl.dot(diagonal(-along[:, None] + tl.zeros([C, C], tl.float32)).to(x.dtype), x, dx, PRECISION)


@triton.jit
def _across(factors, cell, ROW: tl.constexpr):
    return tl.load(factors + (cell * rows.FACTORS + ROW) * C + tl.arange(0, C), eviction_policy="evict_last")[None, :]


@triton.jit
def _pairs(d_pairs, readers, k, factors, cell, norm, high, low, DELTA: tl.constexpr, STRICT: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr):
    exponents = high[:, None] - _across(factors, cell, rows.HIGH)
    if OPERAND.is_fp32():
        exponents += low[:, None] - _across(factors, cell, rows.LOW)
    d_pairs *= tl.exp2(exponents) * norm[:, None]
    d_pairs = strictly_causal(d_pairs) if STRICT else causal(d_pairs)
    beta = 1.0
    if DELTA:
        d_pairs *= _across(factors, cell, rows.NORM_K)
        beta = _across(factors, cell, rows.BETA)
    pairs = d_pairs * tl.dot(readers, tl.trans(k), input_precision=PRECISION)
    later = tl.where(tl.arange(0, C)[None, :] < tl.arange(0, C)[:, None], 0.0 * pairs, 1.0).to(OPERAND)
    along = tl.sum(pairs * beta, 1)
    sums = tl.dot(later, pairs.to(OPERAND), input_precision=PRECISION)
    return (d_pairs * beta).to(OPERAND), tl.sum(strictly_causal(sums * beta), 1), diagonal_of(sums), along


@triton.jit
def _joint(y, x, q, k, factors, cell, norm_q, norm_k, high, OPERAND: tl.constexpr):
    decays = causal(tl.exp2(high[:, None] - _across(factors, cell, rows.HIGH))) * _across(factors, cell, rows.NORM_K)
    x = strictly_causal(x * decays * -norm_k[:, None])
    y *= decays * norm_q[:, None]
    pairs = y * tl.dot(q, tl.trans(k))
    beta = _across(factors, cell, rows.BETA)
    along_q, y = tl.sum(pairs * beta, 1), (y * beta).to(OPERAND)
    key_pairs = x * tl.dot(k, tl.trans(k))
    pairs += key_pairs
    along_k, x = tl.sum(key_pairs * beta, 1), (x * beta).to(OPERAND)
    later = tl.where(tl.arange(0, C)[None, :] >= tl.arange(0, C)[:, None], 1.0, 0.0 * pairs).to(OPERAND)
    sums = tl.dot(later, pairs.to(OPERAND))
    return y, x, tl.sum(strictly_causal(sums * beta), 1), tl.sum(diagonal(sums), 1), along_q, along_k


@triton.jit
def _loop(src, cell, place, column, WANT: tl.constexpr, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, E: tl.constexpr, STRIDED: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
          TDOT: tl.constexpr, STAGES: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr):
    """WANT bits: 1 y, 2 x, 4 dq, 8 dk, 16 dw, 32 through"""
    errors_in, d_output_in, dv_in, states_in, d_states_in = src
    y, x = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32)
    through = tl.zeros([BV, BV], tl.float32) if TDOT else tl.zeros([BV], tl.float32)
    dq, dk, dw = tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32)
    for offset in tl.range(0, V, BV, num_stages=STAGES):
        if WANT & 19:
            e = load_heads(errors_in, place, offset, BV, E).to(OPERAND)
        if WANT & 5:
            do = load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND)
        if WANT & 10:
            dv = load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND)
        if WANT & 44:
            s = load_state(states_in, cell, offset, column, BV, BK, H, K, V, STRIDED)
        if WANT & 48:
            ds = load_state(d_states_in, cell, offset, column, BV, BK, H, K, V, STRIDED)
        if WANT & 1:
            y = tl.dot(do, tl.trans(e), y, PRECISION)
        if WANT & 2:
            x = tl.dot(dv, tl.trans(e), x, PRECISION)
        if WANT & 4:
            dq = tl.dot(do, s, dq, PRECISION)
        if WANT & 8:
            dk = tl.dot(dv, s, dk, PRECISION)
        if WANT & 16:
            dw = tl.dot(e, ds, dw, PRECISION)
        if WANT & 32:
            through = tl.dot(s, tl.trans(ds), through, PRECISION) if TDOT else through + tl.sum(s.to(tl.float32) * ds.to(tl.float32), 1)
    if TDOT:
        through = diagonal_of(through)
    return y, x, dq, dk, dw, through


@triton.jit
def _prefetch(x, start, rows_, STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    LINES: tl.constexpr = WIDTH // 64
    i = tl.arange(0, ROWS * LINES)
    p = x + start + (tl.minimum(i // LINES, rows_ - 1) * STRIDE + i % LINES * 64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [p], tl.int32, False, 1)


@triton.jit(do_not_specialize=["sequences", "length"])
def head_gradients_kernel(
    q_in: tl.tensor, k_in: tl.tensor, errors_in: tl.tensor, d_output_in: tl.tensor, dv_in: tl.tensor,
    states_in: tl.tensor, d_states_in: tl.tensor, dq_out: tl.tensor, dk_out: tl.tensor, dg_out: tl.tensor,
    d_beta_out: tl.tensor, g_in: tl.tensor, beta_in: tl.tensor, factors: tl.tensor, boundaries: tl.tensor, raw,
    sequences: tl.tensor, length: tl.tensor, scale, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, QKV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, NORMALIZE: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
    ORDER: tl.constexpr, STRIDED: tl.constexpr, ROUND: tl.constexpr, EW: tl.constexpr, TDOT: tl.constexpr, PREFETCH: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    DELTA: tl.constexpr = beta_in is not None
    E: tl.constexpr = (H * V, V, V, 1) if DELTA else QKV[2]
    cell, key_block = (tl.program_id(0) // KEY_BLOCKS).to(tl.int64), tl.program_id(0) % KEY_BLOCKS
    place, column = locate_cell(cell, boundaries, sequences, length, H), key_block * BK
    if place[2] == 0:
        return
    if PREFETCH:
        for i in tl.static_range(2):
            _prefetch(raw[i], place[0] * QKV[i][0] + place[1] // QKV[i][3] * K, place[2], QKV[i][0], K, C)
        for i in tl.static_range(2, 5 if DELTA else 4):
            _prefetch(raw[i], (place[0] * H + place[1]) * V, place[2], H * V, V, C)
        for i in tl.static_range(5, 7):
            _prefetch(raw[i], cell * V * K, V, K, K, V)
    src = errors_in, d_output_in, dv_in, states_in, d_states_in
    M: tl.constexpr = 63 if DELTA else 53
    read_q, read_k = factor(factors, cell, rows.READ_Q), -factor(factors, cell, rows.READ_K)
    norm_q, norm_k = factor(factors, cell, rows.NORM_Q), factor(factors, cell, rows.NORM_K)
    high, low = factor(factors, cell, rows.HIGH), factor(factors, cell, rows.LOW)
    beta, to_end = factor(factors, cell, rows.BETA), factor(factors, cell, rows.TO_END)
    decay, gates = tl.load(factors + (cell * rows.FACTORS + rows.DECAY) * C), load_per_token(g_in, place, H)
    q, k = load_heads(q_in, place, column, BK, QKV[0]).to(OPERAND), load_heads(k_in, place, column, BK, QKV[1]).to(OPERAND)
    y, x, dq, _, dw, through = _loop(src, cell, place, column, (5 if ORDER == "split" else 55 if ORDER == "one" else 7) & M, H, K, V, E, STRIDED, BK, BV, TDOT, STAGES, OPERAND, PRECISION)
    if ORDER == "one":
        leaving = _row_dots(dw, k, EW, PRECISION) * to_end
        dw = (dw * (to_end * beta)[:, None]).to(OPERAND)
    dq *= read_q[:, None]
    reads = _row_dots(dq, q, EW, PRECISION)
    if ORDER == "joint":
        y, x, dg, d_beta, along_q, along_k = _joint(y, x, q, k, factors, cell, norm_q, norm_k, high, OPERAND)
        more_dg, more_beta = 0.0, 0.0
    else:
        y, dg, d_beta, along_q = _pairs(y, q, k, factors, cell, norm_q, high, low, DELTA, False, OPERAND, PRECISION)
    dq = tl.dot(y, k, dq, PRECISION)
    if ROUND & 4:
        along_q += 0.0 * (dg + d_beta)
    if NORMALIZE:
        dq = _less(dq, (reads + along_q) * norm_q * norm_q / (scale * scale), q, EW, PRECISION)
    store_tokens(dq_out, dq.to(OPERAND), place, column, H, K)
    if ORDER == "two" and DELTA:
        x, more_dg, more_beta, along_k = _pairs(x, k, k, factors, cell, -norm_k, high, low, DELTA, True, OPERAND, PRECISION)
    if ROUND & 2:
        inner = tl.dot(tl.trans(y), q, input_precision=PRECISION)
        if DELTA and ORDER == "two":
            inner = tl.dot(tl.trans(x), k, tl.dot(x, k, inner, PRECISION), PRECISION)
        inner = inner.to(OPERAND)
    if ORDER != "one":
        _, late, _, dk, dw, through = _loop(src, cell, place, column, (58 if ORDER == "split" else 56) & M, H, K, V, E, STRIDED, BK, BV, TDOT, STAGES, OPERAND, PRECISION)
        leaving = _row_dots(dw, k, EW, PRECISION) * to_end
        dw *= (to_end * beta)[:, None]
    if DELTA:
        recalled = _row_dots(dk, k, EW, PRECISION) * read_k
        dw += dk * read_k[:, None]
    if ROUND & 2:
        dw += inner
    else:
        dw = tl.dot(tl.trans(y), q, dw.to(tl.float32), PRECISION)
    d_beta += leaving
    if DELTA:
        if ORDER == "split":
            x, more_dg, more_beta, along_k = _pairs(late, k, k, factors, cell, -norm_k, high, low, DELTA, True, OPERAND, PRECISION)
        if ORDER == "split" or not ROUND & 2:
            dw = tl.dot(tl.trans(x), k, tl.dot(x, k, dw, PRECISION), PRECISION)
        reads, dg, d_beta = reads + recalled, dg + more_dg, d_beta + more_beta
    if NORMALIZE:
        dw = _less(dw, (along_k + recalled + beta * d_beta) * norm_k * norm_k, k, EW, PRECISION)
    store_tokens(dk_out, dw.to(OPERAND), place, column, H, K)

    if DELTA:
        store_per_token(d_beta_out, d_beta, place, key_block, H, KEY_BLOCKS)
    # The last token's write crosses no gate of this chunk, and would drown the small dg of steep ones.
    leaving = tl.where(tl.arange(0, C) < place[2] - 1, beta * leaving, 0.0)
    dg += tl.cumsum(reads - leaving, 0, reverse=True) + tl.sum(leaving, 0) + decay * tl.sum(through, 0)
    store_per_token(dg_out, tl.where(in_base_2(gates) <= FLOOR, 0.0, dg), place, key_block, H, KEY_BLOCKS)
