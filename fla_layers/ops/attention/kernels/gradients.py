"""The backward pass of one level without pages. Each gradient has one writer, so there are no atomics.

A score's gradient is its weight times (d_output . value - baseline). The first kernel leaves each row's baseline and
base-2 lse in `terms` [2, H, rows], where the second can load them in order.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.kernels.launches import bind_level, level_launch, tile_count, tiles_for
from fla_layers.ops.attention.kernels.layout import (
    LENGTHS,
    head_of_keys,
    load_vectors,
    locate_group,
    locate_keys,
    products_of,
    row_index,
    store_vectors,
)
from fla_layers.ops.attention.kernels.softmax import cap_slope, row_terms, scores_of
from fla_layers.ops.attention.kernels.visibility import (
    key_range,
    plan_walk,
    row_range,
    seen_by_any,
    steps_of,
    tile_start,
    visible_keys,
)
from fla_layers.ops.attention.records import AttentionLevel, Inputs, Results
from fla_layers.runtime.launch import allocator
from fla_layers.runtime.locate import search_chunk


@triton.jit
def _locate_terms(
    terms: tl.tensor, tokens: tl.tensor, first_query: tl.tensor, head: tl.tensor, H: tl.constexpr, G: tl.constexpr
) -> tl.tuple:
    head = head.to(tl.int64)
    return terms + (head * tokens + first_query) * G, terms + ((H + head) * tokens + first_query) * G


@triton.jit(do_not_specialize=[*LENGTHS, "tokens"])
def query_gradients_kernel(
    dq: tl.tensor, terms: tl.tensor, output: tl.tensor, lse: tl.tensor, d_output: tl.tensor, d_lse: tl.tensor,
    q: tl.tensor, k: tl.tuple, v: tl.tuple, tables: tl.tuple, later_keys: tl.tensor, tokens: tl.tensor,
    groups: tl.tensor, queries: tl.tensor, keys: tl.tensor, pages: tl.tensor, window: tl.tensor, scale: tl.tensor,
    softcap: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows see the most keys, so they start first
    head = program % H
    group, tile = search_chunk(program // H, BM, tables.query_boundaries, groups, queries, G)
    first_query, query_count, first_key, _, key_count = locate_group(group, tables, queries, keys, None)
    if tile >= tl.cdiv(query_count * G, BM):
        return

    row = tile * BM + tl.arange(0, BM)
    present, index = row < query_count * G, row_index(first_query, head, row, H, G)
    rows_at = q + index * K
    rows = load_vectors(rows_at, present, K, BK)
    d_rows_at = d_output + index * V
    d_rows = load_vectors(d_rows_at, present, V, BV)
    baseline = tl.sum(d_rows.to(tl.float32) * load_vectors(output + index * V, present, V, BV).to(tl.float32), 1)
    if d_lse is not None:
        baseline -= tl.load(d_lse + index, present, 0.0)
    log_total, baseline = row_terms(tl.load(lse + index, present, 0.0), baseline)
    baselines, log_totals = _locate_terms(terms, tokens, first_query, head, H, G)
    tl.store(baselines + row, baseline, present)
    tl.store(log_totals + row, log_total, present)

    begin, end = visible_keys(row // G, first_query, query_count, key_count, window, later_keys, CAUSAL)
    seen = key_range(begin, end, present, window)
    walk = plan_walk(seen, 0, 1, BN)
    k_head, v_head = head_of_keys(k, group, first_key, head, tables), head_of_keys(v, group, first_key, head, tables)
    result = tl.zeros([BM, BK], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(steps_of(walk, EDGE)):
            start = tile_start(walk, step, EDGE, BN)
            key = start + tl.arange(0, BN)
            wanted = seen_by_any(key, seen) if EDGE else None
            keys_at = locate_keys(k_head, start, None, None, BN)
            key_tile = load_vectors(keys_at, wanted, K, BK)
            values_at = locate_keys(v_head, start, None, None, BN)
            value_tile = load_vectors(values_at, wanted, V, BV)
            products = products_of(rows, rows_at, present, key_tile, keys_at, wanted, K, PRECISION)
            scores = scores_of(products, scale, softcap)
            d_weights = products_of(d_rows, d_rows_at, present, value_tile, values_at, wanted, V, PRECISION)
            if EDGE:
                scores = tl.where((key >= begin[:, None]) & (key < end[:, None]), scores, -float("inf"))
            d_scores = tl.exp2(scores - log_total[:, None]) * (d_weights - baseline[:, None])
            if softcap is not None:
                d_scores *= cap_slope(products, scale, softcap)
            result = tl.dot(d_scores.to(rows.dtype), key_tile, result, input_precision=PRECISION)
    store_vectors(dq + index * K, result * scale, present, K)


@triton.jit(do_not_specialize=[*LENGTHS, "tokens"])
def key_gradients_kernel(
    dk: tl.tensor, dv: tl.tensor, terms: tl.tensor, d_output: tl.tensor,
    q: tl.tensor, k: tl.tuple, v: tl.tuple, tables: tl.tuple, later_keys: tl.tensor, tokens: tl.tensor,
    groups: tl.tensor, queries: tl.tensor, keys: tl.tensor, pages: tl.tensor, window: tl.tensor, scale: tl.tensor,
    softcap: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0) % H
    group, tile = search_chunk(tl.program_id(0) // H, BN, tables.key_boundaries, groups, keys, 1)
    first_query, query_count, first_key, stored, key_count = locate_group(group, tables, queries, keys, None)
    if tile >= tl.cdiv(stored, BN):
        return

    key = tile * BN + tl.arange(0, BN)
    used = key < key_count
    keys_at = locate_keys(head_of_keys(k, group, first_key, head, tables), tile * BN, None, None, BN)
    key_tile = load_vectors(keys_at, used, K, BK)
    values_at = locate_keys(head_of_keys(v, group, first_key, head, tables), tile * BN, None, None, BN)
    value_tile = load_vectors(values_at, used, V, BV)
    baselines, log_totals = _locate_terms(terms, tokens, first_query, head, H, G)
    end_key = tl.minimum(tile * BN + BN, key_count)
    walk = plan_walk(row_range(tile * BN, end_key, query_count, key_count, window, later_keys, G, CAUSAL), 0, 1, BM)

    # Scores are [keys, rows] here, so that no product has to be transposed.
    key_result, value_result = tl.zeros([BN, BK], tl.float32), tl.zeros([BN, BV], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(steps_of(walk, EDGE)):
            row = tile_start(walk, step, EDGE, BM) + tl.arange(0, BM)
            present = row < query_count * G if EDGE else None
            index = row_index(first_query, head, row, H, G)
            rows_at = q + index * K
            rows = load_vectors(rows_at, present, K, BK)
            d_rows_at = d_output + index * V
            d_rows = load_vectors(d_rows_at, present, V, BV)
            log_total = tl.load(log_totals + row, present, 0.0 if EDGE else None)
            baseline = tl.load(baselines + row, present, 0.0 if EDGE else None)
            products = products_of(key_tile, keys_at, used, rows, rows_at, present, K, PRECISION)
            scores = scores_of(products, scale, softcap)
            d_weights = products_of(value_tile, values_at, used, d_rows, d_rows_at, present, V, PRECISION)
            weights = tl.exp2(scores - log_total[None, :])
            d_scores = weights * (d_weights - baseline[None, :])
            if softcap is not None:
                d_scores *= cap_slope(products, scale, softcap)
            if EDGE:
                begin, end = visible_keys(row // G, first_query, query_count, key_count, window, later_keys, CAUSAL)
                visible = (key[:, None] >= begin) & (key[:, None] < end)
                weights, d_scores = tl.where(visible, weights, 0.0), tl.where(visible, d_scores, 0.0)
            value_result = tl.dot(weights.to(rows.dtype), d_rows, value_result, input_precision=PRECISION)
            key_result = tl.dot(d_scores.to(rows.dtype), rows, key_result, input_precision=PRECISION)

    target = (first_key + key) * H + head
    store_vectors(dk + target * K, tl.where(used[:, None], key_result * scale, 0.0), key < stored, K)
    store_vectors(dv + target * V, tl.where(used[:, None], value_result, 0.0), key < stored, V)


def bind_backward(inputs: Inputs, level: AttentionLevel, dq_dtype: torch.dtype) -> Callable[..., tuple[Tensor, ...]]:
    q, tiles, arguments_of = inputs.q, tiles_for(inputs), bind_level(level)
    tokens, kv_heads, has_keys = q.shape[:-2].numel(), level.k.shape[-2], level.k.numel() > 0
    programs = tile_count(level, q.shape[-3] * q.shape[-2] // kv_heads, tiles.query_gradients.rows) * kv_heads
    for_queries = level_launch(query_gradients_kernel, programs, inputs, level, tiles.query_gradients, tokens=tokens)
    programs = tile_count(level, level.max_keys, tiles.key_gradients.keys) * kv_heads
    for_keys = level_launch(key_gradients_kernel, programs, inputs, level, tiles.key_gradients, tokens=tokens)
    new_dk, new_dv = (allocator(x.shape, q.dtype, q.device) for x in (level.k, level.v))
    new_dq, new_terms = allocator(q.shape, dq_dtype, q.device), allocator((2, *q.shape[:-1]), torch.float32, q.device)

    def backward(inputs: Inputs, level: AttentionLevel, results: Results) -> tuple[Tensor, ...]:
        arguments, dq, dk, dv, terms = arguments_of(level), new_dq(), new_dk(), new_dv(), new_terms()
        for_queries(dq, terms, *results, inputs.q, *arguments)
        if has_keys:
            for_keys(dk, dv, terms, results.d_output, inputs.q, *arguments)
        return dq, dk, dv

    return backward
