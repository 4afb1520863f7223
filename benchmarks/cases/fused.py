"""The fused ops against their PyTorch expressions, compiled and eager, on the 340M model's 8 x 2048 tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Contest, OpCase, shape_name
from benchmarks.ops import op_suite
from fla_layers import ops

BATCH, TIME, HIDDEN, MLP, VOCABULARY = 8, 2048, 1024, 2816, 32000
Op = Callable[..., Tensor]


def randn(*shape: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape, device="cuda", dtype=torch.bfloat16)).requires_grad_()


def contest(op: Op, inputs: Sequence[Tensor], passes: int, operations: int = 0, peer: Op | None = None) -> Contest:
    """Forward and backward, which must read or write `passes` tensors of the first input's size."""
    expression = peer or partial(op, backend="torch")
    with torch.no_grad():
        d_output = torch.rand_like(op(*inputs))

    def step(function: Op) -> tuple[Tensor, ...]:
        output = function(*inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, d_output)

    torch.compiler.reset()
    ours, compiled, eager = (partial(step, f) for f in (op, torch.compile(expression, dynamic=False), expression))
    return Contest(ours, compiled, passes * inputs[0].nbytes, operations, {"eager": eager})


def gate_contest() -> Contest:
    return contest(ops.log_decay, [randn(BATCH, TIME, HIDDEN // 2)], 5)


def norm_contest(gated: bool) -> Contest:
    x = randn(BATCH, TIME, HIDDEN)
    if gated:
        return contest(partial(ops.gated_rms_norm, head_size=256), [x, randn(*x.shape), randn(256)], 8)
    return contest(lambda x, weight, **path: ops.gated_rms_norm(x, None, weight, **path), [x, randn(HIDDEN)], 5)


def swiglu_contest() -> Contest:
    return contest(ops.swiglu, [randn(BATCH, TIME, MLP) for _ in range(2)], 8)


def convolution_contest(packed: bool) -> Contest:
    x = randn(1, BATCH * TIME, HIDDEN) if packed else randn(BATCH, TIME, HIDDEN)
    boundaries = torch.tensor([0, 100, 3000, 3001, 9000, BATCH * TIME], device="cuda") if packed else None

    def convolve(*inputs: Tensor, backend: Literal["auto", "torch"] = "auto") -> Tensor:
        return ops.short_convolution(inputs[0], inputs[1], cu_seqlens=boundaries, backend=backend)[0]

    return contest(convolve, [x, randn(HIDDEN, 1, 4, scale=0.5)], 5)


def loss_contest(with_head: bool) -> Contest:
    labels = torch.randint(VOCABULARY, (BATCH, TIME), device="cuda")
    if not with_head:
        return contest(partial(ops.cross_entropy, labels=labels), [randn(BATCH, TIME, VOCABULARY)], 3)

    def from_all_logits(hidden: Tensor, weight: Tensor) -> Tensor:
        return ops.cross_entropy(F.linear(hidden, weight), labels, backend="torch").sum()

    inputs = [randn(BATCH, TIME, HIDDEN), randn(VOCABULARY, HIDDEN, scale=0.02)]
    operations = 6 * BATCH * TIME * HIDDEN * VOCABULARY
    return contest(partial(ops.linear_cross_entropy, labels=labels), inputs, 2, operations, from_all_logits)


_CONTESTS: list[tuple[str, int, Callable[[], Contest]]] = [
    ("log_decay", HIDDEN // 2, gate_contest),
    ("gated_rms_norm", HIDDEN, partial(norm_contest, gated=True)),
    ("gated_rms_norm, no gate", HIDDEN, partial(norm_contest, gated=False)),
    ("swiglu", MLP, swiglu_contest),
    ("short_convolution", HIDDEN, partial(convolution_contest, packed=False)),
    ("short_convolution, packed", HIDDEN, partial(convolution_contest, packed=True)),
    ("cross_entropy", VOCABULARY, partial(loss_contest, with_head=False)),
    ("linear_cross_entropy", VOCABULARY, partial(loss_contest, with_head=True)),
]
CASES = [
    OpCase(f"{name} {shape_name((BATCH, TIME, width))}", "forward + backward", "torch.compile", build, family="fused")
    for name, width, build in _CONTESTS
]
SUITES = {"fused": op_suite(CASES)}
