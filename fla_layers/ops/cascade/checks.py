"""The checks of a cascade's arguments: their layout, and the values of the tables that lie on a GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.attention import Inputs, check_causal, check_keys, check_queries
from fla_layers.runtime.checks import (
    are_boundaries,
    assert_on_device,
    check_boundaries_layout,
    check_flags,
    check_index_table,
    checked_scale,
)
from fla_layers.runtime.sequences import to_device

_MESSAGE = (
    "a KVLevel's boundaries must rise from 0 to the number of queries and of keys, "
    "its used_keys must fit in their groups, and its page_table must name pages that exist"
)


def check_inputs(inputs: Inputs) -> None:
    q, levels = inputs[:2]
    check_flags(check_tables=inputs.check_tables)
    check_queries(q, tokens=None)
    checked_scale(inputs.scale, q.shape[2])
    if not levels:
        raise ValueError("levels is empty, expected at least one KVLevel")
    for index, level in enumerate(levels):
        _check_level(f"levels[{index}].", level, q)
        size, expected = level.v.shape[-1], levels[0].v.shape[-1]
        if size != expected:
            raise ValueError(f"levels[{index}].v has head size {size}, expected {expected} like levels[0].v")


def _check_level(prefix: str, level: Any, q: Tensor) -> None:
    check_causal(prefix + "causal", level.causal)
    check_boundaries_layout(prefix + "cu_seqlens_q", level.cu_seqlens_q, q[None])
    check_index_table(prefix + "cu_seqlens_k", level.cu_seqlens_k, q.device, boundaries=level.groups + 1)
    if level.used_keys is not None:
        check_index_table(prefix + "used_keys", level.used_keys, q.device, groups=level.groups)
    if level.page_table is None:
        check_keys(prefix, level.k, level.v, q, keys=None)
    else:
        check_keys(prefix, level.k, level.v, q, pages=None, page_size=None)
        check_index_table(prefix + "page_table", level.page_table, q.device, groups=level.groups, max_pages=None)


def assert_tables(inputs: Inputs) -> None:
    queries = inputs.q.shape[0]
    for level in inputs.levels:
        tables = level.tables
        if any(x.is_cuda for x in tables):
            assert_on_device(partial(_is_valid, level, queries), _MESSAGE, tables, queries, *level.k.shape[:2])


def _is_valid(level: Any, queries: int) -> Tensor:
    placed = partial(to_device, device=level.k.device)
    boundaries, is_paged = placed(level.cu_seqlens_k), level.page_table is not None
    is_valid = are_boundaries(placed(level.cu_seqlens_q), queries)
    is_valid = is_valid & are_boundaries(boundaries, None if is_paged else level.k.shape[0])
    room = counts = boundaries.diff()
    if level.used_keys is not None:
        counts = placed(level.used_keys)
        is_valid = is_valid & ((counts >= 0) & (counts <= room)).all()
    if not is_paged:
        return is_valid
    table, (pages, page_size) = placed(level.page_table), level.k.shape[:2]
    is_needed = torch.arange(table.shape[1], device=table.device) * page_size < counts[:, None]
    return is_valid & (room <= table.shape[1] * page_size).all() & ~(is_needed & ((table < 0) | (table >= pages))).any()
