"""Keeps the levels of a cache few and small. The plans are made on the host, from the levels' sizes."""

from bisect import bisect_right
from collections.abc import Sequence

import torch
from torch import Tensor

from fla_layers.layers.caches.level_storage import CacheLevel
from fla_layers.runtime.sequences import ranges, to_device

# Copying this many keys for each row costs less than reading them as a level of their own.
SHORT = 32
# A level counts as shared if a join would store its keys this many times over.
_SHARED = 1.25


def depth(level: CacheLevel) -> int:
    """The most keys that a row has in it."""
    return max((group.size for group in level.groups()), default=0)


def with_small_levels_joined(levels: Sequence[CacheLevel]) -> list[CacheLevel]:
    """Like the carries of a binary counter, so that a key is copied a logarithmic number of times."""
    waiting = [level for level in levels if depth(level)]
    joined = []
    while waiting:
        run = [waiting.pop()]
        firsts = [group.rows.start for group in run[0].groups()]
        run_depth, shared_depth = depth(run[0]), 0
        while waiting:
            older, older_depth = waiting[-1], depth(waiting[-1])
            copies = sum(size for _, size in _spans(older, firsts))
            if copies > _SHARED * sum(group.size for group in older.groups()):
                shared_depth += older_depth
            if shared_depth > SHORT or older_depth > max(SHORT, 2 * run_depth):
                break
            run.insert(0, waiting.pop())
            run_depth += older_depth
        joined.append(run[0] if len(run) == 1 else join(run, [*firsts, run[0].rows[-1]]))
    return joined[::-1]


def join(levels: Sequence[CacheLevel], rows: list[int]) -> CacheLevel:
    """One level whose groups have the boundaries `rows`, which must be no coarser than those of `levels`."""
    columns, offset = [], 0
    for level in levels:
        columns.append([(offset + start, size) for start, size in _spans(level, rows[:-1])])
        offset += len(level.k)
    return _gather(levels, rows, list(zip(*columns, strict=True)))


def allow_row_order(levels: Sequence[CacheLevel], places: list[int]) -> bool:
    """Whether each row would be in the same groups if its place were its own number."""
    return all(
        bisect_right(level.rows, row) == bisect_right(level.rows, place)
        for level in levels
        for row, place in enumerate(places)
    )


def within_reach(levels: Sequence[CacheLevel], rows: int, reach: int) -> list[CacheLevel]:
    """Keeps at least the last `reach` keys of each row."""
    wanted, kept = [reach] * rows, []
    for level in reversed(levels):
        groups = list(level.groups())
        needed = [min(group.size, max(wanted[row] for row in group.rows)) for group in groups]
        for group in groups:
            for row in group.rows:
                wanted[row] = max(wanted[row] - group.size, 0)
        if not any(needed):
            continue
        if depth(level) > 2 * max(reach, SHORT):
            spans = [[(group.start + group.size - size, size)] for group, size in zip(groups, needed, strict=True)]
            level = _gather([level], [*(group.rows.start for group in groups), rows], spans)
        kept.append(level)
    return kept[::-1]


def without_latest(levels: Sequence[CacheLevel], counts: list[int]) -> list[CacheLevel]:
    """Takes `counts[r]` keys off the end of row r. Rows that share a key must agree on it."""
    kept, counts = list(levels), list(counts)
    for index in reversed(range(len(kept))):
        if not any(counts):
            break
        level, sizes = kept[index], list(kept[index].read_sizes())
        for group, (first, last) in enumerate(zip(level.rows, level.rows[1:], strict=False)):
            if first < last:
                taken = min(sizes[group], counts[first])
                sizes[group] -= taken
                counts[first:last] = [count - taken for count in counts[first:last]]
        kept[index] = level.shortened(sizes)
        if not depth(kept[index]):
            del kept[index]
    return kept


def read(levels: Sequence[CacheLevel], row: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Copies of a row's keys and values, counted through the levels from `start` up to `stop`."""
    keys, values = [], []
    for level in levels:
        ((first, size),) = _spans(level, [row])
        if start < size and stop > 0:
            wanted = slice(first + max(start, 0), first + min(stop, size))
            keys.append(level.k[wanted])
            values.append(level.v[wanted])
        start, stop = start - size, stop - size
    return torch.cat(keys), torch.cat(values)


def _spans(level: CacheLevel, rows: Sequence[int]) -> list[tuple[int, int]]:
    """The start and size of each row's keys."""
    sizes = level.read_sizes()
    groups = (bisect_right(level.rows, row) - 1 for row in rows)
    return [(level.starts[group], sizes[group]) for group in groups]


# Compaction during a step without gradients must not cut those of earlier calls.
@torch.enable_grad()
def _gather(levels: Sequence[CacheLevel], rows: list[int], spans: Sequence[Sequence[tuple[int, int]]]) -> CacheLevel:
    """`spans` has the (start, size) pairs of each new group, within the keys of `levels` laid end to end."""
    starts, sizes = torch.tensor(spans, device="cpu").flatten(0, 1).unbind(1)
    index = to_device(ranges(starts, sizes), levels[0].k.device)

    def pick(parts: list[Tensor]) -> Tensor:
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).index_select(0, index)

    capacities = sizes.view(len(spans), -1).sum(1).tolist()
    return CacheLevel.of(pick([level.k for level in levels]), pick([level.v for level in levels]), rows, capacities)
