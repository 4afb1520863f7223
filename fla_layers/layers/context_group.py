"""How sequences are shared out among the ranks of a process group."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fla_layers.ops._common.checks import check_integers
from fla_layers.ops._common.collectives import all_gather, not_compiled


class ContextGroup:
    """A process group whose rank r holds the next `lengths[r]` tokens of each row, the same list on every rank.

    Layers and models take it as `process_group=`. Given a bare group, they ask the ranks where they need the lengths.
    """

    def __init__(self, process_group: ProcessGroup, lengths: Sequence[int]) -> None:
        _check_is_group(process_group)
        if len(lengths) != process_group.size():
            raise ValueError(f"lengths is {lengths}, expected one for each of the {process_group.size()} ranks")
        check_integers(0, **{f"lengths[{rank}]": length for rank, length in enumerate(lengths)})
        self.process_group, self.lengths = process_group, tuple(lengths)
        self.start = sum(self.lengths[: process_group.rank()])
        self.stop = self.start + self.lengths[process_group.rank()]

    @classmethod
    def even(cls, process_group: ProcessGroup, length: int) -> "ContextGroup":
        """Slices of `length` tokens in all that differ by one at most."""
        _check_is_group(process_group)
        check_integers(0, length=length)
        ranks = process_group.size()
        return cls(process_group, [(length + rank) // ranks for rank in range(ranks)])

    def slice(self, x: Tensor) -> Tensor:
        """This rank's part of [B, T, ...]."""
        if x.ndim < 2 or x.shape[1] != sum(self.lengths):
            raise ValueError(f"x has shape {list(x.shape)}, expected [batch, {sum(self.lengths)}, ...]")
        return x[:, self.start : self.stop]


def bare_group(group: ProcessGroup | ContextGroup) -> ProcessGroup:
    return group.process_group if isinstance(group, ContextGroup) else group


def check_slice_call(group: ProcessGroup | ContextGroup, x: Tensor, with_cache: bool) -> None:
    _check_is_group(bare_group(group))
    if with_cache:
        raise ValueError("process_group came with a cache, expected one or the other")
    if isinstance(group, ContextGroup) and x.shape[1] != group.stop - group.start:
        raise ValueError(f"the input has {x.shape[1]} tokens, expected this rank's {group.stop - group.start}")


@not_compiled
def with_lengths(group: ProcessGroup | ContextGroup, x: Tensor) -> ContextGroup:
    """`x` is this rank's slice. A bare group costs an all-gather, and waiting for it."""
    if isinstance(group, ContextGroup):
        return group
    batches, lengths = all_gather(torch.tensor(x.shape[:2], device=x.device), group).T.tolist()
    if len(set(batches)) > 1:
        raise ValueError(f"the ranks have batch sizes {batches}, expected slices of the same rows")
    return ContextGroup(group, lengths)


def _check_is_group(group: object) -> None:
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"process_group is {group!r}, expected a torch.distributed group that this process belongs to")
