"""Takes what looks back in time through a prefix tree. The rest of a model sees the tree's tokens as one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.layers import CascadeAttention, LayerCache, LevelCache, RecurrentCache
from fla_layers.layers.caches.base import call_repeatably
from fla_layers.layers.caches.recurrent import Recurrence, Tensors
from fla_layers.layers.parts.sdpa import causal_attention
from fla_layers.models.shared_prefix.tree import PrefixTree, TreeLevel
from fla_layers.runtime.sequences import to_device


class TreeWalk:
    """Serves one forward pass. Without `keep_caches` it has no state, so a block may be run again."""

    def __init__(self, tree: PrefixTree, device: torch.device, keep_caches: bool) -> None:
        self.tree = tree
        self.keep_caches = keep_caches
        self.caches: list[Any] = []  # for each mixer in turn, with the rows of the batch
        self.positions = tree.positions[None].to(device)
        self._spread = None if tree.spread is None else tree.spread.to(device)
        self._collect = None if tree.collect is None else tree.collect.to(device)
        self._layouts = [_layout(level) for level in tree.levels]

    def through(self, layer: Any, x: Tensor) -> Tensor:
        """The layer's output for [1, tokens, D]. Where a cache can do the walking, the projections run only once."""
        cache = layer.new_cache()
        if isinstance(layer, CascadeAttention):
            return layer(x, cache=_LevelWalk(self))
        if type(cache) is RecurrentCache:
            return layer(x, cache=_RecurrentWalk(self))

        def call_level(cache: LayerCache, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            return call_repeatably(partial(layer, *inputs, None, cu_seqlens), cache, len(self.tree.levels) > 1)

        return self.mix(call_level, cache, (x,))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Causal attention over [1, tokens, heads, D]. `options` are `scale`, `window` and `backend`."""
        is_needed_later = self.keep_caches or len(self.tree.levels) > 1

        def attend_level(cache: LevelCache, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            q, k, v = inputs
            if is_needed_later:
                return cache.attend(q, k, v, cu_seqlens=cu_seqlens, **options)
            return causal_attention(q, k, v, cu_seqlens, **options)

        return self.mix(attend_level, LevelCache(), (q, k, v))

    def mix(self, mixer: Callable[[Any, Tensors, Tensor | None], Tensor], cache: LayerCache, inputs: Tensors) -> Tensor:
        """Calls `mixer(cache, inputs, cu_seqlens)` on each level of [1, tokens, ...] inputs, from an empty cache."""
        levels = self.tree.levels
        sizes = [level.size for level in levels]
        pieces = zip(*(_split(_select(x, self._spread), sizes) for x in inputs), strict=True)
        outputs: list[Tensor] = []
        for level, (shape, cu_seqlens), piece in zip(levels, self._layouts, pieces, strict=True):
            if outputs:
                cache = cache.fork(level.parents)
            output = mixer(cache, tuple(x.reshape(*shape, *x.shape[2:]) for x in piece), cu_seqlens)
            outputs.append(output.reshape(1, level.size, *output.shape[2:]))
        if self.keep_caches:
            self.caches.append(cache.fork(self.tree.leaves))
        return _select(torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], self._collect)


class _RecurrentWalk(RecurrentCache):
    def __init__(self, walk: TreeWalk) -> None:
        super().__init__()
        self._walk, self._is_snapshot = walk, True  # it holds nothing, so a checkpoint may run its call again

    def advance(
        self, recurrence: Recurrence, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        def advance_level(cache: RecurrentCache, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
            return cache.advance(recurrence, inputs, None, cu_seqlens)

        return self._walk.mix(advance_level, RecurrentCache(), inputs)


class _LevelWalk(LevelCache):
    def __init__(self, walk: TreeWalk) -> None:
        super().__init__()
        self._walk = walk

    def positions_of(self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
        return to_device(self._walk.positions, x.device)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        return self._walk.attend(q, k, v, **options)


def _layout(level: TreeLevel) -> tuple[tuple[int, int], Tensor | None]:
    """The batch size and length to give a level, and its boundaries. Rows of one length are faster than packing."""
    lengths = level.cu_seqlens.diff()
    # A cache would take single tokens for decoding, and reserve room for more.
    if lengths[0] > 1 and (lengths == lengths[0]).all():
        return (len(lengths), int(lengths[0])), None
    return (1, level.size), level.cu_seqlens


def _split(x: Tensor, sizes: list[int]) -> Tensors:
    # The backward pass of a split copies, even with one piece.
    return x.split(sizes, 1) if len(sizes) > 1 else (x,)


def _select(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if tokens is None else x.index_select(1, tokens.to(x.device))
