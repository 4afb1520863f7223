"""The two exchanges that context parallelism is made of."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fla_layers.runtime.derivatives import first_order_only, refuse_transforms

# For functions that talk to other ranks. Unlike `torch.compiler.disable`, it does not load the compiler on import.
not_compiled = torch._disable_dynamo


def all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank's `x`, as [ranks, ...] on the device of `x`. The backward pass is one all-reduce."""
    refuse_transforms("all_gather", x)
    return _AllGather.apply(x, group)


def start_all_to_all(x: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Callable[[], Tensor]:
    """Sends `sent[r]` rows of `x` to each rank r in the background. The result waits for the rows that come back."""
    outgoing = _for_sending(x, group)
    incoming = outgoing.new_empty(sum(received), *x.shape[1:])
    work: Any = dist.all_to_all_single(incoming, outgoing, received, sent, group, async_op=True)
    device = x.device

    def finish() -> Tensor:
        work.wait()
        return incoming.to(device)

    return finish


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        own = _for_sending(x, group)
        gathered = own.new_empty(group.size(), *x.shape)
        dist.all_gather(list(gathered), own, group)
        return gathered.to(x.device)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        def own_sum() -> Tensor:
            sums = _for_sending(gradients, ctx.group).clone()
            dist.all_reduce(sums, group=ctx.group)
            return sums[ctx.group.rank()].to(gradients.device)

        return first_order_only("all_gather", own_sum, gradients), None


def _for_sending(x: Tensor, group: ProcessGroup) -> Tensor:
    """gloo sends from the host's memory."""
    return (x.cpu() if dist.get_backend(group) == "gloo" else x).contiguous()
