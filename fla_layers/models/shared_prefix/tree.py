"""Finds the tree of shared prefixes in a padded batch, and lays its tokens out for one forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.layers.parts.positions import inverse
from fla_layers.runtime.sequences import boundaries_of, ranges

# Each level is one more call of every mixer, and one more part of every later attention step. So a prefix gets its
# own place only if that spares the mixers enough tokens, and only so many of them lie on top of one another.
MIN_SAVED_TOKENS = 64
MAX_SHARED_LEVELS = 4
MIN_SAVED_BY_STATE = 16  # lower, since a state that is kept serves later calls too


class TreeLevel(NamedTuple):
    """Packed sequences that a mixer takes in one call. An empty one carries its parent on to the next level."""

    parents: Tensor  # [sequences] the sequence of the level before, or the root, that each one continues
    cu_seqlens: Tensor  # [sequences + 1]
    size: int  # tokens in all


class PrefixTree(NamedTuple):
    """All but `places` is on the CPU. A token of the tree is the last token of a distinct prefix."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens] how many tokens come before each in its rows
    places: Tensor  # [B, T] where each token of the batch is in `tokens`; -1 at padding
    levels: list[TreeLevel]
    leaves: Tensor  # [B] the sequence of the last level that each row ends in
    # If a prefix has no place of its own, the levels repeat it for each branch. Otherwise these two are None.
    spread: Tensor | None  # [tokens of the levels] index into `tokens`
    collect: Tensor | None  # [tokens] index into the tokens of the levels


class Roots(NamedTuple):
    """The pasts that rows continue, on the CPU. Rows share nothing unless they have the same one."""

    numbers: Tensor  # [B]
    lengths: Tensor  # [roots] tokens
    # Where states are kept, a level must also end:
    cuts: Tensor | None = None  # [B, any] after so many of a row's tokens; alike where rows are alike
    tails: Tensor | None = None  # [roots] so many tokens before the end of each of its rows


class _Branching(NamedTuple):
    """The sorted rows from `first` up to `stop` agree in their first `length` tokens, and no further."""

    first: int
    stop: int
    length: int


class _Plan(NamedTuple):
    kept: list[tuple[int, _Branching]]  # each with its level
    saved: int  # tokens that the mixers are spared
    levels: int


def find_tree(input_ids: Tensor, mask: Tensor, roots: Roots | None = None) -> PrefixTree:
    """Takes ids that are not negative where the boolean `mask` is true, both [B, T]."""
    positions = mask.cumsum(1) - 1
    if roots is None:
        zeros = torch.zeros(len(mask), dtype=torch.int64, device="cpu")
        roots = Roots(zeros, zeros[:1])
    trunk, rest = _split_off_trunk(input_ids.long(), mask, positions, may_have_one=len(roots.lengths) == 1)
    # Sorted, the rows below any prefix are neighbours.
    rows, leaves = torch.cat([roots.numbers[:, None], rest], 1).unique(dim=0, return_inverse=True)
    common = F.pad((rows[1:] != rows[:-1]).byte().argmax(1) - 1, (1, 0)).clamp_min(0)  # with the row before
    root_of_row, rows = rows[:, 0], rows[:, 1:]
    lengths = (rows >= 0).sum(1)

    # The trunk has the first numbers. Any other token is numbered in the first row that has it, and later rows inherit.
    columns = torch.arange(rows.shape[1], device="cpu")
    is_new = (columns >= common[:, None]) & (columns < lengths[:, None])
    numbers = len(trunk) + (is_new.flatten().cumsum(0).view_as(rows) * is_new).cummax(0).values - 1
    tokens = torch.cat([trunk, rows[is_new]])
    depths = (roots.lengths[root_of_row, None] + len(trunk) + columns)[is_new]
    depths = torch.cat([roots.lengths[0] + torch.arange(len(trunk), device="cpu"), depths])
    common, lengths = len(trunk) + common, len(trunk) + lengths
    if roots.cuts is None or roots.tails is None:
        ends = level_ends(common, lengths, MIN_SAVED_TOKENS)
    else:
        cuts = roots.cuts.new_empty(len(rows), roots.cuts.shape[1]).index_put_((leaves,), roots.cuts)
        ends = level_ends(common, lengths, min(MIN_SAVED_TOKENS, MIN_SAVED_BY_STATE))
        ends = _with_cuts(ends, cuts, roots.tails[root_of_row])
    levels, spread = _pack(len(trunk), numbers, common, ends, root_of_row)

    # Number them anew in the levels' order, so that without repeats nothing has to be gathered.
    slots = torch.arange(len(spread), device="cpu")
    first_slots = torch.empty_like(tokens).scatter_reduce_(0, spread, slots, "amin", include_self=False)
    collect = slots[first_slots[spread] == slots]
    order = spread[collect]
    renumbered = inverse(order)
    in_trunk, in_rest = renumbered[: len(trunk)].to(mask.device), renumbered[numbers[leaves]].to(mask.device)
    places = torch.cat([in_trunk.expand(len(mask), -1), in_rest], 1).gather(1, positions.clamp_min(0))
    repeats = (renumbered[spread], collect) if len(spread) > len(collect) else (None, None)
    return PrefixTree(tokens[order], depths[order], places.masked_fill_(~mask, -1), levels, leaves, *repeats)


def _split_off_trunk(input_ids: Tensor, mask: Tensor, positions: Tensor, may_have_one: bool) -> tuple[Tensor, Tensor]:
    """The tokens that all rows begin with, and each row's others followed by at least one -1, both on the CPU.

    The trunk is usually most of the batch, and the host would be slow to go through it row by row.
    """
    width = mask.shape[1]
    aligned = input_ids.new_full((len(mask), width + 1), -1)
    aligned.scatter_(1, torch.where(mask, positions, width), torch.where(mask, input_ids, -1))
    length = int(((aligned == aligned[0]).all(0) & (aligned[0] >= 0)).cumprod(0).sum()) if may_have_one else 0
    return aligned[0, :length].cpu(), aligned[:, length:].cpu()


def _branchings(common: list[int]) -> list[_Branching]:
    """Every point at which rows part, each before those below it."""
    found, unfinished = [], [(0, 0)]
    for row, length in enumerate([*common[1:], 0], start=1):
        first = row - 1
        while unfinished[-1][1] > length:
            first, longer = unfinished.pop()
            found.append(_Branching(first, row, longer))
        if unfinished[-1][1] < length:
            unfinished.append((first, length))
    return found[::-1]


def _worth_sharing(branchings: list[_Branching], bar: int, least: int) -> _Plan:
    """Keeps the branchings that save `bar` for each level still free. The others' tokens pass to those below them."""
    kept, saved, levels = [], 0, 0
    path: list[_Branching] = []
    for branching in branchings:
        while path and path[-1].first >= branching.stop:
            path.pop()
        saves = (branching.length - (path[-1].length if path else 0)) * (branching.stop - branching.first - 1)
        free = MAX_SHARED_LEVELS - len(path)
        if free and saves >= max(bar * free, least):
            kept.append((len(path), branching))
            path.append(branching)
            saved, levels = saved + saves, max(levels, len(path))
    return _Plan(kept, saved, levels)


def level_ends(common: Tensor, lengths: Tensor, least: int) -> Tensor:
    """[levels, rows]: how many of its tokens a row has had by the end of each level. The last holds what is left.

    The rows are sorted, and each has `common` tokens with the one before. A level must save `least` tokens.
    """
    branchings, bar = _branchings(common.tolist()), 0
    plans = [_worth_sharing(branchings, bar, least)]
    # Where the levels run out, a higher bar may spend them on longer prefixes.
    while plans[-1].levels == MAX_SHARED_LEVELS:
        bar += bar // 4 + least
        plans.append(_worth_sharing(branchings, bar, least))
    kept, _, shared_levels = max(plans, key=lambda plan: plan.saved)
    ends = lengths.new_zeros(shared_levels, len(lengths))
    for level, (first, stop, length) in kept:
        ends[level:, first:stop] = length
    return torch.cat([ends, lengths[None]])


def _with_cuts(planned: Tensor, cuts: Tensor, tails: Tensor) -> Tensor:
    """Each row ends a level at each of its ends and cuts in turn, and then waits for the others."""
    lengths, shared = planned[-1, :, None], F.pad(planned, (0, 0, 1, 0))[-2, :, None]
    # Within a shared sequence, a cut for one row would part it from the others.
    early = (lengths - tails[:, None]) * (lengths - tails[:, None] - shared >= MIN_SAVED_BY_STATE)
    ends = torch.cat([planned.T, cuts.minimum(lengths), early], 1).sort(1).values
    is_new = ends.diff(dim=1, prepend=torch.zeros_like(lengths)) > 0
    return torch.where(is_new, ends, lengths).sort(1).values[:, : int(is_new.sum(1).max())].T


def _pack(
    trunk: int, numbers: Tensor, common: Tensor, planned: Tensor, root_of_row: Tensor
) -> tuple[list[TreeLevel], Tensor]:
    """The levels, and the numbers of their tokens end to end. `numbers` begins after the `trunk` tokens."""
    levels, packed = [], []
    starts, sequence_of_row = torch.zeros_like(common), root_of_row
    for ends in planned:
        leads = common < ends  # the first row of each sequence
        for x in (ends, sequence_of_row):
            leads |= x != F.pad(x[:-1], (1, 0), value=-1)
        sizes = (ends - starts)[leads]
        row = leads.nonzero()[:, 0].repeat_interleave(sizes)
        column = ranges(starts[leads], sizes)
        packed.append(torch.where(column < trunk, column, numbers[row, (column - trunk).clamp_min(0)]))
        levels.append(TreeLevel(sequence_of_row[leads], boundaries_of(sizes), len(row)))
        starts, sequence_of_row = ends, leads.cumsum(0) - 1
    return levels, torch.cat(packed)
