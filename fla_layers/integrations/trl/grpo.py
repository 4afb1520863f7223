"""GRPO that samples, scores and learns through shared prefixes."""

from collections import defaultdict
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from trl import GRPOTrainer

from fla_layers.integrations.attributes import replaced
from fla_layers.integrations.shared_prefix.refusals import checked_options, language_model
from fla_layers.integrations.trl.fused_head import SharedHead
from fla_layers.integrations.trl.hooks import check_attributes, check_hooks, moved
from fla_layers.integrations.trl.micro_batches import Batch, Regrouping, rows_per_pass
from fla_layers.integrations.trl.refusals import check_arguments, check_left_padding_is_harmless, check_trainer
from fla_layers.integrations.trl.sampling import sampling_shared

_HOOKS = {
    "_generate_single_turn": "prompt_ids images num_generations",
    "_get_per_token_logps_and_entropies": (
        "model input_ids attention_mask logits_to_keep batch_size compute_entropy compute_aux_loss images sampling_mask"
    ),
    "_prepare_inputs": "generation_batch",
    "_compute_loss": "model inputs",
}
_ATTRIBUTES = ("_buffered_inputs", "_metrics", "_entropy_bonus_enabled", "aux_loss_enabled", "generation_config")
# Each weighs a row alike in any micro-batch. "bnpo" divides by the micro-batch's tokens.
_SUMS_OVER_ROWS = ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo")

Scores = tuple[Tensor, Any, Any]  # log-probabilities, and entropies and the routers' loss if they were asked for


class SharedPrefixGRPOTrainer(GRPOTrainer):
    """TRL's `GRPOTrainer`, with its arguments, losses and metrics, computing a prompt once for all its completions.

    Raises:
        CannotSharePrefixes: A `ValueError` that names the option, the model's feature or the changed hook of TRL that
            stands in the way.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_hooks(GRPOTrainer, _HOOKS)
        check_arguments(GRPOTrainer, *args, **kwargs)
        super().__init__(*args, **kwargs)
        check_attributes(self, *_ATTRIBUTES)
        check_trainer(self)
        check_left_padding_is_harmless(self.model)
        if self.generation_config.use_cache is None:  # a model that was trained with checkpointing may have saved False
            self.generation_config.use_cache = True
        if self.rollout_func is None:
            checked_options(language_model(self.model), {"generation_config": self.generation_config})
        self._regrouping: Regrouping | None = None  # if the present micro-batch comes from one
        self._regrouped_scores: list[Scores] = []
        self._latest_scores: Scores | None = None
        self._known_scores: Scores | None = None

    def can_regroup(self) -> bool:
        """Whether a step's gradient is the same however its rows are cut into micro-batches."""
        has_own_loss = type(self)._compute_loss is not GRPOTrainer._compute_loss
        depends_on_batch = self.top_entropy_quantile < 1 or self._entropy_bonus_enabled or self.aux_loss_enabled
        return self.loss_type in _SUMS_OVER_ROWS and not (has_own_loss or depends_on_batch)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        with sampling_shared(self.accelerator.unwrap_model(self.model_wrapped)):
            return super()._generate_single_turn(*args, **kwargs)

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Any = None,
        sampling_mask: Tensor | None = None,
    ) -> Scores:
        if self._known_scores is not None:
            return self._known_scores
        head = SharedHead(
            ["entropy"] if compute_entropy else [],
            temperature=self.temperature,
            trains_entropy=self._entropy_bonus_enabled,
            in_float32=self.args.cast_lm_head_to_fp32,
        )
        if batch_size and not compute_aux_loss:
            batch_size = rows_per_pass(input_ids, attention_mask, batch_size)
        with head.answering(model):
            scores = super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, compute_aux_loss,
                images, sampling_mask,
            )  # fmt: skip
        self._latest_scores = scores
        return scores

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        inputs = super()._prepare_inputs(generation_batch)
        # Optimizer steps begin only at multiples of this, also after an epoch's short last step and after resuming.
        block = gcd(self.args.steps_per_generation, self.args.gradient_accumulation_steps)
        if not self.model.training or block == 1 or not self.can_regroup():
            self._regrouping = None
            return inputs
        index = next((index for index, batch in enumerate(self._buffered_inputs or ()) if batch is inputs), None)
        if index is None or len(self._buffered_inputs) != self.args.steps_per_generation:
            raise moved("_prepare_inputs does not take its micro-batches from _buffered_inputs")
        if index % block == 0:
            regrouping = Regrouping(self._buffered_inputs[index : index + block])
            self._regrouping, self._regrouped_scores = regrouping if regrouping.moves_rows else None, []
        if self._regrouping is None:
            return inputs
        if self._regrouping.originals[index % block] is not inputs:
            raise moved("_buffered_inputs changed within an optimizer step")
        return self._regrouping.batches[index % block]

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        regrouping, self._latest_scores = self._regrouping, None
        metrics = self._metrics if regrouping is None else defaultdict(lambda: defaultdict(list))  # logged below
        with replaced(self, "_metrics", metrics):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        scores, self._latest_scores = self._latest_scores, None
        if scores is None:
            raise moved("compute_loss never called _get_per_token_logps_and_entropies")
        if regrouping is not None:
            self._regrouped_scores.append(tree_map_only(Tensor, Tensor.detach, scores))
            if len(self._regrouped_scores) == len(regrouping.batches):
                self._log_original_batches(model, regrouping)
        return loss

    @torch.no_grad()
    def _log_original_batches(self, model: nn.Module, regrouping: Regrouping) -> None:
        """TRL logs means of its micro-batches' means. So its loss runs on those too, from the scores at hand."""
        logprobs, entropies, router_losses = zip(*self._regrouped_scores, strict=True)
        parts = regrouping.originals, regrouping.as_originally(logprobs), regrouping.as_originally(entropies)
        for batch, *scores in zip(*parts, router_losses, strict=True):
            with replaced(self, "_known_scores", tuple(scores)):
                self._compute_loss(model, batch)
