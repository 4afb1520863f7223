"""Our language model and fla's, with the same weights."""

from typing import Any

import torch
from torch import Tensor

from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.models.fla_checkpoint.tensors import convert_tensors

SIDES = ("ours", "fla")


def twin_models(config: dict[str, Any], dtype: torch.dtype, device: str, seed: int = 0) -> dict[str, Any]:
    """By side. `config` holds arguments that both configs take."""
    from fla.models import GLAConfig, GLAForCausalLM

    torch.manual_seed(seed)
    with torch.device(device):
        ours, peer = FLAForCausalLM(FLAConfig(**config)), GLAForCausalLM(GLAConfig(**config))
    weights = convert_tensors(peer.state_dict(), ours.config)
    with torch.no_grad():
        for name, weight in ours.named_parameters():
            weight.copy_(weights[name])
    return {"ours": ours.to(dtype), "fla": peer.to(dtype)}


def damp_blocks(model: Any) -> None:
    """At their usual size, 24 random blocks amplify rounding until it hides a fault. Time is the same."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data *= 0.01


def gradients_of(model: Any) -> list[Tensor]:
    """Copies, in the order of their names, which is the same on both sides."""
    return [weight.grad.clone() for _, weight in sorted(model.named_parameters())]
