"""Attention over a band or a list, and its gradients.

A score's gradient is its weight times (d_output . value - baseline). The pass over queries leaves each row's baseline
and base-2 lse side by side in `terms`, for the pass over keys. Lists of single keys have no such pass: their weights
and gradients go to `scatter`.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention import Results
from fla_layers.ops.attention.kernels.layout import load_vectors, store_vectors
from fla_layers.ops.attention.kernels.softmax import LOG2_E, LOWEST, absorb, add_sink, finish, may_fuse, row_terms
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
from fla_layers.ops.sparse.kernels.place import load_either, load_pair
from fla_layers.ops.sparse.kernels.scatter import Product, bind_scatter, scatter_pieces, scatter_targets
from fla_layers.ops.sparse.kernels.walks import next_keys, next_rows, own_keys, own_rows, rows_of, seen_by, sees
from fla_layers.ops.sparse.pattern import Part
from fla_layers.ops.sparse.records import QueryGradients
from fla_layers.runtime.launch import Launch


@triton.jit(do_not_specialize=LENGTHS)
def sparse_outputs_kernel(
    output: tl.tensor, lse: tl.tensor, sink: tl.tensor, v: tl.tensor, scale: tl.tensor,
    q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple,
) -> None:  # fmt: skip
    own = own_rows(tables, band, sequences, queries, keys, S)
    index, present = own.rows.index, own.rows.present
    query_tile = load_vectors(q + index * S.K, present, S.K, S.BD)
    peak, total = tl.full([S.BM], LOWEST, tl.float32), tl.zeros([S.BM], tl.float32)
    result = tl.zeros([S.BM, S.BD], tl.float32)

    for EDGE in tl.static_range(1 if S.BLOCK else 0, 2):
        for step in tl.range(steps_of(own.walk, EDGE), disable_licm=S.CROWDED):
            column, key, wanted = next_keys(own, step, tables, band, EDGE, S)
            key_tile, value_tile = load_pair(k, v, key, wanted, S)
            scores = tl.dot(query_tile, tl.trans(key_tile), input_precision=S.PRECISION) * (scale * LOG2_E)
            if EDGE:
                scores = tl.where(sees(own, column, wanted, S), scores, -float("inf"))
            peak, total, result = absorb(peak, total, result, scores, value_tile, S.PRECISION)

    result, result_lse = finish(peak, total, result)
    if sink is not None:
        result, result_lse = add_sink(result, result_lse, tl.load(sink + index % (S.H * S.G), present, 0.0))
    store_vectors(output + index * S.V, result, present, S.V)
    tl.store(lse + index, result_lse, present)


def bind_attend(q: Tensor, part: Part, scale: float) -> Callable[..., tuple[Tensor, Tensor]]:
    grid, rows, size = over_queries(q, part, tiles_for(q, part).outputs), q.shape[:3], part.values.shape[3]
    launch = grid.bind(sparse_outputs_kernel, enable_fp_fusion=may_fuse(scale))

    def attend(q: Tensor, part: Part, sink: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        output, lse = q.new_empty(*rows, size), q.new_empty(rows, dtype=torch.float32)
        launch(output, lse, sink, part.v, scale, *operands(q, part))
        return output, lse

    return attend


@triton.jit(do_not_specialize=LENGTHS)
def sparse_query_gradients_kernel(
    dq: tl.tensor, baselines: tl.tensor, terms: tl.tensor, kept_d_scores: tl.tensor, kept_weights: tl.tensor,
    output: tl.tensor, lse: tl.tensor, d_output: tl.tensor, d_lse: tl.tensor, v: tl.tensor, scale: tl.tensor,
    q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple, ADD: tl.constexpr,
) -> None:  # fmt: skip
    own = own_rows(tables, band, sequences, queries, keys, S)
    index, present = own.rows.index, own.rows.present
    query_tile = load_vectors(q + index * S.K, present, S.K, S.BD)
    d_tile = load_vectors(d_output + index * S.V, present, S.V, S.BD)
    baseline = tl.sum(d_tile.to(tl.float32) * load_vectors(output + index * S.V, present, S.V, S.BD).to(tl.float32), 1)
    if d_lse is not None:
        baseline -= tl.load(d_lse + index, present, 0.0)
    log_total, baseline = row_terms(tl.load(lse + index, present, 0.0), baseline)
    tl.store(baselines + index, baseline, present)
    if terms is not None:
        tl.store(terms + index[:, None] * 2 + tl.arange(0, 2), tl.join(baseline, log_total), present[:, None])

    if S.CROWDED and v is None:
        # Two warp groups would each compute both products whole. As one of twice the rows, they share it. Queries and
        # output gradients take turns by eights, since a thread holds rows that far apart.
        row = tl.arange(0, 2 * S.BM)
        both = load_either(row // 8 % 2 == 0, q, d_output, rows_of(own, row // 16 * 8 + row % 8, band, S), S)

    result = tl.zeros([S.BM, S.BD], tl.float32)
    for EDGE in tl.static_range(1 if S.BLOCK else 0, 2):
        for step in tl.range(steps_of(own.walk, EDGE), disable_licm=S.CROWDED):
            column, key, wanted = next_keys(own, step, tables, band, EDGE, S)
            key_tile, value_tile = load_pair(k, v, key, wanted, S)
            if S.CROWDED and v is None:
                products = tl.dot(both, tl.trans(key_tile), input_precision=S.PRECISION).reshape(S.BM // 8, 2, 8, S.BN)
                scores, d_weights = tl.split(products.permute(0, 2, 3, 1).reshape(S.BM, S.BN, 2))
            else:
                scores = tl.dot(query_tile, tl.trans(key_tile), input_precision=S.PRECISION)
                d_weights = tl.dot(d_tile, tl.trans(value_tile), input_precision=S.PRECISION)
            scores *= scale * LOG2_E
            if EDGE:
                scores = tl.where(sees(own, column, wanted, S), scores, -float("inf"))
            weights = tl.exp2(scores - log_total[:, None])
            d_scores = (weights * (d_weights - baseline[:, None])).to(key_tile.dtype)
            result = tl.dot(d_scores, key_tile, result, input_precision=S.PRECISION)
            if kept_d_scores is not None:
                slots = tables.top_k * S.BLOCK
                target, inside = index[:, None] * slots + column, present[:, None] & (column < slots)
                tl.store(kept_d_scores + target, d_scores, inside)
                tl.store(kept_weights + target, weights, inside)

    result *= scale
    if ADD:
        result += load_vectors(dq + index * S.K, present, S.K, S.BD)
    store_vectors(dq + index * S.K, result, present, S.K)


@triton.jit(do_not_specialize=[*LENGTHS, "key_count"])
def sparse_key_gradients_kernel(
    dk: tl.tensor, dv: tl.tensor, key_count: tl.tensor, terms: tl.tensor, d_output: tl.tensor,
    v: tl.tensor, scale: tl.tensor, readers: tl.tuple, q: tl.tensor, k: tl.tensor, tables: tl.tuple, band: tl.tuple,
    sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple,
) -> None:  # fmt: skip
    own = own_keys(readers, tables, band, sequences, queries, keys, S)
    key_tile, value_tile = load_pair(k, v, own.index, own.used, S)

    # Scores are [keys, rows] here, so that no product has to be transposed.
    key_result, value_result = tl.zeros([S.BN, S.BD], tl.float32), tl.zeros([S.BN, S.BD], tl.float32)
    for EDGE in tl.static_range(1 if S.BLOCK else 0, 2):
        for step in tl.range(steps_of(own.walk, EDGE) * S.HEAD_TILES, disable_licm=S.CROWDED):
            rows, _ = next_rows(own, step, tl.arange(0, S.BM), readers, tables, band, EDGE, S)
            if v is None:
                # Queries and output gradients take turns in one tile. Triton would not share an accumulator among
                # warps if one product fed the next, and 512 channels only fit when it does.
                row = tl.arange(0, 2 * S.BM)
                twice, _ = next_rows(own, step, row // 2, readers, tables, band, EDGE, S)
                both = load_either(row % 2 == 0, q, d_output, twice, S)
                products = tl.dot(key_tile, tl.trans(both), input_precision=S.PRECISION)
                scores, d_weights = tl.split(tl.reshape(products, [S.BN, S.BM, 2]))
            else:
                query_tile, d_tile = load_pair(q, d_output, rows.index, rows.present, S)
                scores = tl.dot(key_tile, tl.trans(query_tile), input_precision=S.PRECISION)
                d_weights = tl.dot(value_tile, tl.trans(d_tile), input_precision=S.PRECISION)
            pair = tl.load(terms + rows.index[:, None] * 2 + tl.arange(0, 2), rows.present[:, None], 0.0)
            baseline, log_total = tl.split(pair)
            weights = tl.exp2(scores * (scale * LOG2_E) - log_total)
            if EDGE:
                weights = tl.where(seen_by(own, rows), weights, 0.0)
            d_scores = weights * (d_weights - baseline)
            if v is None:
                factors = tl.reshape(tl.join(d_scores * scale, weights), [S.BN, 2 * S.BM])
                key_result = tl.dot(factors.to(both.dtype), both, key_result, input_precision=S.PRECISION)
            else:
                value_result = tl.dot(weights.to(d_tile.dtype), d_tile, value_result, input_precision=S.PRECISION)
                key_result = tl.dot(d_scores.to(d_tile.dtype), query_tile, key_result, input_precision=S.PRECISION)

    if S.CROWDED:  # a zero that the compiler cannot see makes it find the keys again, and not keep them in registers
        own = own_keys(readers, tables, band, sequences, queries, keys + tl.program_id(2), S)
    target = tl.program_id(1).to(tl.int64) * key_count + own.index
    if v is not None:
        key_result *= scale
        store_vectors(dv + target * S.V, tl.where(own.used[:, None], value_result, 0.0), own.stored, S.V)
    store_vectors(dk + target * S.K, tl.where(own.used[:, None], key_result, 0.0), own.stored, S.K)


def bind_attend_backward(q: Tensor, part: Part, add: bool) -> Callable[..., list[Tensor]]:
    """For the gradients of the part's k and v. With `add`, `into.dq` holds another part's share already."""
    if needs_atomics(part):
        return _in_pieces
    over_rows, key_count = _bind_query_gradients(q, part, add), part.k.shape[:3].numel()
    launch, splits = over_keys(sparse_key_gradients_kernel, q, part)
    dtype = q.dtype if splits == 1 else torch.float32

    def backward(q: Tensor, part: Part, results: Results, scale: float, into: QueryGradients, _: bool) -> list[Tensor]:
        terms, shared = results.lse.new_empty(*results.lse.shape, 2), operands(q, part)
        over_rows(*into, terms, None, None, *results, part.v, scale, *shared)
        readers = readers_of(q, part)
        shares = [x.new_empty(splits, *x.shape, dtype=dtype) for x in part.keys_and_values]
        launch(shares[0], shares[-1], key_count, terms, results.d_output, part.v, scale, readers, *shared)
        return [x[0] if splits == 1 else x.sum(0) for x in shares]

    return backward


def _in_pieces(q: Tensor, part: Part, results: Results, scale: float, into: QueryGradients, add: bool) -> list[Tensor]:
    totals = [torch.zeros_like(x, dtype=torch.float32) for x in part.keys_and_values]
    for piece in scatter_pieces(q, part):
        own = Results(*(x if x is None else piece.of(x) for x in results))  # type: ignore[arg-type]
        _add_piece(piece.of(q), piece.narrow(part, q), add, own, scale, into.narrow(piece), totals)
    return totals


@per_layout
def _add_piece(q: Tensor, part: Part, add: bool, *_: object) -> Callable[..., None]:
    over_rows, scatters = _bind_query_gradients(q, part, add), [bind_scatter(q, x, part) for x in part.keys_and_values]

    def run(
        q: Tensor, part: Part, _: bool, results: Results, scale: float, into: QueryGradients, totals: list[Tensor]
    ) -> None:
        d_scores, weights = (q.new_empty(*q.shape[:3], part.width) for _ in range(2))
        over_rows(*into, None, d_scores, weights, *results, part.v, scale, *operands(q, part))
        targets, of_keys, of_values = scatter_targets(q, part), Product(d_scores, q), Product(weights, results.d_output)
        scatters[0](totals[0], targets, of_keys, scale, of_values if part.v is None else None)
        if part.v is not None:
            scatters[1](totals[1], targets, of_values, 1.0, None)

    return run


def _bind_query_gradients(q: Tensor, part: Part, add: bool) -> Launch:
    return over_queries(q, part, tiles_for(q, part).query_gradients).bind(sparse_query_gradients_kernel, ADD=add)
