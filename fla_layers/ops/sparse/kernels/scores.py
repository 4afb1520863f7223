"""The scores of a `Scoring`, summed over heads, and the largest score in each block of keys.

The backward pass, of "linear" and "relu" scores, divides its work as that of attention does.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.kernels.layout import load_vectors, store_vectors
from fla_layers.ops.attention.kernels.softmax import LOG2_E
from fla_layers.ops.attention.kernels.visibility import steps_of
from fla_layers.ops.sparse.kernels.launches import (
    LENGTHS,
    needs_atomics,
    operands,
    over_keys,
    over_queries,
    per_layout,
    readers_of,
    tiles_for,
)
from fla_layers.ops.sparse.kernels.place import key_index, rows_at
from fla_layers.ops.sparse.kernels.scatter import Product, bind_scatter, scatter_pieces, scatter_targets
from fla_layers.ops.sparse.kernels.walks import next_keys, next_rows, own_keys, own_rows, seen_by, sees
from fla_layers.ops.sparse.pattern import Part
from fla_layers.ops.sparse.records import QueryGradients, Scoring
from fla_layers.ops.sparse.tiles import choose_splits
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import Launch


@triton.jit(do_not_specialize=[*LENGTHS, "width", "score_count"])
def head_sums_kernel(
    sums: tl.tensor, width: tl.tensor, score_count: tl.tensor, factors: tl.tensor, scale: tl.tensor,
    q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple, KIND: tl.constexpr,
) -> None:  # fmt: skip
    own = own_rows(tables, band, sequences, queries, keys, S)
    query_tile = load_vectors(q + own.rows.index * S.K, own.rows.present, S.K, S.BD)
    if KIND == "relu":
        weight = tl.load(factors + own.rows.index, own.rows.present, 0.0).to(tl.float32)
    elif KIND == "softmax":
        log_total = tl.load(factors + own.rows.index, own.rows.present, float("inf")) * LOG2_E
    token = tl.arange(0, S.BT)
    tokens = rows_at(own.place, own.first_token, token, token * 0, band, S)
    target = sums + own.head_tile.to(tl.int64) * score_count + tokens.group * width

    # Scores are [keys, rows], so that the sum over heads stays within a warp.
    for EDGE in tl.static_range(1 if S.BLOCK else 0, 2):
        for step in range(steps_of(own.walk, EDGE)):
            column, key, wanted = next_keys(own, step, tables, band, EDGE, S)
            key_tile = load_vectors(k + key * S.K, wanted, S.K, S.BD)
            terms = tl.dot(key_tile, tl.trans(query_tile), input_precision=S.PRECISION)
            if KIND == "relu":
                terms = tl.maximum(terms, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight
            elif KIND == "softmax":
                terms = tl.exp2(terms * (scale * LOG2_E) - log_total)
            result = tl.sum(tl.reshape(terms, [S.BN, S.BT, S.BG]), 2)
            seen = wanted[:, None] if S.BLOCK else column[:, None] < tokens.end
            tl.store(target + column[:, None], result if KIND == "softmax" else result * scale, seen)


@per_layout
def head_sums(scoring: Scoring, hidden: float | None) -> Callable[..., Tensor]:
    """[B, T, kv_heads, width] in float32. Hidden keys get `hidden`, or anything if that is None."""
    kind, q, _, part, scale = scoring
    grid, width = over_queries(q, part, tiles_for(q, part).scores), part.width
    shares, shape = grid.shape.HEAD_TILES, torch.Size([*q.shape[:2], grid.shape.H, width])
    splits = choose_splits(grid.programs, width // grid.shape.BN, gpu_info(q.device))
    launch = grid.bind(head_sums_kernel, splits, KIND=kind)

    def run(scoring: Scoring, hidden: float | None) -> Tensor:
        sums = scoring.q.new_empty(shares, *shape, dtype=torch.float32)
        if hidden is not None:
            sums.fill_(hidden / shares)
        launch(sums, width, shape.numel(), scoring.factors, scale, *operands(scoring.q, scoring.part))
        return sums[0] if shares == 1 else sums.sum(0)

    return run


@triton.jit(do_not_specialize=[*LENGTHS, "width"])
def block_peaks_kernel(
    peaks: tl.tensor, width: tl.tensor, q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    own = own_rows(tables, band, sequences, queries, keys, S)
    query_tile = load_vectors(q + own.rows.index * S.K, own.rows.present, S.K, S.BD)
    blocks = tl.maximum(tl.max(own.rows.end) - 1, 0) // SIZE
    share = tl.cdiv(blocks, tl.num_programs(1))
    first, end = tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, blocks)
    peak = tl.full([S.BM], -float("inf"), tl.float32)
    for step in range(first * S.KEY_TILES, end * S.KEY_TILES):
        block, tile = step // S.KEY_TILES, step % S.KEY_TILES
        within = tile * S.BN + tl.arange(0, S.BN)
        key = key_index(own.place, block * SIZE, within, band, S)
        key_tile = load_vectors(k + key * S.K, within < SIZE, S.K, S.BD)
        scores = tl.dot(query_tile, tl.trans(key_tile), input_precision=S.PRECISION)
        if SIZE < S.KEY_TILES * S.BN:
            scores = tl.where(within < SIZE, scores, -float("inf"))
        peak = tl.maximum(tl.where(tile == 0, -float("inf"), peak), tl.max(scores, 1))
        rows_done = tl.where(tile == S.KEY_TILES - 1, own.rows.present, False)
        tl.store(peaks + own.rows.index * width + block, peak, rows_done)


@per_layout
def block_peaks(q: Tensor, part: Part, size: int) -> Callable[..., Tensor]:
    """[B, T, heads, whole blocks] in float32. Only the blocks before a query's own are sure to be written."""
    grid, width = over_queries(q, part, tiles_for(q, part).scores), part.width // size
    grid = grid._replace(shape=grid.shape._replace(KEY_TILES=ceil_div(size, grid.shape.BN)))
    launch = grid.bind(block_peaks_kernel, choose_splits(grid.programs, width, gpu_info(q.device)), SIZE=size)

    def run(q: Tensor, part: Part, _: int) -> Tensor:
        peaks = q.new_empty(*q.shape[:3], width, dtype=torch.float32)
        launch(peaks, width, *operands(q, part))
        return peaks

    return run


@triton.jit(do_not_specialize=[*LENGTHS, "width"])
def index_query_gradients_kernel(
    dq: tl.tensor, d_weights: tl.tensor, kept: tl.tensor, d_sums: tl.tensor, width: tl.tensor,
    weights: tl.tensor, scale: tl.tensor, q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple,
) -> None:  # fmt: skip
    own = own_rows(tables, band, sequences, queries, keys, S)
    index, present = own.rows.index, own.rows.present
    weight = tl.full([S.BM], 1.0, tl.float32)
    if weights is not None:
        query_tile = load_vectors(q + index * S.K, present, S.K, S.BD)
        weight = tl.load(weights + index, present, 0.0).to(tl.float32)
    source = d_sums + (tl.min(own.rows.group) if S.BLOCK else own.rows.group[:, None]) * width

    result, d_weight = tl.zeros([S.BM, S.BD], tl.float32), tl.zeros([S.BM], tl.float32)
    for EDGE in tl.static_range(1 if S.BLOCK else 0, 2):
        for step in range(steps_of(own.walk, EDGE)):
            column, key, wanted = next_keys(own, step, tables, band, EDGE, S)
            key_tile = load_vectors(k + key * S.K, wanted, S.K, S.BD)
            d_terms = tl.load(source + column[None, :], sees(own, column, wanted, S), 0.0)
            d_terms = tl.broadcast_to(d_terms, [S.BM, S.BN])
            if weights is not None:
                terms = tl.dot(query_tile, tl.trans(key_tile), input_precision=S.PRECISION)
                d_terms = tl.where(terms > 0, d_terms, 0.0)
                d_weight += tl.sum(d_terms * terms, 1)
            result = tl.dot(d_terms.to(key_tile.dtype), key_tile, result, input_precision=S.PRECISION)
            if kept is not None:
                slots = tables.top_k * S.BLOCK
                inside = present[:, None] & (column < slots)
                tl.store(kept + index[:, None] * slots + column, d_terms * weight[:, None], inside)

    store_vectors(dq + index * S.K, result * (weight * scale)[:, None], present, S.K)
    tl.store(d_weights + index, d_weight * scale, present)


@triton.jit(do_not_specialize=[*LENGTHS, "width", "key_count"])
def index_key_gradients_kernel(
    dk: tl.tensor, key_count: tl.tensor, d_sums: tl.tensor, width: tl.tensor, weights: tl.tensor, scale: tl.tensor,
    readers: tl.tuple, q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple,
) -> None:  # fmt: skip
    own = own_keys(readers, tables, band, sequences, queries, keys, S)
    key_tile = load_vectors(k + own.index * S.K, own.used, S.K, S.BD)
    result = tl.zeros([S.BN, S.BD], tl.float32)
    for EDGE in tl.static_range(1 if S.BLOCK else 0, 2):
        for step in range(steps_of(own.walk, EDGE) * S.HEAD_TILES):
            rows, shift = next_rows(own, step, tl.arange(0, S.BM), readers, tables, band, EDGE, S)
            query_tile = load_vectors(q + rows.index * S.K, rows.present, S.K, S.BD)
            d_terms = tl.load(d_sums + (rows.group * width + shift) + own.key[:, None], seen_by(own, rows), 0.0)
            if weights is not None:
                terms = tl.dot(key_tile, tl.trans(query_tile), input_precision=S.PRECISION)
                d_terms = tl.where(terms > 0, d_terms * tl.load(weights + rows.index, rows.present, 0.0), 0.0)
            result = tl.dot(d_terms.to(query_tile.dtype), query_tile, result, input_precision=S.PRECISION)
    target = tl.program_id(1).to(tl.int64) * key_count + own.index
    store_vectors(dk + target * S.K, result * scale, own.stored, S.K)


@per_layout
def head_sums_backward(scoring: Scoring, *_: object) -> Callable[..., None]:
    """Adds to `dk`, which is in float32."""
    if needs_atomics(scoring.part):
        return _in_pieces
    over_rows = _bind_query_gradients(scoring)
    launch, splits = over_keys(index_key_gradients_kernel, scoring.q, scoring.part)

    def run(scoring: Scoring, d_sums: Tensor, into: QueryGradients, dk: Tensor) -> None:
        _, q, weights, part, scale = scoring
        over_rows(*into, None, d_sums, part.width, weights, scale, *operands(q, part))
        readers, shares = readers_of(q, part), dk.new_empty(splits, *dk.shape)
        launch(shares, dk.shape[:3].numel(), d_sums, part.width, weights, scale, readers, *operands(q, part))
        dk += shares[0] if splits == 1 else shares.sum(0)

    return run


def _in_pieces(scoring: Scoring, d_sums: Tensor, into: QueryGradients, dk: Tensor) -> None:
    for piece in scatter_pieces(scoring.q, scoring.part):
        _add_piece(scoring.narrow(piece), piece.of(d_sums), into.narrow(piece), dk)


@per_layout
def _add_piece(scoring: Scoring, *_: object) -> Callable[..., None]:
    over_rows, scatter = _bind_query_gradients(scoring), bind_scatter(scoring.q, scoring.part.k, scoring.part)

    def run(scoring: Scoring, d_sums: Tensor, into: QueryGradients, dk: Tensor) -> None:
        _, q, weights, part, scale = scoring
        d_terms = q.new_empty(*q.shape[:3], part.width)
        over_rows(*into, d_terms, d_sums, part.width, weights, scale, *operands(q, part))
        scatter(dk, scatter_targets(q, part), Product(d_terms, q), scale, None)

    return run


def _bind_query_gradients(scoring: Scoring) -> Launch:
    q, part = scoring.q, scoring.part
    return over_queries(q, part, tiles_for(q, part).query_gradients).bind(index_query_gradients_kernel)
