"""The classifier of sequences."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import can_return_tuple

from fla_layers.models.base import FLAClassifierOutput
from fla_layers.models.classifier import Classifier
from fla_layers.models.inputs import find_boundaries, mask_of_new_tokens
from fla_layers.runtime.checks import check_shape


class FLAForSequenceClassification(Classifier):
    """Maps each sequence, a row or a packed document, to `config.num_labels` logits, read at its last token."""

    # The loss is a mean over this call's sequences, so Trainer has to scale it when it accumulates gradients.
    accepts_loss_kwargs = False
    _score_has_bias = False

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
    ) -> FLAClassifierOutput:
        """Takes the arguments of `FLAModel.forward` except a cache, and these.

        Args:
            attention_mask: Without it, a sequence ends at its last token that is not `config.pad_token_id`.
            labels: [sequences] class indices or, for regression and multi-label tasks, [sequences, num_labels].
        """
        cu_seqlens = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
        teaches_indexers = labels is not None and self.model.adds_indexer_loss(return_indexer_loss)
        decoded = self._decode(
            use_cache, kwargs, input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids,
            inputs_embeds=inputs_embeds, cu_seqlens=cu_seqlens, seq_idx=seq_idx,
            return_indexer_loss=return_indexer_loss, head_takes_indexer_loss=teaches_indexers,
            indexer_loss_mask=indexer_loss_mask,
        )  # fmt: skip
        hidden = decoded.last_hidden_state
        real = mask_of_new_tokens(attention_mask, hidden, past_tokens=0)
        if cu_seqlens is None:
            cu_seqlens = find_boundaries(hidden, real, position_ids, seq_idx)
        if real is None and input_ids is not None and self.config.pad_token_id is not None:
            real = input_ids.to(hidden.device) != self.config.pad_token_id
        logits = self.score(_at_last_tokens(hidden, real, cu_seqlens))
        loss: Any = None if labels is None else self._loss(logits, labels)
        if teaches_indexers:
            loss = loss + self.model.weighted_indexer_loss(decoded).to(loss)
        indexer_loss = decoded.indexer_loss if return_indexer_loss else None
        return FLAClassifierOutput(
            loss=loss, logits=logits, hidden_states=decoded.hidden_states, indexer_loss=indexer_loss
        )

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        sequences, num_labels = logits.shape
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        labels = labels.squeeze(1) if labels.shape[1:] == (1,) else labels
        if self.config.problem_type is None:
            # Kept in the config, from which a pipeline chooses between softmax and sigmoid.
            self.config.problem_type = _problem_type(labels, num_labels)
        if self.config.problem_type == "single_label_classification":
            check_shape("labels", labels, sequences=sequences)
            if labels.is_floating_point():
                raise TypeError(
                    f"labels has dtype {labels.dtype}, expected class indices; for scores, set num_labels=1"
                )
            return F.cross_entropy(logits, labels.to(logits.device, torch.int64))
        targets = (labels[:, None] if labels.ndim == num_labels == 1 else labels).to(logits)
        check_shape("labels", targets, sequences=sequences, num_labels=num_labels)
        loss = F.mse_loss if self.config.problem_type == "regression" else F.binary_cross_entropy_with_logits
        return loss(logits, targets)


def _problem_type(labels: Tensor, num_labels: int) -> Any:
    if num_labels == 1:
        return "regression"
    return "single_label_classification" if labels.ndim == 1 else "multi_label_classification"


def _at_last_tokens(hidden: Tensor, real: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """[sequences, D], zero for a sequence without a real token."""
    batch, time = hidden.shape[:2]
    if cu_seqlens is None:
        cu_seqlens = torch.arange(batch + 1, device=hidden.device) * time
    boundaries = cu_seqlens.to(hidden.device).clamp(0, batch * time)
    # Tokens are numbered from 1, so that 0 stands for none.
    numbers = torch.arange(batch * time + 1, device=hidden.device)
    latest = numbers if real is None else (numbers * F.pad(real.flatten(), (1, 0))).cummax(0).values
    last = latest[boundaries[1:]]
    return F.pad(hidden.flatten(0, 1), (0, 0, 1, 0))[torch.where(last > boundaries[:-1], last, 0)]
