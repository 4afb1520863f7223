"""The forward pass. Each level, and each part of a level's keys, gives a state; `merge_states` joins them."""

from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fla_layers.ops.attention.kernels.layout import (
    LENGTHS,
    head_of_keys,
    load_keys,
    load_pages,
    load_vectors,
    locate_group,
    row_index,
    store_vectors,
)
from fla_layers.ops.attention.kernels.plan import Tables, launch_options, tile_count, tiles_for, with_readable_keys
from fla_layers.ops.attention.kernels.softmax import LOG2_E, LOWEST, absorb, add_sink, finish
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
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.dispatch import Relaunch, layout_of, remember
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.locate import search_chunk

Launcher = Callable[..., tuple[Tensor, Tensor]]
_launchers: dict[Hashable, Launcher] = {}


@triton.jit(do_not_specialize=[*LENGTHS, "splits", "first_state", "states"])
def attention_kernel(
    output: tl.tensor, lse: tl.tensor, sink: tl.tensor, splits: tl.tensor, first_state: tl.tensor, states: tl.tensor,
    q: tl.tensor, k: tl.tuple, v: tl.tuple, tables: tl.tuple, later_keys: tl.tensor,
    groups: tl.tensor, queries: tl.tensor, keys: tl.tensor, pages: tl.tensor, window: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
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
    rows = load_vectors(q + row_index(first_query, head, row, H, G) * K, present, K, BD)
    begin, end = visible_keys(row // G, first_query, query_count, key_count, window, later_keys, CAUSAL)
    seen = key_range(begin, end, present, window)
    walk = plan_walk(seen, split, splits, BN)
    k_head, v_head = head_of_keys(k, group, first_key, head, tables), head_of_keys(v, group, first_key, head, tables)

    peak, total, result = tl.full([BM], LOWEST, tl.float32), tl.zeros([BM], tl.float32), tl.zeros([BM, BD], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(steps_of(walk, EDGE)):
            start = tile_start(walk, step, EDGE, BN)
            key = start + tl.arange(0, BN)
            wanted = seen_by_any(key, seen) if EDGE else None
            page = None if PAGE is None else load_pages(tables, group, key, wanted, keys, pages, PAGE)
            key_tile = load_keys(k_head, start, page, wanted, K, PAGE, BN, BD)
            scores = tl.dot(rows, tl.trans(key_tile), input_precision=PRECISION) * (scale * LOG2_E)
            if EDGE:
                scores = tl.where((key >= begin[:, None]) & (key < end[:, None]), scores, -float("inf"))
            value_tile = load_keys(v_head, start, page, wanted, V, PAGE, BN, BD)
            peak, total, result = absorb(peak, total, result, scores, value_tile, PRECISION)

    result, result_lse = finish(peak, total, result)
    if sink is not None:
        logit = tl.where(first_state + split == 0, tl.load(sink + head * G + row % G), -float("inf"))
        result, result_lse = add_sink(result, result_lse, logit)
    target = (((first_query + row // G) * states + first_state + split) * H + head) * G + row % G
    store_vectors(output + target * V, result, present, V)
    tl.store(lse + target, result_lse, present)


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    levels = [with_readable_keys(level) for level in inputs.levels]
    launch = launcher_for(inputs._replace(levels=levels))
    return launch(inputs.q, levels, inputs.sink, [level.later_keys for level in levels])


def launcher_for(inputs: Inputs) -> Launcher:
    """For levels `with_readable_keys`.

    The result reads only the addresses and dtypes of its tensors, and shapes its results after q. So it also takes
    them without their batch axis, and the levels as `KVLevel`.
    """
    q = inputs.q
    key = [layout_of(q), layout_of(inputs.sink), inputs.window, inputs.scale, matmul_precision(q), gpu_info(q.device)]
    for level in inputs.levels:
        tables = level.cu_seqlens_q, level.cu_seqlens_k, level.page_table, level.used_keys, level.later_keys
        key += [*map(layout_of, (level.k, level.v, *tables)), level.causal]
    return _launchers.get(tuple(key)) or remember(_launchers, tuple(key), _prepare(inputs))


def _prepare(inputs: Inputs) -> Launcher:
    tiles, rows, size = tiles_for(inputs), inputs.q.shape[:3].numel(), inputs.levels[0].v.shape[3]
    plans = [_plan(inputs, level, tiles) for level in inputs.levels]
    states, first_state = sum(splits for _, splits, _ in plans), 0
    launches: list[Callable[..., None]] = []
    overlap = len(plans) > 1 and _overlaps_launches(inputs.q.device)
    for level, (tile, splits, programs) in zip(inputs.levels, plans, strict=True):
        options = launch_options(inputs, level, tile) | {"OVERLAP": overlap}
        if overlap and launches:
            options["launch_pdl"] = True
        launches.append(_prepare_level(options, programs + overlap, splits, first_state, states))
        first_state += splits
    merge = stack_launch((*inputs.q.shape[:3], size), states, inputs.q.device)

    def launch(
        q: Tensor, levels: Sequence[Any], sink: Tensor | None = None, later_keys: Sequence[Tensor | None] = ()
    ) -> tuple[Tensor, Tensor]:
        *leading, _ = q.shape
        parts = results = q.new_empty(*leading, size), q.new_empty(*leading, dtype=torch.float32)
        if states > 1:  # [tokens, states, heads, size], and its lse
            parts = results[1].new_empty(rows * states * size), results[1].new_empty(rows * states)
        for launch_level, level, later in zip_longest(launches, levels, later_keys):
            launch_level(*parts, sink, q, level, later)
        if states > 1:
            merge(*parts, *results)
        return results

    return launch


def _overlaps_launches(device: torch.device) -> bool:
    """From Hopper on, by programmatic dependent launch."""
    return gpu_info(device).hopper_or_later and not triton.knobs.runtime.interpret


def _prepare_level(options: dict[str, Any], programs: int, *states: int) -> Callable[..., None]:
    names = attention_kernel.arg_names
    kernel = Relaunch(attention_kernel, programs, **{name: x for name, x in options.items() if name not in names})
    scalars = [options[name] for name in names[names.index("groups") :]]
    k_strides, v_strides = options["k"][1:], options["v"][1:]

    def launch(output: Tensor, lse: Tensor, sink: Tensor | None, q: Tensor, level: Any, later: Tensor | None) -> None:
        tables = Tables(level.cu_seqlens_q, level.cu_seqlens_k, level.used_keys, level.page_table)
        kernel(output, lse, sink, *states, q, (level.k, *k_strides), (level.v, *v_strides), tables, later, *scalars)

    return launch


def _plan(inputs: Inputs, level: AttentionLevel, tiles: Tiles) -> tuple[Tile, int, int]:
    """The tile, splits and programs. The host cannot read the boundaries, so it assumes equal groups."""
    batch, time, heads, _ = inputs.q.shape
    kv_heads, groups, keys = level.k.shape[2], level.groups, level.max_keys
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
