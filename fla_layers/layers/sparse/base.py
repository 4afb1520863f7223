"""The call that the sparse layers share."""

import torch
from torch import Tensor, nn

from fla_layers.layers.caches.base import advancing
from fla_layers.layers.checks import boolean_mask
from fla_layers.layers.parts.auxiliary_loss import attach_loss
from fla_layers.layers.sparse.cache import SparseCache
from fla_layers.layers.sparse.call import SparseCall, start_call
from fla_layers.ops.sparse.records import Scoring
from fla_layers.ops.sparse.registered.loss import deferred_indexer_losses, indexer_loss
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_flags
from fla_layers.runtime.export import is_exporting


def list_length(top_k: int, candidates: int) -> int:
    """No longer than it can be filled, but in steps of 16, which keep the kernels' loads aligned."""
    return min(top_k, candidates // 16 * 16 + 16)


class SparseLayer(nn.Module):
    hidden_size: int
    backend: Backend

    def new_cache(self, rollback: int = 0) -> SparseCache:
        """An empty cache that can forget up to `rollback` tokens."""
        return SparseCache(self._cache_layout(), rollback)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: SparseCache | None = None,
    ) -> Tensor:
        """Maps [B, T, D] to [B, T, D].

        Args:
            attention_mask: [B, T], zero at the tokens of this call to skip. Their output is zero.
            cu_seqlens: [documents + 1] boundaries of the documents packed in a batch of one row.
            cache: From `new_cache`. The call continues from it and advances it; document n continues row n.
        """
        call = start_call(x, attention_mask, cu_seqlens, cache, self.hidden_size, self._cache_layout())
        with advancing(cache):
            return call.finish(self._mix(call))

    def _mix(self, call: SparseCall) -> Tensor:
        raise NotImplementedError

    def _cache_layout(self) -> str:
        """Names the layer, and the sizes that decide what its cache holds."""
        raise NotImplementedError


class IndexedLayer(SparseLayer):
    """A layer whose indexer selects the keys. No gradient crosses a selection, so the indexer has a loss of its own."""

    dense_warmup = False  # attend to all keys in reach, and teach the indexer on all of them
    indexer_loss_weight = 0.1  # where the caller does not take the loss

    @property
    def indexer_learns(self) -> bool:
        return any(weight.requires_grad for weight in self._indexer().parameters())

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: SparseCache | None = None,
        *,
        return_indexer_loss: bool = False,
        indexer_loss_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Takes the arguments of all layers, and these.

        Args:
            return_indexer_loss: Returns `(output, loss)`. The loss is a mean over the unmasked tokens, and only the
                indexer's weights get its gradient. Otherwise they get it in any backward pass through the output.
            indexer_loss_mask: [B, T], zero at more tokens to leave out of that mean.
        """
        check_flags(return_indexer_loss=return_indexer_loss, dense_warmup=self.dense_warmup)
        call = start_call(x, attention_mask, cu_seqlens, cache, self.hidden_size, self._cache_layout())
        counted = call.mask
        if indexer_loss_mask is not None:
            scored = boolean_mask(indexer_loss_mask, x, "indexer_loss_mask")
            counted = scored if counted is None else counted & scored
        counted = None if counted is None else call.in_order(counted[..., None])[..., 0]
        with advancing(cache):
            output, index, attention = self._mix_and_index(call)
            if return_indexer_loss:
                return call.finish(output), indexer_loss(index, attention, counted, self.backend)
            if torch.is_grad_enabled() and self.indexer_learns and not is_exporting():  # export drops custom gradients
                losses = deferred_indexer_losses(index, attention, self.backend)
                output, _ = attach_loss(
                    output, losses if counted is None else losses.where(counted, 0), self.indexer_loss_weight
                )
            return call.finish(output)

    def _mix_and_index(self, call: SparseCall) -> tuple[Tensor, Scoring, Scoring]:
        """The output, the indexer's scoring of the selected keys, and attention's."""
        raise NotImplementedError

    def _indexer(self) -> nn.Module:
        raise NotImplementedError
