"""Takes recurrences and attention through a prefix tree. The rest of a model sees the tree's tokens as one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.layers import LayerCache, LevelCache, RecurrentCache
from fla_layers.layers.caches.base import call_repeatably
from fla_layers.layers.caches.recurrent import Recurrence, Tensors
from fla_layers.layers.parts.sdpa import causal_attention
from fla_layers.models.shared_prefix.tree import PrefixTree, TreeLevel
from fla_layers.ops import KVLevel, cascade_attention
from fla_layers.runtime.backend import follow_autocast
from fla_layers.runtime.sequences import to_device

# (the level's number, its inputs, its boundaries) -> its output
RunLevel = Callable[[int, Tensors, Tensor | None], Tensor]


class TreeWalk(LayerCache):
    """Serves one forward pass, in the place of each mixer's cache.

    Without `keep_caches` it keeps nothing but tables, so a block may be run again.
    """

    is_tree = True

    def __init__(self, tree: PrefixTree, device: torch.device, keep_caches: bool) -> None:
        super().__init__()
        self.tree, self.keep_caches = tree, keep_caches
        self.caches: list[Any] = []  # for each mixer in turn, with the rows of the batch
        self.rotations = {}
        self.positions = to_device(tree.positions[None], device)
        self._spread = None if tree.spread is None else to_device(tree.spread, device)
        self._collect = None if tree.collect is None else to_device(tree.collect, device)
        self._sizes = [level.size for level in tree.levels]
        self._rows = [_rows(level) for level in tree.levels]
        self._parents = [to_device(level.parents, device) for level in tree.levels]
        self._boundaries = [to_device(level.cu_seqlens, device) for level in tree.levels]
        # Not on first use, since a checkpoint's second run must have the ops of its first.
        self._attention_tables = [] if keep_caches or len(tree.levels) == 1 else _attention_tables(tree.levels, device)

    def through(self, layer: Any, x: Tensor, options: dict[str, Any]) -> Tensor:
        """The layer's output for [1, tokens, D]. If it runs on trees, its projections run only once."""
        if getattr(layer, "runs_on_trees", False):
            return layer(x, None, None, self, **options)

        def call_level(cache: LayerCache, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            return call_repeatably(partial(layer, *inputs, None, cu_seqlens, **options), cache, len(self._sizes) > 1)

        return self._walk_with(layer.new_cache(), call_level, (x,))

    def advance(self, recurrence: Recurrence, inputs: Tensors, mask: None = None, cu_seqlens: None = None) -> Tensor:
        """As `RecurrentCache.advance`. Each level starts from its parents' rows of the state."""
        state: Tensors = ()

        def run_level(index: int, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            nonlocal state
            state = tuple([x.index_select(0, self._parents[index].to(x.device)) for x in state])
            cu_seqlens = None if cu_seqlens is None else self._boundaries[index].to(inputs[0].device)
            keep_state = self.keep_caches or index < len(self._sizes) - 1
            output, state = recurrence(inputs, None, cu_seqlens, state, keep_state=keep_state)
            return output

        output = self._walk(run_level, inputs)
        if self.keep_caches:
            cache = RecurrentCache()
            cache.state = state
            self.caches.append(cache.fork(self.tree.leaves))
        return output

    def positions_of(self, x: Tensor, mask: None, cu_seqlens: None) -> Tensor:
        """As `LevelCache.positions_of`."""
        return self.positions.to(x.device)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: None = None, cu_seqlens: None = None, **options: Any
    ) -> Tensor:
        """As `LevelCache.attend`, over [1, tokens, heads, D]. `options` are `scale`, `window` and `backend`."""
        if self.keep_caches:
            return self._walk_with(LevelCache(), lambda cache, x, at: cache.attend(*x, None, at, **options), (q, k, v))
        if len(self._sizes) == 1:
            return self._walk(lambda _, x, at: causal_attention(x[0], x[1], x[2], at, **options), (q, k, v))
        q, k, v = (follow_autocast(_select(x, self._spread)).squeeze(0) for x in (q, k, v))
        *ancestors, own = [(queries.to(q.device), keys.to(q.device)) for queries, keys in self._attention_tables]
        levels = [*(KVLevel(k, v, *tables) for tables in ancestors), KVLevel(k, v, *own, causal=True)]
        return _select(cascade_attention(q, levels, check_tables=False, **options)[0].unsqueeze(0), self._collect)

    def _walk_with(self, cache: Any, call: Callable[[Any, Tensors, Tensor | None], Tensor], inputs: Tensors) -> Tensor:
        """Calls `call(cache, inputs, cu_seqlens)` on each level, with forks of an empty cache."""

        def run_level(index: int, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            nonlocal cache
            cache = cache.fork(self.tree.levels[index].parents) if index else cache
            return call(cache, inputs, cu_seqlens)

        output = self._walk(run_level, inputs)
        if self.keep_caches:
            self.caches.append(cache.fork(self.tree.leaves))
        return output

    def _walk(self, run_level: RunLevel, inputs: Tensors) -> Tensor:
        """Cuts [1, tokens, ...] inputs into levels, and joins their outputs."""
        if self._spread is not None:
            inputs = tuple([_select(x, self._spread) for x in inputs])
        # The backward pass of a split copies, even with one piece.
        is_split = len(self._sizes) > 1
        pieces = zip(*[x.split_with_sizes(self._sizes, 1) for x in inputs], strict=True) if is_split else [inputs]
        outputs = []
        for index, (level, rows, piece) in enumerate(zip(self.tree.levels, self._rows, pieces, strict=True)):
            if rows > 1:
                output = run_level(index, tuple([x.view(rows, level.size // rows, *x.shape[2:]) for x in piece]), None)
                outputs.append(output.reshape(1, level.size, *output.shape[2:]))
            else:
                outputs.append(run_level(index, piece, None if rows else level.cu_seqlens))
        return _select(torch.cat(outputs, 1) if is_split else outputs[0], self._collect)


def _rows(level: TreeLevel) -> int:
    """The number of its sequences if they have one length, since rows are faster than packing. Otherwise 0."""
    lengths = level.cu_seqlens.diff()
    # A cache would take single tokens for decoding, and reserve memory for more.
    return len(lengths) if lengths[0] > 1 and (lengths == lengths[0]).all() else 0


def _attention_tables(levels: list[TreeLevel], device: torch.device) -> list[Tensors]:
    """For each distance up the tree, the furthest first: boundaries of the queries, and of their ancestors' keys.

    Descendants lie in their ancestors' order, so one call of cascade attention serves all levels.
    """
    keys = [level.cu_seqlens.diff() for level in levels]
    # For each sequence, the tokens of its descendants at the present distance.
    queries, tables, total = keys, [], sum(level.size for level in levels)
    for _ in levels:
        seen_by, seen = torch.cat(queries).cumsum(0), torch.cat(keys[: len(queries)]).cumsum(0)
        # A first group has the queries with no such ancestor, and a last one the keys with no such descendant.
        of_queries = F.pad(F.pad(seen_by, (1, 0)) + total - seen_by[-1], (1, 0))
        pair = F.pad(of_queries, (0, 1), value=total), F.pad(F.pad(seen, (2, 0)), (0, 1), value=total)
        tables.append(tuple(to_device(table, device) for table in pair))
        queries = [
            torch.zeros_like(sizes).index_add_(0, level.parents, below)
            for sizes, level, below in zip(keys, levels[1:], queries[1:], strict=False)
        ]
    return tables[::-1]


def _select(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if tokens is None else x.index_select(1, tokens.to(x.device))
