"""Takes a mixer through a prefix tree. The rest of a model sees the tree's tokens as one row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla_layers.layers import LayerCache
from fla_layers.models.shared_prefix.tree import PrefixTree


class TreeWalk:
    """Serves one forward pass. Without `keep_caches` it has no state, so a block may be run again."""

    def __init__(self, tree: PrefixTree, device: torch.device, keep_caches: bool) -> None:
        self.tree = tree
        self.keep_caches = keep_caches
        self.caches: list[Any] = []  # for each mixer in turn, with the rows of the batch
        self._spread = None if tree.spread is None else tree.spread.to(device)
        self._collect = None if tree.collect is None else tree.collect.to(device)

    def mix(self, mixer: Callable[..., Tensor], cache: LayerCache, *inputs: Tensor) -> Tensor:
        """Calls `mixer(*inputs, cu_seqlens=, cache=)` on each level of [1, tokens, ...] inputs, from an empty cache."""
        levels = self.tree.levels
        sizes = [level.size for level in levels]
        pieces = zip(*(_select(x, self._spread).split(sizes, 1) for x in inputs), strict=True)
        outputs: list[Tensor] = []
        for level, piece in zip(levels, pieces, strict=True):
            if outputs:
                cache = cache.fork(level.parents)
            outputs.append(mixer(*piece, cu_seqlens=level.cu_seqlens, cache=cache))
        if self.keep_caches:
            self.caches.append(cache.fork(self.tree.leaves))
        return _select(torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], self._collect)


def _select(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if tokens is None else x.index_select(1, tokens.to(x.device))
