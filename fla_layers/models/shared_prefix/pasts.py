"""Finds where a row can resume in a `RadixTree`, and makes the mixers' caches of what it holds up to there."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fla_layers.layers import LevelCache
from fla_layers.layers.caches.level_storage import CacheLevel
from fla_layers.models.shared_prefix.radix_tree import Node, RadixTree, Snapshot
from fla_layers.models.shared_prefix.tree import MIN_SAVED_TOKENS, level_ends


class Past(NamedTuple):
    """The first `length` tokens of a path through the tree."""

    path: tuple[Node, ...]
    length: int

    @property
    def snapshot(self) -> Snapshot | None:
        return self.path[-1].snapshot if self.path and self.path[-1].end == self.length else None

    def order(self) -> tuple[list[int], int]:
        """By this key, the pasts that share a node are neighbours."""
        return [node.tokens[0] for node in self.path], self.length

    def common_length(self, other: "Past") -> int:
        shared = (node.end for node, same in zip(self.path, other.path, strict=False) if node is same)
        return min(max(shared, default=0), self.length, other.length)

    def between(self, start: int, stop: int) -> list[tuple[Node, slice | None]]:
        """The nodes that hold those tokens, each with its part of them, or None for all."""
        parts = [(node, max(start, node.start), min(stop, node.end)) for node in self.path]
        return [
            (node, None if last - first == len(node.tokens) else slice(first - node.start, last - node.start))
            for node, first, last in parts
            if first < last
        ]


def find_past(tree: RadixTree, row: np.ndarray) -> tuple[Past, int]:
    """The longest that the row can resume from, and how many of its tokens the tree holds."""
    path, matched = tree.match(row)

    def may_resume_after(node: Node) -> bool:
        snapshot = node.snapshot if node.end <= matched else None
        return snapshot is not None and (node.end < len(row) or snapshot.logits is not None)

    if tree.needs_snapshots:
        length = max((node.end for node in path if may_resume_after(node)), default=0)
    else:
        length = min(matched, len(row) - 1)  # the last token is read again, for its logits
    return Past(tuple(node for node in path if node.start < length), length), matched


def caches_of(tree: RadixTree, pasts: list[Past]) -> list[list[Any]]:
    """For sorted `pasts`, as `TreeWalk` takes its roots."""
    if not any(lengths := [past.length for past in pasts]):
        return []
    levels, caches, keys, states = _levels_of(pasts), list[list[Any]](), 0, 0
    for has_levels, window in tree.layers:
        if has_levels:
            caches.append([LevelCache.holding([level.of_layer(keys) for level in levels], lengths, window)])
            keys += 2
        else:
            caches.append([past.snapshot and past.snapshot.caches[states] for past in pasts])
            states += 1
    return caches


class _Level(NamedTuple):
    """The pasts from `rows[i]` up to `rows[i + 1]` share `sizes[i]` keys. All groups' lie in `parts`, end to end."""

    rows: list[int]
    sizes: list[int]
    parts: list[tuple[Node, slice | None]]

    def of_layer(self, index: int) -> CacheLevel:
        return CacheLevel.of(self._joined(index), self._joined(index + 1), self.rows, self.sizes)

    def _joined(self, index: int) -> Tensor:
        parts = [node.keys[index] if part is None else node.keys[index][part] for node, part in self.parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _levels_of(pasts: list[Past]) -> list[_Level]:
    """As few as a batch's own tree gets."""
    common, lengths = [0, *(a.common_length(b) for a, b in pairwise(pasts))], [past.length for past in pasts]
    levels, starts, firsts = [], [0] * len(pasts), {0}
    tables = torch.tensor([common, lengths], device="cpu")
    for ends in level_ends(tables[0], tables[1], MIN_SAVED_TOKENS).tolist():
        firsts |= {row for row in range(1, len(pasts)) if common[row] < ends[row] or ends[row] != ends[row - 1]}
        rows = sorted(firsts)
        if parts := [part for row in rows for part in pasts[row].between(starts[row], ends[row])]:
            levels.append(_Level([*rows, len(pasts)], [ends[row] - starts[row] for row in rows], parts))
        starts = ends
    return levels
