"""The fused ops as plain PyTorch expressions, which autograd differentiates."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.runtime.backend import accumulator_dtype, autocast_is_on
from fla_layers.runtime.export import is_exporting
from fla_layers.runtime.sequences import owners

IGNORED = -100


def log_decay(logits: Tensor, normalizer: float, clamp_min: float | None) -> Tensor:
    decay = F.logsigmoid(logits) / normalizer
    return decay if clamp_min is None else decay.clamp_min(clamp_min)


def swiglu(gate: Tensor, up: Tensor, dtype: torch.dtype) -> Tensor:
    return (F.silu(gate) * up).to(dtype)


def rms_norm(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, size: int, eps: float, dtype: torch.dtype
) -> Tensor:
    # The norm accumulates in float32 anyway; autocast would add a float32 copy of x.
    with torch.autocast(x.device.type, enabled=False) if autocast_is_on(x) else nullcontext():
        normed = F.rms_norm(x.unflatten(-1, (-1, size)), (size,), None if weight is None else weight.to(x.dtype), eps)
    return (normed.flatten(-2) if gate is None else normed.flatten(-2) * F.silu(gate)).to(dtype)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, boundaries: Tensor | None
) -> Tensor:
    (batch, time, channels), reach = x.shape, weight.shape[2] - 1
    if boundaries is None:
        inputs = F.pad(x, (0, 0, reach, 0)) if history is None else torch.cat([history, x], 1)
        if time == 0:
            # Still a function of the weights and the history: other ranks wait for the gradients of both.
            return _filter(F.pad(inputs, (0, 0, 0, 1)), weight, bias)[:, :0]
        return _filter(inputs, weight, bias).contiguous()

    # With a gap for its history before each sequence, a plain convolution is right.
    sequences = boundaries.shape[0] - 1
    slots = torch.arange(time, device=x.device) + reach * owners(boundaries, time)
    inputs = x.new_zeros(batch, time + reach * sequences + 1, channels).index_copy(1, slots + reach, x)
    if history is not None:
        gaps = torch.arange(sequences * reach, device=x.device).view(sequences, reach)
        gaps = gaps + boundaries[:-1, None].clamp(0, time)
        inputs = inputs.index_copy(1, gaps.flatten(), history.flatten(0, 1)[None])
    return _filter(inputs, weight, bias).index_select(1, slots)


def _filter(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.compiler.is_compiling():
        bias = None if bias is None else bias.to(inputs.dtype)
        return F.silu(F.conv1d(inputs.mT, weight.to(inputs.dtype), bias, groups=weight.shape[0])).mT
    # The compiler fuses these sums with their neighbours, and cannot lower conv1d for a length found in the data.
    time = inputs.shape[1] - weight.shape[2] + 1
    total = inputs.new_zeros(()) if bias is None else bias
    for offset, tap in enumerate(weight[:, 0].unbind(1)):
        total = total + tap * inputs.narrow(1, offset, time)
    return F.silu(total).to(inputs.dtype)


def next_history(
    x: Tensor, history: Tensor | None, boundaries: Tensor | None, lengths: Tensor | None, reach: int
) -> Tensor:
    """The last `reach` inputs of each sequence, in memory of their own: a view would keep all of `x` alive."""
    batch, time, channels = x.shape
    if history is None:
        history = x.new_zeros(batch if boundaries is None else boundaries.shape[0] - 1, reach, channels)
    if boundaries is None and lengths is None and not is_exporting():  # the slices would be guarded
        return torch.cat([history[:, time:], x[:, max(time - reach, 0) :]], 1)
    if time == 0:
        return history.clone()
    edges = torch.arange(batch + 1, device=x.device) * time if boundaries is None else boundaries
    lengths = edges.diff() if lengths is None else lengths.minimum(edges.diff())
    place = lengths.clamp_min(0)[:, None] + torch.arange(reach, device=x.device)  # counted from the history's start
    new = x.flatten(0, 1)[(edges[:-1, None] + place - reach).clamp(0, batch * time - 1)]
    old = history.gather(1, place.clamp_max(reach - 1)[..., None].expand_as(history))
    return torch.where(place[..., None] < reach, old, new)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.to(accumulator_dtype(logits.dtype)), labels, ignore_index=IGNORED, reduction="none")


def losses_leaving_gradient(logits: Tensor, labels: Tensor, scale: float) -> Tensor:
    """Returns the losses, and overwrites `logits` with `scale` times the gradient of their sum."""
    logprobs = logits.log_softmax(1, dtype=accumulator_dtype(logits.dtype))
    losses = F.nll_loss(logprobs, labels, ignore_index=IGNORED, reduction="none")
    gradient = logprobs.exp_().scatter_add_(1, labels.clamp_min(0)[:, None], logprobs.new_full((len(labels), 1), -1))
    torch.mul(gradient, scale * (labels != IGNORED)[:, None], out=logits)
    return losses
