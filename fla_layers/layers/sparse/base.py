"""The call that the sparse layers share."""

from typing import Any

import torch
from torch import Tensor, nn

from fla_layers.layers.mixer import Mixer
from fla_layers.layers.parts.auxiliary_loss import attach_loss
from fla_layers.layers.sparse.cache import SparseCache
from fla_layers.layers.sparse.call import CachedCall, SparseCall
from fla_layers.layers.sparse.step import StepCall
from fla_layers.ops.sparse import Scoring, deferred_indexer_losses, indexer_loss
from fla_layers.runtime.checks import check_flags
from fla_layers.runtime.export import is_exporting


def list_length(top_k: int, candidates: int) -> int:
    """No longer than it can be filled, but in steps of 16, which keep the kernels' loads aligned."""
    return min(top_k, candidates // 16 * 16 + 16)


class SparseLayer(Mixer):
    cache_type = SparseCache
    static_step = True

    def new_cache(self, rollback: int = 0) -> SparseCache:
        """An empty cache that can forget up to `rollback` tokens."""
        return SparseCache(self._cache_layout(), rollback)

    def mix(self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, cache: SparseCache | None) -> Any:
        call = self._start(x, mask, cu_seqlens, cache)
        return call.finish(self._mix(call))

    def _start(
        self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, cache: SparseCache | None
    ) -> SparseCall:
        if cache is None:
            return SparseCall(x, mask, cu_seqlens, self.backend)
        if cache.layout != self._cache_layout():
            raise TypeError(f"cache is made for {cache.layout}, expected the result of this layer's new_cache()")
        if x.shape[1] == 1 and cu_seqlens is None and cache.ready_to_step(x):
            return StepCall(x, mask, cache, self.backend)
        return CachedCall(x, mask, cu_seqlens, cache, self.backend)

    def _mix(self, call: SparseCall) -> Tensor:
        raise NotImplementedError

    def _cache_layout(self) -> str:
        """Names the layer, and the sizes that decide what its cache holds."""
        raise NotImplementedError


class IndexedLayer(SparseLayer):
    """A layer whose indexer selects the keys. No gradient crosses a selection, so the indexer has a loss of its own."""

    indexer: nn.Module
    has_auxiliary_loss = True
    dense_warmup = False  # attend to all keys in reach, and teach the indexer on all of them
    indexer_loss_weight = 0.1  # where the caller does not take the loss

    @property
    def indexer_learns(self) -> bool:
        return any(weight.requires_grad for weight in self.indexer.parameters())

    def mix(
        self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, cache: SparseCache | None,
        *, return_indexer_loss: bool = False, indexer_loss_mask: Tensor | None = None,
    ) -> Any:  # fmt: skip
        check_flags(dense_warmup=self.dense_warmup)
        call, counted = self._start(x, mask, cu_seqlens, cache), mask
        if indexer_loss_mask is not None:
            counted = indexer_loss_mask if mask is None else mask & indexer_loss_mask
        counted = None if counted is None else call.in_order(counted)
        output, index, attention = self._mix_and_index(call)
        if return_indexer_loss:
            loss = indexer_loss(index, attention, counted, self.backend)  # before a step moves its positions on
            return call.finish(output), loss
        if torch.is_grad_enabled() and self.indexer_learns and not is_exporting():  # export drops custom gradients
            losses = deferred_indexer_losses(index, attention, self.backend)
            losses = losses if counted is None else losses.where(counted, 0)
            output, _ = attach_loss(output, losses, self.indexer_loss_weight)
        return call.finish(output)

    def _mix_and_index(self, call: SparseCall) -> tuple[Tensor, Scoring, Scoring]:
        """The output, the indexer's scoring of the selected keys, and attention's."""
        raise NotImplementedError
