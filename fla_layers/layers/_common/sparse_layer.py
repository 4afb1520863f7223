"""The call that the sparse layers share."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fla_layers.layers._common.checks import boolean_mask
from fla_layers.layers._common.sparse_cache import SparseCache
from fla_layers.layers._common.timeline import Timeline, start_call
from fla_layers.ops._common.checks import check_flags

# From the mask of the tokens that count, if there is one, to the indexer's loss.
IndexerLoss = Callable[[Tensor | None], Tensor]


def list_length(top_k: int, candidates: int) -> int:
    """No longer than it can be filled, but in steps of 16, which keep the kernels' loads aligned."""
    return min(top_k, candidates // 16 * 16 + 16)


class SparseLayer(nn.Module):
    hidden_size: int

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
        return call.finish(self._mix(call))

    def _mix(self, call: Timeline) -> Tensor:
        raise NotImplementedError

    def _cache_layout(self) -> str:
        """Names the layer, and the sizes that decide what its cache holds."""
        raise NotImplementedError


class IndexedLayer(SparseLayer):
    """A layer whose indexer selects the keys. No gradient crosses a selection, so the indexer has a loss of its own."""

    dense_warmup = False  # attend to all keys in reach, and teach the indexer on all of them
    _has_warned = False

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
                indexer's weights get its gradient.
            indexer_loss_mask: [B, T], zero at more tokens to leave out of that mean.
        """
        check_flags(return_indexer_loss=return_indexer_loss, dense_warmup=self.dense_warmup)
        call = start_call(x, attention_mask, cu_seqlens, cache, self.hidden_size, self._cache_layout())
        counted = call.mask
        if indexer_loss_mask is not None:
            scored = boolean_mask(indexer_loss_mask, x, "indexer_loss_mask")
            counted = scored if counted is None else counted & scored
        output, loss_of = self._mix_and_index(call)
        if not return_indexer_loss:
            self._warn_if_untaught()
            return call.finish(output)
        loss = loss_of(None if counted is None else call.in_order(counted[..., None])[..., 0])
        return call.finish(output), loss

    def _warn_if_untaught(self) -> None:
        if self._has_warned or torch.compiler.is_compiling() or not (self.training and torch.is_grad_enabled()):
            return
        if self.indexer_learns:
            self._has_warned = True
            warnings.warn(
                f"{type(self).__name__} is training without its indexer loss, so the indexer does not learn. Pass "
                "return_indexer_loss=True and add that loss to yours, or freeze the indexer's weights.",
                stacklevel=1,
            )

    def _mix_and_index(self, call: Timeline) -> tuple[Tensor, IndexerLoss]:
        raise NotImplementedError

    def _indexer(self) -> nn.Module:
        raise NotImplementedError
