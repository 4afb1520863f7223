"""Cross entropy. A program reads one token's V logits, BV at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused import pytorch
from fla_layers.ops.fused.kernels.launch import launch
from fla_layers.runtime.gpu import next_power_of_2

_IGNORED = tl.constexpr(pytorch.IGNORED)


def _launch(kernel: triton.JITFunction, tensors: tuple[Tensor | None, ...], logits: Tensor) -> None:
    tokens, size = logits.shape
    launch(kernel, tokens, 8, (logits, *tensors), size, min(next_power_of_2(size), 4096))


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


def losses_and_lse(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    losses, lse = (logits.new_empty(len(labels), dtype=torch.float32) for _ in range(2))
    _launch(cross_entropy_kernel, (labels, losses, lse), logits)
    return losses, lse


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return losses_and_lse(logits, labels)[0]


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


def cross_entropy_backward(d_losses: Tensor, logits: Tensor, labels: Tensor, lse: Tensor) -> Tensor:
    d_logits = torch.empty_like(logits)
    _launch(cross_entropy_backward_kernel, (labels, lse, d_losses, d_logits), logits)
    return d_logits


def losses_leaving_gradient(logits: Tensor, labels: Tensor, scale: float) -> Tensor:
    """Returns the losses, and overwrites `logits` with `scale` times the gradient of their sum."""
    losses, lse = losses_and_lse(logits, labels)
    _launch(cross_entropy_backward_kernel, (labels, lse, torch.full_like(lse, scale), logits), logits)
    return losses
