"""What a rank has to know of documents and tokens outside its slice. Boundaries come in for the whole sequence."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.layers.context_group import ContextGroup, with_lengths
from fla_layers.ops._common.collectives import all_gather, not_compiled
from fla_layers.ops._common.sequences import check_boundary_values, to_device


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
    inputs: tuple[Tensor, ...], mask: Tensor | None, cu_seqlens: Tensor | None, reach: int, group: ProcessGroup
) -> tuple[Tensor, ...]:
    """The `reach` real tokens before this slice, of each of the [B, T, C] inputs. `cu_seqlens` are the slice's own.

    Slices may be shorter than that, so each rank's tail goes to all, with a channel that marks its real tokens.
    """
    first = 0 if cu_seqlens is None else int(cu_seqlens[-2])
    if mask is None:
        first = max(first, inputs[0].shape[1] - reach)
    ends = [x[:, first:] for x in inputs]
    is_real = ends[0].new_ones(ends[0].shape[:2], dtype=torch.bool) if mask is None else mask[:, first:]
    tail = [_latest(x, is_real, reach) for x in (*ends, is_real[..., None])]
    # The zeros before a document's start count as tokens, so that nothing earlier shows through.
    marks = tail.pop() | (cu_seqlens is not None)
    earlier = all_gather(torch.cat([*tail, marks], 2), group)[: group.rank()].transpose(0, 1).flatten(1, 2)
    return _latest(earlier[..., :-1], earlier[..., -1].bool(), reach).split([x.shape[2] for x in inputs], 2)


def _latest(x: Tensor, is_real: Tensor, count: int) -> Tensor:
    """The last `count` real tokens of each row of [B, T, C], after zeros if there are fewer."""
    places = is_real * torch.arange(1, x.shape[1] + 1, device=x.device)
    latest = F.pad(places, (count, 0)).topk(count).values.flip(1)
    return F.pad(x, (0, 0, 1, 0)).take_along_dim(latest[..., None], 1)


def _checked_values(context: ContextGroup, cu_seqlens: Tensor) -> list[int]:
    values = cu_seqlens.tolist()
    check_boundary_values("cu_seqlens, which covers the slices of all ranks,", values, sum(context.lengths))
    return values
