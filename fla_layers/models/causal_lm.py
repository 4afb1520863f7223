"""The language model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import can_return_tuple

from fla_layers.models.base import FLACausalLMOutput, FLAPreTrainedModel
from fla_layers.models.cache import FLACache
from fla_layers.models.compat import CACHE_NAME, either_cache
from fla_layers.models.config import FLAConfig
from fla_layers.models.decoder import FLAModel
from fla_layers.models.generation.mixin import FLAGenerationMixin
from fla_layers.models.generation.replay import StepReplay
from fla_layers.models.inputs import later_starts, loss_mask
from fla_layers.models.loss import (
    averaged,
    indexer_share,
    shifted,
    summed_loss,
    summed_loss_in_chunks,
    within_documents,
)
from fla_layers.runtime.checks import check_shape, check_tensor


class FLAForCausalLM(FLAPreTrainedModel, FLAGenerationMixin):
    """A language model: an `FLAModel` as `model`, and `lm_head`, which gives the logits of each next token.

    A call with labels returns the loss too, and `generate` decodes from an `FLACache`. It refuses mixers that look
    ahead. `AutoModelForCausalLM` opens it.
    """

    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: FLAConfig) -> None:
        super().__init__(config)
        self.model = FLAModel(config)
        if self.model.looks_ahead:
            raise ValueError("a mixer looks ahead, expected 'causal' ones: the model would see the token to predict")
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: FLACache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        # Named here because Trainer drops the data columns that this signature lacks.
        cu_seqlens: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        past_key_values: FLACache | None = None,
        return_indexer_loss: bool = False,
        indexer_loss_mask: Tensor | None = None,
        return_logits: bool | None = None,
        step_replay: StepReplay | None = None,
        **kwargs: Any,
    ) -> FLACausalLMOutput:
        """Takes the arguments of `FLAModel.forward`, and these.

        Args:
            labels: [B, T]. Position t is scored on `labels[:, t + 1]`, unless that is -100 or in another document.
            shift_labels: [B, T], labels that are shifted already. They take the place of `labels`.
            num_items_in_batch: Divides the summed loss, in place of this call's number of labels.
            logits_to_keep: How many final positions get logits (0 for all), or their indices.
            return_logits: False computes the loss without ever holding all logits. None means `config.return_logits`
                in a call with labels.
            step_replay: Set by `generate` for a call that feeds one unmasked token to each row of the cache.

        In training mode, the loss includes the indexers' at the scored positions, times `config.indexer_loss_weight`.
        In evaluation mode it has only their gradient.
        """
        cache = either_cache(cache, past_key_values)
        if step_replay is not None:
            step = {"input_ids": input_ids, CACHE_NAME: cache, "output_hidden_states": False, "return_dict": True}
            return step_replay.step(self.forward, step, step[CACHE_NAME])
        # Not in the signature: Trainer reports no evaluation loss unless it gets every argument named *label*.
        shift_labels = kwargs.pop("shift_labels", None)
        if kwargs.get("process_group") is not None:
            _check_labels_of_slice(labels, shift_labels, kwargs.get("num_items_in_batch"))
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        name, targets = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
        if return_logits is None:
            return_logits = self.config.return_logits
        elif not return_logits and targets is None:
            raise ValueError("return_logits is False, expected labels with it: there would be nothing to return")
        cu_seqlens = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
        tokens, scored = inputs_embeds if input_ids is None else input_ids, None
        count = kwargs.get("num_items_in_batch")
        if targets is not None and isinstance(tokens, Tensor) and tokens.ndim > 1:
            check_tensor(name, targets)
            check_shape(name, targets, batch=tokens.shape[0], time=tokens[:, kept].shape[1])
            if shift_labels is None:
                starts = later_starts(tokens, attention_mask, cu_seqlens, position_ids, seq_idx)
                if starts is not None:
                    labels, count = within_documents(targets, starts[:, kept], count)
                    targets = labels
            if self.model.adds_indexer_loss(return_indexer_loss):
                scored = _scored_positions(tokens, name, targets, kept)
                counted = indexer_loss_mask
                indexer_loss_mask = scored if counted is None else scored & loss_mask(counted, scored)
        decoded = self.model(
            input_ids,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            cu_seqlens=cu_seqlens,
            seq_idx=seq_idx,
            cache=cache,
            return_indexer_loss=return_indexer_loss,
            head_takes_indexer_loss=scored is not None,
            indexer_loss_mask=indexer_loss_mask,
            return_dict=True,
            **kwargs,
        )
        hidden, cache = decoded.last_hidden_state[:, kept], getattr(decoded, CACHE_NAME)
        if cache is not None:
            cache.is_midway = True  # the head may yet fail
        if targets is None:
            loss, logits = None, self.lm_head(hidden)
        else:
            loss, logits = self._language_loss(hidden, labels, shift_labels, count, return_logits)
            if scored is not None and indexer_loss_mask is not None:
                share = indexer_share(indexer_loss_mask, attention_mask, scored.sum() if count is None else count, loss)
                loss = loss + share * self.model.weighted_indexer_loss(decoded).to(loss)
        if cache is not None:
            cache.is_midway = False
        return FLACausalLMOutput(
            loss=loss,
            logits=logits,
            hidden_states=decoded.hidden_states,
            indexer_loss=decoded.indexer_loss if return_indexer_loss else None,
            **{CACHE_NAME: cache},
        )

    def _language_loss(
        self, hidden: Tensor, labels: Any, shift_labels: Tensor | None, count: Tensor | int | None, return_logits: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and the logits if they are to be returned."""
        if self.loss_function is not ForCausalLMLoss:
            # It may be no sum over tokens, so it gets them all at once.
            logits = self.lm_head(hidden)
            loss = self.loss_function(
                logits=logits,
                labels=labels,
                vocab_size=logits.shape[-1],
                shift_labels=None if shift_labels is None else shift_labels.contiguous(),
                num_items_in_batch=count,
            )
            return loss, logits if return_logits else None
        targets, backend = shifted(labels) if shift_labels is None else shift_labels, self.config.backend
        if return_logits:
            logits = self.lm_head(hidden)
            return averaged(summed_loss(logits, targets, backend), targets, count), logits
        total = summed_loss_in_chunks(self.lm_head, hidden, targets, self.config.vocab_size, backend)
        return averaged(total, targets, count), None


def _scored_positions(tokens: Tensor, name: str, targets: Tensor, kept: slice | Tensor) -> Tensor:
    """[B, T]: where the language loss is taken."""
    scored = tokens.new_zeros(tokens.shape[:2], dtype=torch.bool)
    has_label = targets.to(scored.device) != -100
    scored[:, kept] = F.pad(has_label, (0, 1))[:, 1:] if name == "labels" else has_label
    return scored


def _check_labels_of_slice(labels: Tensor | None, shift_labels: Tensor | None, count: Tensor | int | None) -> None:
    if labels is not None and shift_labels is None:
        raise ValueError("labels came with process_group, expected shift_labels: shift them first, then slice")
    if shift_labels is not None and count is None:
        raise ValueError(
            "shift_labels came with process_group, expected num_items_in_batch too: the count on all ranks"
        )
