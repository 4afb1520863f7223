"""Muon on many matrices at once. One at a time, its products are too small for a GPU, and too many for the host."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.linalg import vector_norm
from torch.optim import Muon

from fla_layers.cli.training.parallel import placed_like

MOST_ELEMENTS = 2**25  # in one stack of matrices, unless it has only one


class BatchedMuon(Muon):
    """torch's Muon with Nesterov momentum. A step overwrites the gradients.

    Its updates are as large as AdamW's, so one learning rate and one weight decay suit both.
    """

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, nesterov=True, adjust_lr_fn="match_rms_adamw", **options)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[weight.shape].append(weight)
            for shape, weights in alike.items():
                size = max(MOST_ELEMENTS // shape.numel(), 1)
                for start in range(0, len(weights), size):
                    self._update(weights[start : start + size], group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        gradients, momenta = [x.grad for x in weights], [self.state[x]["momentum_buffer"] for x in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"])

        # On shards, each product would communicate, and add up in bfloat16.
        shape, is_sharded = weights[0].shape, isinstance(weights[0], DTensor)
        stack = torch.empty(len(weights), *shape, dtype=torch.bfloat16, device=weights[0].device)
        torch._foreach_copy_(stack.unbind(), [x.full_tensor() for x in gradients] if is_sharded else gradients)
        updates = list(_orthogonalized(stack, group["ns_coefficients"], group["ns_steps"], group["eps"]))
        if is_sharded:
            updates = list(map(placed_like, weights, updates))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)


def _orthogonalized(x: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """Newton-Schulz steps, which take each matrix's singular values to about one. They overwrite `x`."""
    (a, b, c), is_tall = coefficients, x.shape[1] > x.shape[2]
    x /= vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(eps)
    for _ in range(steps):
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=a)
    return x
