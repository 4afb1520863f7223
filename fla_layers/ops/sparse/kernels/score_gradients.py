"""The backward pass of "linear" and "relu" scores, with the same division of work as that of attention."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.kernels.layout import load_vectors, store_vectors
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
from fla_layers.ops.sparse.kernels.scatter import Product, bind_scatter, scatter_pieces, scatter_targets
from fla_layers.ops.sparse.kernels.walks import next_keys, next_rows, own_keys, own_rows, seen_by, sees
from fla_layers.ops.sparse.records import QueryGradients, Scoring
from fla_layers.runtime.launch import Launch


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
