"""Causal attention in bfloat16 against SDPA's backends. Shapes are B, T, H, D."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.case import Contest, OpCase, shape_name
from benchmarks.ops import op_suite
from fla_layers.ops import attention

PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def causal_contest(
    shape: tuple[int, int, int, int], backward: bool, peer: str, dtype: torch.dtype = torch.bfloat16
) -> Contest:
    *inputs, d_output = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(4))

    def ours(*tensors: Tensor) -> Tensor:
        return attention(*tensors, causal=True)[0]

    def sdpa(*tensors: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        with sdpa_kernel(PEERS[peer]):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    def run(op: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(backward) for x in inputs]
        output = op(*leaves)
        return [output, *torch.autograd.grad(output, leaves, d_output)] if backward else [output]

    products, tensors = (7, 12) if backward else (2, 4)
    return Contest(
        partial(run, ours), partial(run, sdpa), tensors * d_output.nbytes, products * shape[1] * d_output.numel()
    )


CASES = [
    OpCase(shape_name(shape), work, peer, partial(causal_contest, shape, backward, peer))
    for shape in [(8, 2048, 16, 128), (4, 4096, 16, 128), (1, 16384, 16, 128), (4, 4096, 16, 64), (4, 4096, 8, 256)]
    for work, backward in [("forward", False), ("forward + backward", True)]
    for peer in PEERS
]
SUITES = {"attention": op_suite(CASES)}
