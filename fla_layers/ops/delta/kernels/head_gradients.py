"""Last stage of the backward pass for one gate a head, parallel over chunks and tiles of K.

A gate weighs every path across it: from a write or the incoming state before it, to a read or the outgoing state after.
"""

import triton
import triton.language as tl

from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import FLOOR, factor, in_base_2, load_per_token, pair_decays, store_per_token
from fla_layers.ops.recurrence.access import C, load_heads, load_state, load_tokens, locate_cell, store_tokens
from fla_layers.ops.recurrence.masks import diagonal, strictly_causal


@triton.jit
def _row_dots(a, b, EW: tl.constexpr, PRECISION: tl.constexpr):
    if EW:
        return tl.sum(a * b, 1)
    else:
        return tl.sum(diagonal(tl.dot(a.to(b.dtype), tl.trans(b), input_precision=PRECISION)), 1)


@triton.jit
def _less(dx, along, x, EW: tl.constexpr, PRECISION: tl.constexpr):
    if EW:
        return dx - along[:, None] * x
    else:
        return tl.dot(diagonal(-along[:, None] + tl.zeros([C, C], tl.float32)).to(x.dtype), x, dx, PRECISION)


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
    ORDER: tl.constexpr, EW: tl.constexpr, TDOT: tl.constexpr, PREFETCH: tl.constexpr, STAGES: tl.constexpr,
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
            _prefetch(raw[i], (cell // H * V * H + place[1]) * K, V, H * K, K, V)
    beta = load_per_token(beta_in, place, H) if DELTA else tl.full([C], 1.0, tl.float32)
    gates = load_per_token(g_in, place, H)
    norm_q, norm_k = factor(factors, cell, rows.NORM_Q), factor(factors, cell, rows.NORM_K)
    high, low = factor(factors, cell, rows.HIGH), factor(factors, cell, rows.LOW)
    y, x = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32)
    through = tl.zeros([BV, BV], tl.float32) if TDOT else tl.zeros([BV], tl.float32)

    if ORDER == "channels":
        q, k = load_heads(q_in, place, column, BK, QKV[0]).to(OPERAND), load_heads(k_in, place, column, BK, QKV[1]).to(OPERAND)
        dq, dk, dw = tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32)
        for offset in tl.range(0, V, BV, num_stages=STAGES):
            e, do = load_heads(errors_in, place, offset, BV, E).to(OPERAND), load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND)
            s, ds = load_state(states_in, cell, offset, column, BV, BK, H, K, V), load_state(d_states_in, cell, offset, column, BV, BK, H, K, V)
            y, dq, dw = tl.dot(do, tl.trans(e), y), tl.dot(tl.trans(s), tl.trans(do), dq), tl.dot(tl.trans(ds), tl.trans(e), dw)
            if DELTA:
                dv = load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND)
                x, dk = tl.dot(dv, tl.trans(e), x), tl.dot(tl.trans(s), tl.trans(dv), dk)
            through = tl.dot(s, tl.trans(ds), through) if TDOT else through + tl.sum(s.to(tl.float32) * ds.to(tl.float32), 1)
        decays = pair_decays(high, low, OPERAND) * norm_k[None, :]
        y *= decays * norm_q[:, None]
        pairs = y * tl.dot(q, tl.trans(k))
        own, pairs = tl.sum(diagonal(pairs), 1), strictly_causal(pairs)
        as_query, y = tl.sum(pairs * beta[None, :], 1), (y * beta[None, :]).to(OPERAND)
        as_key = tl.zeros([C], tl.float32)
        if DELTA:
            x = strictly_causal(x * decays * -norm_k[:, None])
            key_pairs = x * tl.dot(k, tl.trans(k))
            as_key, x = tl.sum(key_pairs * beta[None, :], 1), (x * beta[None, :]).to(OPERAND)
            pairs += key_pairs
        written = tl.sum(pairs, 0)
        q, k = tl.trans(q), tl.trans(k)
        dq *= factor(factors, cell, rows.READ_Q)[None, :]
        as_query += tl.sum(dq * q, 0)
        dq = tl.dot(k, tl.trans(y), dq)
        if NORMALIZE:
            dq -= ((as_query + beta * own) * norm_q * norm_q / (scale * scale))[None, :] * q
        store_tokens(dq_out, tl.trans(dq.to(OPERAND)), place, column, H, K)
        leaving = tl.sum(dw * k, 0) * factor(factors, cell, rows.TO_END)
        dw *= factor(factors, cell, rows.WRITE)[None, :]
        if DELTA:
            dk *= -factor(factors, cell, rows.READ_K)[None, :]
            as_key += tl.sum(dk * k, 0)
            dw = tl.dot(k, x, tl.dot(k, tl.trans(x), dw + dk))
        dw = tl.dot(q, y, dw)
        d_beta = written + own + leaving
        if NORMALIZE:
            dw -= ((as_key + beta * d_beta) * norm_k * norm_k)[None, :] * k
        store_tokens(dk_out, tl.trans(dw.to(OPERAND)), place, column, H, K)
    else:
        dq, dk, dw = tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32)
        as_key, written = tl.zeros([C], tl.float32), tl.zeros([C], tl.float32)
        if ORDER == "once":
            q, k = load_heads(q_in, place, column, BK, QKV[0]).to(OPERAND), load_heads(k_in, place, column, BK, QKV[1]).to(OPERAND)
        for phase in tl.static_range(2):
            if (phase == 0) == (ORDER == "keys"):
                if ORDER != "once" or DELTA:
                  for offset in tl.range(0, V, BV, num_stages=STAGES):
                    e = load_heads(errors_in, place, offset, BV, E).to(OPERAND)
                    s = load_state(states_in, cell, offset, column, BV, BK, H, K, V)
                    if ORDER != "once":
                        ds = load_state(d_states_in, cell, offset, column, BV, BK, H, K, V)
                        dw = tl.dot(e, ds, dw, PRECISION)
                    if DELTA:
                        dv = load_tokens(dv_in, place, offset, BV, H, V).to(OPERAND)
                        x, dk = tl.dot(dv, tl.trans(e), x, PRECISION), tl.dot(dv, s, dk, PRECISION)
                    if ORDER != "once":
                        through = tl.dot(s, tl.trans(ds), through, PRECISION) if TDOT else through + tl.sum(s.to(tl.float32) * ds.to(tl.float32), 1)
                if ORDER != "once":
                    k = load_heads(k_in, place, column, BK, QKV[1]).to(OPERAND)
                if ORDER == "queries":
                    q = load_heads(q_in, place, column, BK, QKV[0]).to(OPERAND)
                leaving = _row_dots(dw, k, EW, PRECISION) * factor(factors, cell, rows.TO_END)
                dw *= factor(factors, cell, rows.WRITE)[:, None]
                if DELTA:
                    dk *= -factor(factors, cell, rows.READ_K)[:, None]
                    dw += dk
                    as_key = _row_dots(dk, k, EW, PRECISION)
                    x = strictly_causal(x * pair_decays(high, low, OPERAND) * norm_k[None, :] * -norm_k[:, None])
                    pairs = x * tl.dot(k, tl.trans(k), input_precision=PRECISION)
                    as_key += tl.sum(pairs * beta[None, :], 1)
                    written += tl.sum(pairs, 0)
                    x = (x * beta[None, :]).to(OPERAND)
                    dw = tl.dot(tl.trans(x), k, tl.dot(x, k, dw, PRECISION), PRECISION)
            else:
                for offset in tl.range(0, V, BV, num_stages=STAGES):
                    e, do = load_heads(errors_in, place, offset, BV, E).to(OPERAND), load_tokens(d_output_in, place, offset, BV, H, V).to(OPERAND)
                    s = load_state(states_in, cell, offset, column, BV, BK, H, K, V)
                    if ORDER == "once":
                        ds = load_state(d_states_in, cell, offset, column, BV, BK, H, K, V)
                        through = tl.dot(s, tl.trans(ds), through, PRECISION) if TDOT else through + tl.sum(s.to(tl.float32) * ds.to(tl.float32), 1)
                        dw = tl.dot(e, ds, dw, PRECISION)
                    y, dq = tl.dot(do, tl.trans(e), y, PRECISION), tl.dot(do, s, dq, PRECISION)
                if ORDER != "once":
                    q = load_heads(q_in, place, column, BK, QKV[0]).to(OPERAND)
                if ORDER == "queries":
                    k = load_heads(k_in, place, column, BK, QKV[1]).to(OPERAND)
                y *= pair_decays(high, low, OPERAND) * norm_k[None, :] * norm_q[:, None]
                pairs = y * tl.dot(q, tl.trans(k), input_precision=PRECISION)
                own, pairs = tl.sum(diagonal(pairs), 1), strictly_causal(pairs)
                as_query, y = tl.sum(pairs * beta[None, :], 1), (y * beta[None, :]).to(OPERAND)
                written += tl.sum(pairs, 0)
                dq *= factor(factors, cell, rows.READ_Q)[:, None]
                as_query += _row_dots(dq, q, EW, PRECISION)
                dq = tl.dot(y, k, dq, PRECISION)
                if NORMALIZE:
                    dq = _less(dq, (as_query + beta * own) * norm_q * norm_q / (scale * scale), q, EW, PRECISION)
                store_tokens(dq_out, dq.to(OPERAND), place, column, H, K)
        dw = tl.dot(tl.trans(y), q, dw, PRECISION)
        d_beta = written + own + leaving
        if NORMALIZE:
            dw = _less(dw, (as_key + beta * d_beta) * norm_k * norm_k, k, EW, PRECISION)
        store_tokens(dk_out, dw.to(OPERAND), place, column, H, K)

    if TDOT:
        through = tl.sum(diagonal(through), 1)
    if DELTA:
        store_per_token(d_beta_out, d_beta, place, key_block, H, KEY_BLOCKS)
    # The last token's write crosses no gate of this chunk, and would drown the small dg of steep ones.
    leaving = tl.where(tl.arange(0, C) < place[2] - 1, beta * leaving, 0.0)
    dg = tl.cumsum(as_query + as_key - beta * written - leaving, 0, reverse=True) + tl.sum(leaving, 0)
    dg += factor(factors, cell, rows.DECAY) * tl.sum(through, 0)
    store_per_token(dg_out, tl.where(in_base_2(gates) <= FLOOR, 0.0, dg), place, key_block, H, KEY_BLOCKS)
