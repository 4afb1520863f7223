"""Has the GPU check the tables of a cascade that lie there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.runtime.checks import are_boundaries, assert_on_device
from fla_layers.runtime.sequences import to_device

_MESSAGE = (
    "a KVLevel's boundaries must rise from 0 to the number of queries and of keys, "
    "its used_keys must fit in their groups, and its page_table must name pages that exist"
)


def assert_tables(levels: Sequence[Any], queries: int) -> None:
    for level in levels:
        tables = [
            x for x in (level.cu_seqlens_q, level.cu_seqlens_k, level.page_table, level.used_keys) if x is not None
        ]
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
