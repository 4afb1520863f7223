"""Takes recurrences and attention through a prefix tree. The rest of a model sees the tree's tokens as one row."""

from collections.abc import Callable, Sequence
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
# (a cache to advance, inputs, their boundaries) -> their output
CallLevel = Callable[[Any, Tensors, Tensor | None], Tensor]


class TreeWalk(LayerCache):
    """Serves one forward pass, in the place of each mixer's cache.

    Without `keep_caches` it keeps nothing but tables, so a block may be run again.
    """

    is_tree = True

    def __init__(
        self, tree: PrefixTree, device: torch.device, keep_caches: bool, roots: Sequence[Sequence[Any]] | None = None
    ) -> None:
        """With `roots` the walk serves a `PrefixCache`, and forgets nothing.

        They are the caches that hold the tree's roots, for each mixer in turn, with None for a row without a past.
        They are empty if no row has one.
        """
        super().__init__()
        self._roots = roots
        # With `roots`: each level's sequences with tokens, and their rows of each cache that is no `LevelCache`.
        self._kept = (
            []
            if roots is None
            else [(level.cu_seqlens.diff().nonzero()[:, 0].tolist(), list[Any]()) for level in tree.levels]
        )
        self.tree, self.keep_caches = tree, keep_caches
        self.caches: list[Any] = []  # for each mixer in turn, with the rows of the batch
        self.rotations = {}
        self.positions = to_device(tree.positions[None], device)
        self._spread = None if tree.spread is None else to_device(tree.spread, device)
        self._collect = None if tree.collect is None else to_device(tree.collect, device)
        self._sizes = [level.size for level in tree.levels]
        self._rows = [_rows(level) for level in tree.levels]
        chosen = [*(level.parents for level in tree.levels), tree.leaves]
        counts = [int(chosen[0].max()) + 1, *map(len, chosen[:-1])]
        *self._parents, self._leaves = [  # None where each sequence goes on once, in its place
            None if rows.tolist() == [*range(count)] else to_device(rows, device)
            for rows, count in zip(chosen, counts, strict=True)
        ]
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
        if self._roots:
            state = self._root(RecurrentCache(), lambda c, x, at: c.advance(recurrence, x, None, at), inputs).state

        def run_level(index: int, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            nonlocal state
            state = _rows_of(state, self._parents[index])
            cu_seqlens = None if cu_seqlens is None else self._boundaries[index].to(inputs[0].device)
            keep_state = self.keep_caches or index < len(self._sizes) - 1
            output, state = recurrence(inputs, None, cu_seqlens, state, keep_state=keep_state)
            if self._kept:
                self._keep(index, _cache_of(state))
            return output

        output = self._walk(run_level, inputs)
        if self.keep_caches:
            self.caches.append(_cache_of(_rows_of(state, self._leaves)))
        return output

    def positions_of(self, x: Tensor, mask: None, cu_seqlens: None) -> Tensor:
        """As `LevelCache.positions_of`."""
        return self.positions.to(x.device)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: None = None, cu_seqlens: None = None, **options: Any
    ) -> Tensor:
        """As `LevelCache.attend`, over [1, tokens, heads, D]. `options` are its keywords."""
        if self.keep_caches:
            return self._walk_with(LevelCache(), lambda cache, x, at: cache.attend(*x, None, at, **options), (q, k, v))
        if len(self._sizes) == 1:
            return self._walk(lambda _, x, at: causal_attention(x[0], x[1], x[2], at, **options), (q, k, v))
        q, k, v = (follow_autocast(_select(x, self._spread)).squeeze(0) for x in (q, k, v))
        *ancestors, own = [(queries.to(q.device), keys.to(q.device)) for queries, keys in self._attention_tables]
        levels = [*(KVLevel(k, v, *tables) for tables in ancestors), KVLevel(k, v, *own, causal=True)]
        return _select(cascade_attention(q, levels, check_tables=False, **options)[0].unsqueeze(0), self._collect)

    def states_after(self, level: int, sequence: int) -> list[LayerCache]:
        """With `roots`: a copy of each cache that is no `LevelCache`, as a sequence with tokens left it."""
        sequences, caches = self._kept[level]
        return [cache.fork([sequences.index(sequence)]) for cache in caches]

    def _keep(self, level: int, cache: LayerCache) -> None:
        sequences, caches = self._kept[level]
        caches.append(cache if len(sequences) == cache.batch_size else cache.fork(sequences))

    def _walk_with(self, cache: Any, call: CallLevel, inputs: Tensors) -> Tensor:
        """Calls `call` on each level, with forks of an empty cache or of the roots."""
        cache = self._root(cache, call, inputs) if self._roots else cache
        if self._kept and type(cache) is LevelCache:
            cache.forgets = False

        def run_level(index: int, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            nonlocal cache
            cache = cache.fork(self.tree.levels[index].parents) if index or self._roots else cache
            output = call(cache, inputs, cu_seqlens)
            if self._kept and type(cache) is not LevelCache:
                self._keep(index, cache)
            return output

        output = self._walk(run_level, inputs)
        if self.keep_caches:
            self.caches.append(cache.fork(self.tree.leaves))
        return output

    def _root(self, empty: Any, call: CallLevel, inputs: Tensors) -> Any:
        """The next mixer's cache with a row for each root."""
        parts = self._roots[len(self.caches)]  # type: ignore[index]
        if len(parts) == 1:
            return parts[0]
        if None in parts:  # a sequence without tokens leaves a row without a past
            call(empty, tuple([x[:, :0] for x in inputs]), torch.zeros(2, dtype=torch.int64, device="cpu"))
        return type(empty).joined([empty if part is None else part for part in parts])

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


def _rows_of(state: Tensors, rows: Tensor | None) -> Tensors:
    return state if rows is None else tuple([x.index_select(0, rows.to(x.device)) for x in state])


def _cache_of(state: Tensors) -> RecurrentCache:
    cache = RecurrentCache()
    cache.state = state
    return cache
