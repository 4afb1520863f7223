"""Makes the index tables of each level ready for a backend."""

import torch
from torch import Tensor

from fla_layers.ops.attention.records import AttentionLevel
from fla_layers.runtime.sequences import check_boundary_values, owners, to_device


def place_tables(
    levels: list[AttentionLevel], queries: int, windowed: bool, device: torch.device
) -> list[AttentionLevel]:
    """Moves the tables to `device`, and checks the values of those that pass through the CPU."""
    placed = []
    for index, level in enumerate(levels):
        if not is_ready(level, device):
            moved = _with_tables_on(level, device)
            prefix = f"levels[{index}]." if len(levels) > 1 else ""
            _check_values(prefix, moved if device.type == "cpu" else level, queries)
            level = moved
        placed.append(level)
    if windowed:
        for index in reversed(range(len(placed) - 1)):
            placed[index] = placed[index]._replace(later_keys=_keys_from(placed[index + 1], queries))
    return placed


def is_ready(level: AttentionLevel, device: torch.device) -> bool:
    """The usual case in decoding, where host time counts: no table is on the CPU, or has to be."""
    for table in (level.cu_seqlens_q, level.cu_seqlens_k, level.page_table, level.used_keys):
        if table is not None and (table.is_cpu or table.device != device or not table.is_contiguous()):
            return False
    return True


def _with_tables_on(level: AttentionLevel, device: torch.device) -> AttentionLevel:
    tables = (level.cu_seqlens_q, level.cu_seqlens_k, level.page_table, level.used_keys, level.later_keys)
    boundaries_q, boundaries_k, page_table, used_keys, later = (
        x if x is None else to_device(x, device) for x in tables
    )
    on_host = (int(x[-1]) for x in (level.cu_seqlens_k, boundaries_k) if x is not None and x.is_cpu)
    total_keys = None if page_table is None else next(on_host, None)
    return AttentionLevel(
        level.k, level.v, boundaries_q, boundaries_k, page_table, used_keys, level.causal, later, total_keys
    )


def _keys_from(level: AttentionLevel, queries: int) -> Tensor:
    """How many keys each query sees in this packed level and the later ones, before any window."""
    boundaries_q, boundaries_k = packed_boundaries(level)
    group = owners(boundaries_q, queries)
    seen = (boundaries_k.diff() if level.used_keys is None else level.used_keys)[group].long()
    if level.causal:
        following = boundaries_q[1:][group] - torch.arange(1, queries + 1, device=group.device)
        seen = (seen - following).clamp_min(0)
    return seen if level.later_keys is None else seen + level.later_keys


def packed_boundaries(level: AttentionLevel) -> tuple[Tensor, Tensor]:
    if level.cu_seqlens_q is None or level.cu_seqlens_k is None:
        raise ValueError("the level has no boundaries, expected packed queries and keys")
    return level.cu_seqlens_q, level.cu_seqlens_k


def _check_values(prefix: str, level: AttentionLevel, queries: int) -> None:
    boundaries_q, boundaries_k = packed_boundaries(level)
    if boundaries_q.is_cpu:
        check_boundary_values(prefix + "cu_seqlens_q", boundaries_q.tolist(), queries)
    if not boundaries_k.is_cpu:
        return
    values = boundaries_k.tolist()
    check_boundary_values(prefix + "cu_seqlens_k", values, level.k.shape[1] if level.page_table is None else values[-1])
    counts = boundaries_k.diff()
    if level.page_table is not None and counts.max() > level.max_keys:
        raise ValueError(
            f"{prefix}cu_seqlens_k gives a group {int(counts.max())} keys, "
            f"expected at most the {level.max_keys} that a row of page_table holds"
        )
    if level.used_keys is not None:
        if not level.used_keys.is_cpu:
            return
        if (wrong := (level.used_keys < 0) | (level.used_keys > counts)).any():
            group = int(wrong.nonzero()[0])
            raise ValueError(
                f"{prefix}used_keys is {int(level.used_keys[group])} for group {group}, "
                f"expected from 0 to its {int(counts[group])} keys"
            )
        counts = level.used_keys
    if level.page_table is not None and level.page_table.is_cpu:
        pages, page_size = level.k.shape[:2]
        needed = level.page_table[torch.arange(level.page_table.shape[1]) * page_size < counts[:, None]]
        if (wrong := (needed < 0) | (needed >= pages)).any():
            raise ValueError(
                f"{prefix}page_table names page {int(needed[wrong][0])}, expected one of the {pages} pages"
            )
