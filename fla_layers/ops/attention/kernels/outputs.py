"""The forward pass. Each level, and each part of a level's keys, gives a state; `merge_states` joins them."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fla_layers.ops.attention.kernels.launches import bind_level, level_launch, tile_count, tiles_for
from fla_layers.ops.attention.kernels.layout import (
    LENGTHS,
    head_of_keys,
    load_pages,
    load_vectors,
    locate_group,
    locate_keys,
    products_of,
    row_index,
    store_vectors,
)
from fla_layers.ops.attention.kernels.softmax import LOWEST, absorb, add_sink, finish, scores_of
from fla_layers.ops.attention.kernels.visibility import (
    key_range,
    plan_walk,
    seen_by_any,
    steps_of,
    tile_start,
    visible_keys,
)
from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.ops.attention.tiles import Tile, Tiles, choose_splits
from fla_layers.ops.merge.kernels import stack_launch
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import allocator
from fla_layers.runtime.locate import search_chunk


@triton.jit(do_not_specialize=[*LENGTHS, "splits", "first_state", "states"])
def attention_kernel(
    output: tl.tensor, lse: tl.tensor, sink: tl.tensor, q: tl.tensor, k: tl.tuple, v: tl.tuple, tables: tl.tuple,
    later_keys: tl.tensor, splits: tl.tensor, first_state: tl.tensor, states: tl.tensor,
    groups: tl.tensor, queries: tl.tensor, keys: tl.tensor, pages: tl.tensor, window: tl.tensor, scale: tl.tensor,
    softcap: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    if OVERLAP:
        # No level reads what another writes, so the next may begin at once.
        gdc_launch_dependents()
        if tl.program_id(0) == 0:
            gdc_wait()  # a spare program, which keeps this launch from ending before the one before it
            return
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows see the most keys, so they start first
    head, split = program % H, program // H % splits
    group, tile = search_chunk(program // H // splits, BM, tables.query_boundaries, groups, queries, G)
    first_query, query_count, first_key, _, key_count = locate_group(group, tables, queries, keys, PAGE)
    if tile >= tl.cdiv(query_count * G, BM):
        return

    row = tile * BM + tl.arange(0, BM)
    present = row < query_count * G
    rows_at = q + row_index(first_query, head, row, H, G) * K
    rows = load_vectors(rows_at, present, K, BK)
    begin, end = visible_keys(row // G, first_query, query_count, key_count, window, later_keys, CAUSAL)
    seen = key_range(begin, end, present, window)
    walk = plan_walk(seen, split, splits, BN)
    k_head, v_head = head_of_keys(k, group, first_key, head, tables), head_of_keys(v, group, first_key, head, tables)

    peak, total, result = tl.full([BM], LOWEST, tl.float32), tl.zeros([BM], tl.float32), tl.zeros([BM, BV], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(steps_of(walk, EDGE)):
            start = tile_start(walk, step, EDGE, BN)
            key = start + tl.arange(0, BN)
            wanted = seen_by_any(key, seen) if EDGE else None
            page = None if PAGE is None else load_pages(tables, group, key, wanted, keys, pages, PAGE)
            keys_at = locate_keys(k_head, start, page, PAGE, BN)
            key_tile = load_vectors(keys_at, wanted, K, BK)
            products = products_of(rows, rows_at, present, key_tile, keys_at, wanted, K, PRECISION)
            scores = scores_of(products, scale, softcap)
            if EDGE:
                scores = tl.where((key >= begin[:, None]) & (key < end[:, None]), scores, -float("inf"))
            value_tile = load_vectors(locate_keys(v_head, start, page, PAGE, BN), wanted, V, BV)
            peak, total, result = absorb(peak, total, result, scores, value_tile, PRECISION)

    result, result_lse = finish(peak, total, result)
    if sink is not None:
        logit = tl.where(first_state + split == 0, tl.load(sink + head * G + row % G), -float("inf"))
        result, result_lse = add_sink(result, result_lse, logit)
    target = (((first_query + row // G) * states + first_state + split) * H + head) * G + row % G
    store_vectors(output + target * V, result, present, V)
    tl.store(lse + target, result_lse, present)


def bind_forward(inputs: Inputs) -> Callable[[Inputs], tuple[Tensor, Tensor]]:
    device, shape, tiles = inputs.q.device, inputs.output_shape, tiles_for(inputs)
    plans = [_plan(inputs, level, tiles) for level in inputs.levels]
    states, first_state, launches = sum(splits for _, splits, _ in plans), 0, []
    # From Hopper on, levels run at the same time, by programmatic dependent launch.
    overlap = len(plans) > 1 and gpu_info(device).hopper_or_later and not triton.knobs.runtime.interpret
    for level, (tile, splits, programs) in zip(inputs.levels, plans, strict=True):
        launch = level_launch(
            attention_kernel, programs + overlap, inputs, level, tile, splits=splits, first_state=first_state,
            states=states, OVERLAP=overlap, **({"launch_pdl": True} if overlap and first_state else {}),
        )  # fmt: skip
        launches.append((launch, bind_level(level)))
        first_state += splits
    merge, parts_shape = stack_launch(shape, states, device), (*shape[:-2], states, *shape[-2:])
    new_output, new_lse = allocator(shape, inputs.q.dtype, device), allocator(shape[:-1], torch.float32, device)
    new_parts, new_parts_lse = (allocator(x, torch.float32, device) for x in (parts_shape, parts_shape[:-1]))

    def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
        # Any copy of keys comes first, so that nothing runs between the launches.
        levels = [(launch, of(level)) for (launch, of), level in zip(launches, inputs.levels, strict=True)]
        results = new_output(), new_lse()
        parts = results if states == 1 else (new_parts(), new_parts_lse())
        for launch, arguments in levels:
            launch(*parts, inputs.sink, inputs.q, *arguments)
        if states > 1:
            merge(*parts, *results)
        return results

    return forward


def _plan(inputs: Inputs, level: AttentionLevel, tiles: Tiles) -> tuple[Tile, int, int]:
    """The tile, splits and programs. The host cannot read the boundaries, so it assumes equal groups."""
    batch, (time, heads, _) = inputs.q.shape[:-3].numel(), inputs.q.shape[-3:]
    kv_heads, groups, keys = level.k.shape[-2], level.groups, level.max_keys
    rows, busy_groups = time * heads // kv_heads, min(groups, batch * time)
    rows_per_group = ceil_div(batch * rows, busy_groups)
    tile = tiles.forward(rows_per_group, paged=level.page_table is not None)
    if level.page_table is None:
        keys = batch * keys // groups
    if inputs.window is not None:
        keys = min(keys, inputs.window)
    busy_programs = busy_groups * ceil_div(rows_per_group, tile.rows) * kv_heads
    splits = choose_splits(busy_programs, keys, tile, gpu_info(inputs.q.device))
    return tile, splits, tile_count(level, rows, tile.rows) * splits * kv_heads
