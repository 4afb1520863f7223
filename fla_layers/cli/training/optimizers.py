"""Which weights decay, another optimizer beside AdamW, and the learning rate's schedule."""

import argparse
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers.pytorch_utils import Conv1D

from fla_layers.cli.training.settings import warmup_and_decay
from fla_layers.integrations.patching.recognition import modeling_module
from fla_layers.layers import Mixer
from fla_layers.ops.fused import MOST_RANK

SCHEDULES = {"cosine": "cosine", "wsd": "warmup_stable_decay", "constant": "constant_with_warmup"}


def exempt_from_decay(model: nn.Module) -> set[str]:
    """Beside the biases and norms that the Trainer finds."""
    exempt = set()
    for path, module in model.named_modules():
        if isinstance(module, Mixer):
            exempt |= {f"{path}.{name}" for name in module.no_weight_decay}
        elif modeling_module(module):  # transformers' rates, skips, and norms of other names
            own = module.named_parameters(path, recurse=False)
            exempt |= {name for name, weight in own if weight.ndim < 2 or name.endswith("A_log")}
    return exempt


def schedule_arguments(settings: argparse.Namespace) -> dict[str, Any]:
    warmup_steps, decay_steps = warmup_and_decay(settings)
    options = {"num_decay_steps": decay_steps, "decay_type": "linear"} if settings.schedule == "wsd" else {}
    kind = SCHEDULES[settings.schedule]
    return {"lr_scheduler_type": kind, "warmup_steps": warmup_steps, "lr_scheduler_kwargs": options}


def block_matrices(model: Any) -> set[Any]:
    """Those of the linear layers but the head."""
    linears = (module for module in model.modules() if isinstance(module, nn.Linear | Conv1D))
    return {module.weight for module in linears} - {model.get_output_embeddings().weight}


def matrices_for_masters(model: Any) -> set[Any]:
    """Those that autocast would cast, and that `MasterAdamW` takes. A low-rank gate's kernel reads float32 itself."""
    return {x for x in block_matrices(model) if x.numel() % 8 == 0 and x.shape[1] > MOST_RANK}


class BesideAdamW(Optimizer):
    """Takes `matrices` out of `adamw`, and gives them to an optimizer of another `kind`, with these of its settings."""

    def __init__(self, adamw: Optimizer, kind: Any, matrices: set[Any], *settings: str) -> None:
        taken = []
        for group in adamw.param_groups:
            if weights := [weight for weight in group["params"] if weight in matrices]:
                taken.append({"params": weights, **{name: group[name] for name in ("lr", "weight_decay", *settings)}})
            group["params"] = [weight for weight in group["params"] if weight not in matrices]
        self.parts = (kind(taken), adamw)
        groups = [group | {"part": n} for n, part in enumerate(self.parts) for group in part.param_groups]
        super().__init__(groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for number, part in enumerate(self.parts):
            # Each time, since accelerate replaces both as it moves the state to the device.
            part.param_groups = [group for group in self.param_groups if group["part"] == number]
            part.state = self.state
            part.step()
