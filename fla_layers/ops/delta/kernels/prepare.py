"""First stage for one gate a head, parallel over chunks: each token's factors, and the delta rule's two matrices."""

import triton
import triton.language as tl

from fla_layers.ops.delta.kernels.factors import gate_sums, load_per_token, pair_decays, store_factors
from fla_layers.ops.delta.kernels.solve import inverse_norm, store_solved
from fla_layers.ops.recurrence.access import C, load_heads, locate_cell
from fla_layers.ops.recurrence.masks import diagonal_of


@triton.jit(do_not_specialize=["sequences", "length"])
def head_prepare_kernel(
    q_in: tl.tensor, k_in: tl.tensor, g_in: tl.tensor, beta_in: tl.tensor, boundaries: tl.tensor,
    factors_out: tl.tensor, scores_out: tl.tensor, solve_out: tl.tensor, scale: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, H: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr, BK: tl.constexpr, NORMALIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0).to(tl.int64)
    place = locate_cell(cell, boundaries, sequences, length, H)
    gates = load_per_token(g_in, place, H)
    if beta_in is None:
        store_factors(factors_out, cell, gate_sums(gates), 1.0, 1.0, 1.0, scale)
    else:
        beta, zeros = load_per_token(beta_in, place, H), tl.zeros([C, C], tl.float32)
        scores, overlaps, squares = zeros, zeros, zeros
        for column in range(0, K, BK):
            q, k = load_heads(q_in, place, column, BK, QKV[0]), load_heads(k_in, place, column, BK, QKV[1])
            if NORMALIZE:
                squares = tl.dot(q, tl.trans(q), squares, PRECISION)
            scores, overlaps = tl.dot(q, tl.trans(k), scores, PRECISION), tl.dot(k, tl.trans(k), overlaps, PRECISION)
        norm_q, norm_k = inverse_norm(diagonal_of(squares), NORMALIZE), inverse_norm(diagonal_of(overlaps), NORMALIZE)
        sums = gate_sums(gates)
        store_factors(factors_out, cell, sums, norm_q, norm_k, beta, scale)
        high, low = sums[0], sums[1]
        decays = pair_decays((high[:, None], low[:, None]), (high[None, :], low[None, :]), solve_out.dtype.element_ty)
        decays *= (norm_k * beta)[None, :]
        scores, overlaps = scores * decays * (norm_q * scale)[:, None], overlaps * decays * norm_k[:, None]
        store_solved(scores_out, solve_out, cell, scores, overlaps, NORMALIZE, PRECISION)
