"""AdamW on float32 master weights, for a model that holds their 16-bit copies.

Autocast makes the same copies in each step, and casts their gradients back for clipping and the optimizer to read
three times. Here one kernel reads each gradient as it is, clips it, takes the step and writes the next copy.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.optim import Optimizer

from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch
from fla_layers.runtime.sequences import index_table

_BLOCK = tl.constexpr(1024)
_COLUMNS = tl.constexpr(8)  # of a weight's row in the table: six addresses, its size, and its first program


class MasterAdamW(Optimizer):
    """Takes one group of contiguous weights, each a multiple of 8 elements, and turns them into `dtype` in place.

    Its state is that of torch's fused AdamW, so either resumes the other's.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(groups, {})
        (group,) = self.param_groups
        self.masters: dict[Tensor, Tensor] = {weight: weight.data for weight in group["params"]}
        owners: list[int] = []  # each program's row
        self._places = []
        for number, (weight, master) in enumerate(self.masters.items()):
            weight.data = master.to(dtype)
            self._places.append((master.numel(), len(owners)))
            owners += [number] * ceil_div(master.numel(), _BLOCK.value)
        device, (beta1, beta2) = group["params"][0].device, group["betas"]
        self._owners, self._scale = index_table(owners, device), torch.ones((), device=device)
        self._launch = Launch(
            adamw_kernel, len(owners), device, rate1=1 - beta1, rate2=1 - beta2, log_beta1=math.log(beta1),
            log_beta2=math.log(beta2), eps=group["eps"], DTYPE=getattr(tl, str(dtype).removeprefix("torch.")),
            num_warps=8,
        )  # fmt: skip

    def clip_gradients(self, weights: Iterable[Tensor], most: float) -> Tensor:
        """Like `clip_grad_norm_`, but its own weights' gradients are only scaled in the step, and so not rounded."""
        own = [x.grad for x in self.masters]
        others = [x.grad for x in weights if x not in self.masters and x.grad is not None]
        norms = [norm for part in (own, others) for norm in torch._foreach_norm(part, 2, torch.float32)]  # type: ignore[arg-type]
        total = torch.linalg.vector_norm(torch.stack(norms))
        self._scale = (most / (total + 1e-6)).clamp_max(1)
        torch._foreach_mul_(others, self._scale)
        return total

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,), table = self.param_groups, []
        for (weight, master), place in zip(self.masters.items(), self._places, strict=True):
            if not (state := self.state[weight]):
                state["step"] = master.new_zeros(())
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(master), torch.zeros_like(master)
            gradient: Any = weight.grad
            if gradient.data_ptr() % 16 or not gradient.is_contiguous():
                weight.grad = gradient = gradient.clone(memory_format=torch.contiguous_format)
            tensors = weight, gradient, master, state["exp_avg"], state["exp_avg_sq"], state["step"]
            table += [*map(Tensor.data_ptr, tensors), *place]
        torch._foreach_add_([self.state[weight]["step"] for weight in self.masters], 1)
        rate, device = float(group["lr"]), self._owners.device
        self._launch(index_table(table, device), self._owners, self._scale, rate, rate * group["weight_decay"])


@triton.jit
def _at(row: tl.tensor, COLUMN: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(row + COLUMN).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def adamw_kernel(
    table: tl.tensor, owners: tl.tensor, scale: tl.tensor, rate: tl.tensor, decay: tl.tensor, rate1: tl.tensor,
    rate2: tl.tensor, log_beta1: tl.tensor, log_beta2: tl.tensor, eps: tl.tensor, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    row = table + tl.load(owners + tl.program_id(0)) * _COLUMNS
    element = (tl.program_id(0) - tl.load(row + 7)) * _BLOCK + tl.arange(0, _BLOCK)
    inside = element < tl.multiple_of(tl.load(row + 6), 8)
    masters, means, squares = _at(row, 2, tl.float32), _at(row, 3, tl.float32), _at(row, 4, tl.float32)
    gradient = tl.load(_at(row, 1, DTYPE) + element, inside).to(tl.float32) * tl.load(scale)
    weight = tl.load(masters + element, inside)
    mean, square = tl.load(means + element, inside), tl.load(squares + element, inside)
    step = tl.load(tl.load(row + 5).to(tl.pointer_type(tl.float32)))

    mean += rate1 * (gradient - mean)
    square += rate2 * (gradient * gradient - square)
    divisor = tl.sqrt_rn(square / (1 - tl.exp(step * log_beta2))) + eps
    weight -= decay * weight + rate / (1 - tl.exp(step * log_beta1)) * mean / divisor
    tl.store(means + element, mean, inside)
    tl.store(squares + element, square, inside)
    tl.store(masters + element, weight, inside)
    tl.store(_at(row, 0, DTYPE) + element, weight.to(DTYPE), inside)
