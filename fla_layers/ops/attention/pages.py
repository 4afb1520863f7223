"""Copies paged keys into one row for the backward pass, which needs a place for each group's own gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.attention.records import AttentionLevel
from fla_layers.ops.attention.tables import packed_boundaries
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.sequences import owners, to_device


class Slots(NamedTuple):
    """Where the keys of a level lie in its pages, group after group."""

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

    def gather(self, level: AttentionLevel) -> AttentionLevel:
        """The level without pages. Slots to spare form one more group, which no query sees."""
        boundaries_q, boundaries_k = packed_boundaries(level)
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
