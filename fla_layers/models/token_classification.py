"""The classifier of tokens."""

from typing import Any

from torch import Tensor
from transformers.utils import can_return_tuple

from fla_layers.layers.checks import check_none
from fla_layers.models.base import FLATokenClassifierOutput
from fla_layers.models.classifier import Classifier
from fla_layers.models.inputs import loss_mask
from fla_layers.models.loss import averaged, indexer_share, summed_loss
from fla_layers.ops.fused import IGNORED
from fla_layers.runtime.checks import INDEX_DTYPES, check_dtype, check_shape


class FLAForTokenClassification(Classifier):
    """Maps each token to `config.num_labels` logits. With causal mixers, a token sees none after it.

    `AutoModelForTokenClassification` opens it.
    """

    _score_has_bias = True

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cu_seqlens: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        return_indexer_loss: bool = False,
        indexer_loss_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> FLATokenClassifierOutput:
        """Takes the arguments of `FLAModel.forward` except a cache, and these.

        Args:
            labels: [B, T], the class of each token itself, or -100 to leave it out.
            num_items_in_batch: Divides the summed loss, in place of this call's number of labels.
        """
        tokens, scored = inputs_embeds if input_ids is None else input_ids, None
        if labels is not None and isinstance(tokens, Tensor) and tokens.ndim > 1:
            self._check_labels(labels, tokens)
            if self.model.adds_indexer_loss(return_indexer_loss):
                scored = labels.to(tokens.device) != IGNORED
                counted = indexer_loss_mask
                indexer_loss_mask = scored if counted is None else scored & loss_mask(counted, scored)
        decoded = self._decode(
            use_cache, kwargs, input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids,
            inputs_embeds=inputs_embeds, cu_seqlens=cu_seqlens, cu_seq_lens_q=cu_seq_lens_q, seq_idx=seq_idx,
            return_indexer_loss=return_indexer_loss, head_takes_indexer_loss=scored is not None,
            indexer_loss_mask=indexer_loss_mask,
        )  # fmt: skip
        logits, count = self.score(decoded.last_hidden_state), kwargs.get("num_items_in_batch")
        loss: Any = None
        if labels is not None:
            loss = averaged(summed_loss(logits, labels, self.config.backend), labels, count)
        if scored is not None and indexer_loss_mask is not None:
            share = indexer_share(indexer_loss_mask, attention_mask, scored.sum() if count is None else count, loss)
            loss = loss + share * self.model.weighted_indexer_loss(decoded).to(loss)
        indexer_loss = decoded.indexer_loss if return_indexer_loss else None
        return FLATokenClassifierOutput(
            loss=loss, logits=logits, hidden_states=decoded.hidden_states, indexer_loss=indexer_loss
        )

    def _check_labels(self, labels: Tensor, tokens: Tensor) -> None:
        check_dtype("labels", labels, INDEX_DTYPES)
        check_shape("labels", labels, batch=tokens.shape[0], time=tokens.shape[1])
        # A forgotten `num_labels` is 2, and the loss's kernel would only return NaN.
        check_none(
            (labels >= self.num_labels) | ((labels < 0) & (labels != IGNORED)),
            f"labels has other values, expected -100 or classes below num_labels={self.num_labels}",
        )
