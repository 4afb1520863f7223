"""The load-balancing loss of a mixture of experts, from a pass over a prefix tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from fla_layers.models.shared_prefix.errors import refusal
from fla_layers.models.shared_prefix.tree import PrefixTree


@contextmanager
def router_logits_of(model: Any) -> Iterator[list[Tensor]]:
    """Collects each layer's. Only the backbone knows of them, or the model would compute a loss of its own."""
    collected: list[Tensor] = []

    def ask(backbone: nn.Module, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, inputs | {"output_router_logits": True}

    def collect(backbone: nn.Module, args: tuple, output: Any) -> None:
        collected.extend(output.router_logits or ())
        output.router_logits = None
        seen.append(backbone)

    backbone, seen = model.base_model, list[nn.Module]()
    with backbone.register_forward_pre_hook(ask, with_kwargs=True), backbone.register_forward_hook(collect):
        yield collected
    if len(seen) != 1:
        raise refusal(model, "it does not call its base_model once. Set router_aux_loss_coef=0")


def load_balancing_loss(model: Any, router_logits: list[Tensor], tree: PrefixTree) -> Tensor:
    """Mixtral's, which TRL takes for every model. A token counts once for each row that has it."""
    if not router_logits:  # a config may have the option and no experts
        return torch.zeros(())
    if any(logits.shape[:-1] != tree.tokens.shape for logits in router_logits):
        raise refusal(model, "its router_logits are not one row for each token. Set router_aux_loss_coef=0")
    rows = torch.bincount(tree.places.flatten() + 1, minlength=1 + len(tree.tokens))[None, 1:]
    top_k = model.config.get_text_config().num_experts_per_tok
    loss: Any = load_balancing_loss_func
    return loss(tuple(router_logits), router_logits[0].shape[-1], top_k, rows)
