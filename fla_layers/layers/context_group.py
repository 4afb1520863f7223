"""How sequences are shared out among the ranks of a process group."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.layers.caches.recurrent import Recurrence, Tensors
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.collectives import all_gather, not_compiled
from fla_layers.runtime.sequences import check_boundary_values, to_device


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


@not_compiled
def own_boundaries(group: ProcessGroup | ContextGroup, x: Tensor, cu_seqlens: Tensor) -> Tensor | None:
    """Those within the slice `x`, if any. Its first sequence, empty or not, goes on from the rank before."""
    context = with_lengths(group, x)
    starts = set(_checked_values(context, cu_seqlens)[1:-1])
    inside = sorted(start - context.start for start in starts if context.start <= start < context.stop)
    return torch.tensor([0, *inside, x.shape[1]], device="cpu") if inside else None


@not_compiled
def token_counts(
    group: ProcessGroup | ContextGroup, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    """[ranks, rows or documents], on the CPU: how many real tokens each rank has of each."""
    context = with_lengths(group, x)
    values = [0, sum(context.lengths)] if cu_seqlens is None else _checked_values(context, cu_seqlens)
    edges = torch.tensor([0, *accumulate(context.lengths)], device="cpu")[:, None]
    boundaries = torch.tensor(values, device="cpu").clamp(edges[:-1], edges[1:]) - edges[:-1]
    if mask is None:
        return boundaries.diff().repeat(1, len(x))
    own = to_device(boundaries[context.process_group.rank()], mask.device)
    return all_gather(F.pad(mask.cumsum(1), (1, 0))[:, own].diff().flatten(), context.process_group).cpu()


@not_compiled
def histories_from_earlier_ranks(
    inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None, reaches: list[int], group: ProcessGroup
) -> Tensors:
    """The `reaches` real tokens before this slice, of each of the [B, T, C] inputs. `cu_seqlens` are the slice's own.

    Slices may be shorter than that, so each rank's tail goes to all, with a channel that marks its real tokens.
    """
    if not (reach := max(reaches)):
        return ()
    first = 0 if cu_seqlens is None else int(cu_seqlens[-2])
    if mask is None:
        first = max(first, inputs[0].shape[1] - reach)
    ends = [x[:, first:] for x in inputs]
    is_real = ends[0].new_ones(ends[0].shape[:2], dtype=torch.bool) if mask is None else mask[:, first:]
    tail = [_latest(x, is_real, reach) for x in (*ends, is_real[..., None])]
    # The zeros before a document's start count as tokens, so that nothing earlier shows through.
    marks = tail.pop() | (cu_seqlens is not None)
    earlier = all_gather(torch.cat([*tail, marks], 2), group)[: group.rank()].transpose(0, 1).flatten(1, 2)
    histories = _latest(earlier[..., :-1], earlier[..., -1].bool(), reach).split([x.shape[2] for x in inputs], 2)
    return tuple(
        _for_first_document(x[:, reach - own :], cu_seqlens) for x, own in zip(histories, reaches, strict=True)
    )


def _for_first_document(past: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Of the documents in a slice, only the first has a past."""
    return past if cu_seqlens is None else torch.cat([past, past.new_zeros(len(cu_seqlens) - 2, *past.shape[1:])])


@not_compiled
def recur_in_turns(
    recurrence: Recurrence, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None, blank: Tensors,
    group: ProcessGroup, weights: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """Any recurrence over this rank's slice: each rank waits for the state of the one before, the first for `blank`.

    On every rank the exchanges form one chain from the inputs and weights to the output, so all run them backward.
    """
    carried = _DependsOn.apply(torch.cat([x.flatten() for x in blank]), *inputs, *weights)
    for turn in range(group.size()):
        if turn == group.rank():
            parts = zip(carried.split([x.numel() for x in blank]), blank, strict=True)
            state = tuple(_for_first_document(part.view(x.shape).to(x.dtype), cu_seqlens) for part, x in parts)
            heads, final = recurrence(inputs, mask, cu_seqlens, state)
            last = torch.cat([x[len(x) - len(inputs[0]) :].flatten() for x in final])
            carried = _DependsOn.apply(last.to(carried.dtype), carried)
        if turn < group.size() - 1:
            carried = all_gather(carried, group)[turn]
    return _DependsOn.apply(heads, carried)


class _DependsOn(torch.autograd.Function):
    """A copy of the first tensor, whose backward pass also visits the others."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *d_outputs, *[None] * (len(ctx.needs_input_grad) - 1)


def _latest(x: Tensor, is_real: Tensor, count: int) -> Tensor:
    """The last `count` real tokens of each row of [B, T, C], after zeros if there are fewer."""
    places = is_real * torch.arange(1, x.shape[1] + 1, device=x.device)
    latest = F.pad(places, (count, 0)).topk(count).values.flip(1)
    return F.pad(x, (0, 0, 1, 0)).take_along_dim(latest[..., None], 1)


def _checked_values(context: ContextGroup, cu_seqlens: Tensor) -> list[int]:
    values = cu_seqlens.tolist()
    check_boundary_values("cu_seqlens, which covers the slices of all ranks,", values, sum(context.lengths))
    return values
