"""The levels' index tables: checks their values, moves them to a backend, and gathers the pages that they name."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.checks import are_boundaries
from fla_layers.runtime.sequences import check_boundary_values, owners, to_device


def is_ready(inputs: Inputs, device: torch.device) -> bool:
    """The usual case on a GPU, where host time counts: there is nothing to move, copy or work out."""
    tables = [x for level in inputs.levels for x in level.tables]
    return (
        (inputs.window is None or len(inputs.levels) == 1)
        and all(x.device == device and not x.is_cpu for x in tables)
        and all(x is None or x.is_contiguous() for x in (inputs.q, inputs.sink, *tables))
    )


def made_ready(inputs: Inputs, device: torch.device, assert_tables: Callable[[Inputs], None] | None = None) -> Inputs:
    """Moves the tables to `device`. With `assert_tables` it checks their values.

    Those that pass through the CPU come first, since a failed assertion on a GPU ends its context.
    """
    q, given, sink, window = inputs[:4]
    tables = {id(x): x for level in given for x in level.tables}  # one tensor often serves as several
    moved = {key: to_device(x, device) for key, x in tables.items()}
    levels = [AttentionLevel._make([moved.get(id(x), x) for x in level]) for level in given]
    if assert_tables is not None:
        for index, level in enumerate(levels if device.type == "cpu" else given):
            if level.cu_seqlens_q is not None:
                _check_values(f"levels[{index}]." if len(levels) > 1 else "", level, q.shape[-3])
        assert_tables(inputs)
    if window is not None:
        for index in reversed(range(len(levels) - 1)):
            levels[index] = levels[index]._replace(later_keys=_keys_from(levels[index + 1], q.shape[-3]))
    return Inputs(q.contiguous(), levels, None if sink is None else sink.contiguous(), *inputs[3:])


def _keys_from(level: Any, queries: int) -> Tensor:
    """How many keys each query sees in this packed level and the later ones, before any window."""
    boundaries_q, boundaries_k = level.cu_seqlens_q, level.cu_seqlens_k
    group = owners(boundaries_q, queries)
    seen = (boundaries_k.diff() if level.used_keys is None else level.used_keys)[group].long()
    if level.causal:
        following = boundaries_q[1:][group] - torch.arange(1, queries + 1, device=group.device)
        seen = (seen - following).clamp_min(0)
    return seen if level.later_keys is None else seen + level.later_keys


def _check_values(prefix: str, level: Any, queries: int) -> None:
    """Of the tables on the CPU, as far as they can be judged without the others."""
    if level.cu_seqlens_q.is_cpu:
        check_boundary_values(prefix + "cu_seqlens_q", level.cu_seqlens_q.tolist(), queries)
    if level.cu_seqlens_k.is_cpu:
        values = level.cu_seqlens_k.tolist()
        total = level.max_keys if level.page_table is None else values[-1]
        check_boundary_values(prefix + "cu_seqlens_k", values, total)
        for is_wrong, describe in _faults(level):
            if is_wrong.any():
                raise ValueError(prefix + describe(tuple(is_wrong.nonzero()[0].tolist())))


def are_valid(level: Any, queries: int) -> Tensor:
    """What `_check_values` would find, worked out beside the keys so that nothing waits."""
    tables = [to_device(x, level.k.device) if isinstance(x, Tensor) else x for x in level[2:]]
    level = level._make([level.k, level.v, *tables])
    total = level.k.shape[0] if level.page_table is None else None
    is_valid = are_boundaries(level.cu_seqlens_q, queries) & are_boundaries(level.cu_seqlens_k, total)
    for is_wrong, _ in _faults(level):
        is_valid = is_valid & ~is_wrong.any()
    return is_valid


def _faults(level: Any) -> Iterator[tuple[Tensor, Callable[[Any], str]]]:
    """For each rule on tables that lie with `cu_seqlens_k`: which entries break it, and what to say of one."""
    table, used = level.page_table, level.used_keys
    if table is None and used is None:
        return
    room = level.cu_seqlens_k.diff()
    if table is not None:
        limit = f"at most the {level.max_keys} that a row of page_table holds"
        yield room > level.max_keys, lambda at: f"cu_seqlens_k gives a group {room[at]} keys, expected {limit}"
    if used is not None:
        if used.device != room.device:
            return
        is_wrong = (used < 0) | (used > room)
        yield is_wrong, lambda at: f"used_keys is {used[at]} for group {at[0]}, expected from 0 to its {room[at]} keys"
    if table is not None and table.device == room.device:
        (pages, page_size), counts = level.k.shape[:2], room if used is None else used
        is_needed = torch.arange(table.shape[1], device=table.device) * page_size < counts[:, None]
        is_wrong = is_needed & ((table < 0) | (table >= pages))
        yield is_wrong, lambda at: f"page_table names page {table[at]}, expected one of the {pages} pages"


class Slots(NamedTuple):
    """Where the keys of a level lie in its pages. The backward pass copies them out, group after group."""

    page: Tensor
    offset: Tensor

    @classmethod
    def of(cls, level: Any, given: AttentionLevel) -> "Slots":
        """`given` is the level before its tables were moved."""
        boundaries, count = level.cu_seqlens_k, _count_slots(level, given)
        pages, page_size = level.k.shape[:2]
        group = owners(boundaries, count)
        position = (torch.arange(count, device=group.device) - boundaries[group]).clamp(0, level.max_keys - 1)
        page = level.page_table[group, position // page_size].long().clamp(0, pages - 1)
        return cls(to_device(page, level.k.device), to_device(position % page_size, level.k.device))

    def gather(self, level: Any) -> AttentionLevel:
        """The level without pages. Slots to spare form one more group, which no query sees."""
        boundaries_q, boundaries_k = level.cu_seqlens_q, level.cu_seqlens_k
        used_keys = boundaries_k.diff() if level.used_keys is None else level.used_keys
        return level._replace(
            k=level.k[self.page, self.offset],
            v=level.v[self.page, self.offset],
            cu_seqlens_q=torch.cat([boundaries_q, boundaries_q[-1:]]),
            cu_seqlens_k=torch.cat([boundaries_k, boundaries_k.new_full((1,), len(self.page))]),
            used_keys=torch.cat([used_keys, used_keys.new_zeros(1)]),
            page_table=None,
        )

    def scatter(self, gradient: Tensor, pages: Tensor) -> Tensor:
        """Groups may share a page, so their gradients add up."""
        total = pages.new_zeros(pages.shape, dtype=accumulator_dtype(pages.dtype))
        slots, gradient = self.page * pages.shape[1] + self.offset, gradient.to(total.dtype)
        # Each of the two adds in a fixed order on one kind of device only.
        if pages.is_cuda:
            total.flatten(0, 1).index_put_((slots,), gradient, accumulate=True)
        else:
            total.flatten(0, 1).index_add_(0, slots, gradient)
        return total.to(pages.dtype)


def _count_slots(level: AttentionLevel, given: AttentionLevel) -> int:
    """Without a sync, only the page table's size bounds the number of keys whose boundaries are on a GPU."""
    on_host = (int(x[-1]) for x in (given.cu_seqlens_k, level.cu_seqlens_k) if x is not None and x.is_cpu)
    return next(on_host, level.groups * level.max_keys)
