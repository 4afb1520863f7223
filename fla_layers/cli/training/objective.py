"""A batch's share of a step's loss, whatever the kind of model."""

from typing import Any

from torch import Tensor, nn

from fla_layers.cli.data.records import IGNORED
from fla_layers.cli.training.starting_model import runs_on_our_ops
from fla_layers.models.loss import summed_loss


class Objective:
    def __init__(self, model: Any) -> None:
        self._gives_loss = runs_on_our_ops(model)
        config = model.config.get_text_config()
        self._router_weight = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0)

    def __call__(self, model: nn.Module, batch: dict[str, Any], count: Tensor | int) -> Tensor:
        """The summed loss, over the `count` of tokens that all batches and processes score."""
        targets = batch["shift_labels"]
        if self._gives_loss:
            output = model(**batch, num_items_in_batch=count, use_cache=False)
            loss = output.loss
        else:  # some of these would shift the labels again, or ignore the count
            output = model(input_ids=batch["input_ids"], use_cache=False)
            loss = summed_loss(output.logits, targets, "auto") / count
        if (router_loss := output.get("aux_loss")) is not None:
            if self._gives_loss:  # then all of it is in each batch's loss, and would grow with their number
                loss = loss - self._router_weight * router_loss
            if model.training:
                loss = loss + self._router_weight * router_loss * (targets != IGNORED).sum() / count
        return loss
