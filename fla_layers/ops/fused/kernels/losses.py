"""Cross entropy. A program reads one token's V logits, BV at a time."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.records import IGNORED, CrossEntropy
from fla_layers.runtime.gpu import next_power_of_2
from fla_layers.runtime.launch import Launch, allocator
from fla_layers.runtime.op import define_op

_IGNORED = tl.constexpr(IGNORED)


def _launch(kernel: Any, logits: Tensor) -> Launch:
    rows, size = logits.shape[:-1].numel(), logits.shape[-1]
    return Launch(kernel, rows, logits.device, V=size, BV=min(next_power_of_2(size), 4096), num_warps=8)


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor, labels: tl.tensor, losses: tl.tensor, lse: tl.tensor, V: tl.constexpr, BV: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, label = logits + token * V, tl.load(labels + token)
    # A finite start keeps a block of nothing but -inf from making NaN.
    peak, sums = tl.full([], -3.4e38, tl.float32), tl.zeros([BV], tl.float32)
    for first in range(0, V, BV):
        column = first + tl.arange(0, BV)
        values = tl.load(row + column, column < tl.where(label == _IGNORED, 0, V), 0.0).to(tl.float32)
        values = tl.where(column < V, values, -float("inf"))
        next_peak = tl.maximum(peak, tl.max(values, 0))
        peak, sums = next_peak, sums * tl.exp(peak - next_peak) + tl.exp(values - next_peak)
    log_total, is_valid = tl.log(tl.sum(sums, 0)), (label >= 0) & (label < V)
    loss = tl.where(is_valid, peak - tl.load(row + label, is_valid, 0.0).to(tl.float32) + log_total, float("nan"))
    tl.store(losses + token, tl.where(label == _IGNORED, 0.0, loss))
    tl.store(lse + token, tl.where(is_valid, peak + log_total, float("nan")))  # or it would train on a wrong label


def bind_cross_entropy(inputs: tuple[Any, ...]) -> Callable[[Any], tuple[Tensor, Tensor]]:
    """From logits and labels to the losses and the lse."""
    launch, new = _launch(cross_entropy_kernel, inputs[0]), allocator(inputs[1].shape, torch.float32, inputs[0].device)

    def score(inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        launch(inputs[0], inputs[1].long(), losses := new(), lse := new())
        return losses, lse

    return score


@triton.jit
def cross_entropy_backward_kernel(
    logits: tl.tensor, labels: tl.tensor, lse: tl.tensor, d_losses: tl.tensor, d_logits: tl.tensor,
    V: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    label, total, d_loss = tl.load(labels + token), tl.load(lse + token), tl.load(d_losses + token)
    for first in range(0, V, BV):
        column = first + tl.arange(0, BV)
        values = tl.load(logits + token * V + column, column < tl.where(label == _IGNORED, 0, V), -float("inf"))
        gradient = (tl.exp(values.to(tl.float32) - total) - tl.where(column == label, 1.0, 0.0)) * d_loss
        tl.debug_barrier()  # in place, and in a row narrower than the program, several threads read each logit
        tl.store(d_logits + token * V + column, tl.where(label == _IGNORED, 0.0, gradient), column < V)


def bind_cross_entropy_backward(task: tuple[CrossEntropy, Tensor, Tensor]) -> Callable[[Any], tuple[Tensor]]:
    launch = _launch(cross_entropy_backward_kernel, task[0].logits)

    def gradient(task: tuple[CrossEntropy, Tensor, Tensor]) -> tuple[Tensor]:
        (logits, labels, _), lse, d_losses = task
        launch(logits, labels.long(), lse, d_losses, d_logits := torch.empty_like(logits))
        return (d_logits,)

    return gradient


def _bind_chunk(chunk: tuple[Tensor, Tensor, float | None]) -> Callable[[Any], Tensor]:
    score, launch = bind_cross_entropy(chunk), _launch(cross_entropy_backward_kernel, chunk[0])

    def run(chunk: tuple[Tensor, Tensor, float | None]) -> Tensor:
        (logits, labels, scale), (losses, lse) = chunk, score(chunk)
        if scale is not None:
            launch(logits, labels, lse, torch.full_like(lse, scale), logits)
        return losses

    return run


losses_leaving_gradient = define_op("losses_leaving_gradient", plan=_bind_chunk)
