"""First stage for KDA, parallel over chunks. A gate for each channel has to be folded into q and k."""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import sums_after, tile_cumsum
from fla_layers.ops.delta.kernels.factors import in_base_2, load_per_token, store_factors
from fla_layers.ops.delta.kernels.levels import TOP_LEVEL, level_factors
from fla_layers.ops.delta.kernels.solve import inverse_norm, store_solved
from fla_layers.ops.recurrence.access import C, in_prepared, load_tile, locate_cell, store_tokens
from fla_layers.ops.recurrence.masks import diagonal, diagonal_of

QUERIES, READ_KEYS, WRITE_KEYS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the parts of `Prepared.decayed`


@triton.jit
def in_decayed(cell: tl.tensor, PART: tl.constexpr) -> tl.tuple:
    return in_prepared(cell * 3 + PART)


@triton.jit(do_not_specialize=["sequences", "length"])
def channel_prepare_kernel(
    q_in: tl.tensor, k_in: tl.tensor, g_in: tl.tensor, beta_in: tl.tensor, boundaries: tl.tensor,
    factors_out: tl.tensor, scores_out: tl.tensor, solve_out: tl.tensor, decayed_out: tl.tensor, decay_out: tl.tensor,
    scale: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr,
    BK: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    OPERAND: tl.constexpr = solve_out.dtype.element_ty
    COARSE: tl.constexpr = OPERAND.is_bf16()
    cell, sources, zeros = tl.program_id(0).to(tl.int64), (q_in, k_in, g_in), tl.zeros([C, C], tl.float32)
    place = locate_cell(cell, boundaries, sequences, length, H)
    q_squares, k_squares, own = tl.zeros([C], tl.float32), tl.zeros([C], tl.float32), tl.zeros([C], tl.float32)
    beta, products = load_per_token(beta_in, place, H), (zeros, zeros)
    for column in tl.range(0, K, BK, disable_licm=True):
        q, k, gates = load_tile(sources, place, column, BK, H, K, QKV)
        gates = in_base_2(gates)
        q_squares += diagonal_of(tl.dot(tl.trans(q), q, input_precision=PRECISION))
        k_squares += diagonal_of(tl.dot(tl.trans(k), k, input_precision=PRECISION))
        own += diagonal_of(tl.dot(tl.trans(q), k, input_precision=PRECISION))
        channels = column + tl.arange(0, BK)
        tl.store(decay_out + cell * K + channels, tl.exp2(tl.sum(gates, 1)), channels < K)
        from_start = tl.exp2(tile_cumsum(gates, COARSE))
        store_tokens(decayed_out, tl.trans((q * from_start).to(OPERAND)), in_decayed(cell, QUERIES), column, 1, K)
        store_tokens(decayed_out, tl.trans((k * from_start).to(OPERAND)), in_decayed(cell, READ_KEYS), column, 1, K)
        to_end = tl.exp2(sums_after(gates, COARSE))
        store_tokens(decayed_out, tl.trans((k * to_end).to(OPERAND)), in_decayed(cell, WRITE_KEYS), column, 1, K)

    # Apart from the loop above, which has no registers left for the products.
    for column in tl.range(0, K, BK, disable_licm=True):
        is_done = False
        for level in tl.range(TOP_LEVEL, -1, -1, disable_licm=True):
            if not is_done:
                q, k, gates = load_tile(sources, place, column, BK, H, K, QKV)
                products, is_done = _add_level(products, q, k, in_base_2(gates), level, OPERAND, PRECISION)

    scores, overlaps = products[0] + diagonal(own[:, None] + zeros), products[1]
    norm_q, norm_k = inverse_norm(q_squares, NORMALIZE), inverse_norm(k_squares, NORMALIZE)
    zeros = tl.zeros([C], tl.float32)
    store_factors(factors_out, cell, (zeros, zeros, zeros, zeros), norm_q, norm_k, beta, scale)
    weights = (norm_k * beta)[None, :]
    scores, overlaps = scores * weights * (norm_q * scale)[:, None], overlaps * weights * norm_k[:, None]
    store_solved(scores_out, solve_out, cell, scores, overlaps, NORMALIZE, PRECISION)


@triton.jit
def _add_level(
    products: tl.tuple, q: tl.tensor, k: tl.tensor, gates: tl.tensor, level: tl.tensor, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds a level's pairs to the decayed products of q and of k with k. Also returns whether it is the last."""
    reads, writes, pairs, is_last = level_factors(gates, level, OPERAND.is_bf16())
    queries, readers = tl.trans((q * reads).to(OPERAND)), tl.trans((k * reads).to(OPERAND))
    scores, overlaps, writers = products[0], products[1], (k * writes).to(OPERAND)
    scores = tl.where(pairs, tl.dot(queries, writers, scores, PRECISION), scores)
    return (scores, tl.where(pairs, tl.dot(readers, writers, overlaps, PRECISION), overlaps)), is_last
