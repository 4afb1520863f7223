"""Makes inputs ready for a backend: mostly, the index tables of their levels."""

import torch
from torch import Tensor

from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.runtime.sequences import check_boundary_values, owners, to_device


def is_ready(inputs: Inputs, device: torch.device) -> bool:
    """The usual case on a GPU, where host time counts: there is nothing to move, copy or work out."""
    tables = [x for level in inputs.levels for x in level.tables]
    return (
        (inputs.window is None or len(inputs.levels) == 1)
        and all(x.device == device and not x.is_cpu for x in tables)
        and all(x is None or x.is_contiguous() for x in (inputs.q, inputs.sink, *tables))
    )


def made_ready(inputs: Inputs, device: torch.device, checks_values: bool = False) -> Inputs:
    """Moves the tables to `device`. It can check the values of those that pass through the CPU."""
    q, given, sink, window = inputs[:4]
    tables = {id(x): x for level in given for x in level.tables}  # one tensor often serves as several
    moved = {key: to_device(x, device) for key, x in tables.items()}
    levels = [AttentionLevel._make([moved.get(id(x), x) for x in level]) for level in given]
    for index, level in enumerate(levels if device.type == "cpu" else given):
        if checks_values and level.cu_seqlens_q is not None:
            _check_values(f"levels[{index}]." if len(levels) > 1 else "", level, q.shape[-3])
    if window is not None:
        for index in reversed(range(len(levels) - 1)):
            levels[index] = levels[index]._replace(later_keys=_keys_from(levels[index + 1], q.shape[-3]))
    return Inputs(q.contiguous(), levels, None if sink is None else sink.contiguous(), *inputs[3:])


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
    check_boundary_values(prefix + "cu_seqlens_k", values, level.max_keys if level.page_table is None else values[-1])
    if level.page_table is None and level.used_keys is None:
        return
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
