"""DPO that computes a prompt once for its chosen and its rejected completion."""

from typing import Any

from torch import nn
from trl import DPOTrainer

from fla_layers.integrations.trl.fused_head import SharedHead
from fla_layers.integrations.trl.hooks import check_hooks
from fla_layers.integrations.trl.refusals import check_arguments, check_trainer

_HOOKS = {"compute_loss": "model inputs return_outputs num_items_in_batch", "compute_ref_log_probs": "model inputs"}


class SharedPrefixDPOTrainer(DPOTrainer):
    """TRL's `DPOTrainer`, with its arguments, losses and metrics, computing a prompt once for both its completions.

    Raises:
        CannotSharePrefixes: A `ValueError` that names the option, the model's feature or the changed hook of TRL that
            stands in the way.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_hooks(DPOTrainer, _HOOKS)
        check_arguments(DPOTrainer, *args, **kwargs)
        super().__init__(*args, **kwargs)
        check_trainer(self)

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        with SharedHead().answering(model):
            return super().compute_ref_log_probs(model, inputs)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        head = SharedHead(["entropy", "mean_logits", "is_top1", *["log_sum_sq_probs"] * self.args.use_weighting])
        with head.answering(model, self.model, self.ref_model, calls=1 if self.args.precompute_ref_log_probs else 2):
            return super().compute_loss(model, inputs, *args, **kwargs)
