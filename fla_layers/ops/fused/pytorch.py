"""The fused ops as plain PyTorch expressions, which autograd differentiates."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fla_layers.ops.fused.records import (
    IGNORED,
    Activation,
    Append,
    Convolution,
    CrossEntropy,
    LogDecay,
    LowRankDecay,
    NormedRotary,
    StepGates,
)
from fla_layers.runtime.backend import accumulator_dtype, autocast_is_on, needs_gradient
from fla_layers.runtime.export import is_exporting, log_sigmoid
from fla_layers.runtime.sequences import owners

CHECKSUM_GROUP = 64  # words of 8 bytes
CHECKSUM_FACTOR = 0x5851F42D4C957F2D
_CHECKSUM_CHUNK = 2**17  # words, so that the temporaries stay in the cache


def log_decay(inputs: LogDecay) -> Tensor:
    logits, normalizer, clamp_min, _ = inputs
    if _is_compiled() and clamp_min is None and needs_gradient(logits):
        return _TracedLogDecay.apply(logits, normalizer)
    decay = log_sigmoid(logits) / normalizer
    return decay if clamp_min is None else decay.clamp_min(clamp_min)


def low_rank_decay(inputs: LowRankDecay) -> Tensor:
    return log_decay(LogDecay(F.linear(*inputs[:3]), *inputs[3:]))


class _TracedLogDecay(torch.autograd.Function):
    """Keeps its output for the backward pass, as the kernel does."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, normalizer: float) -> Tensor:
        decay = F.logsigmoid(logits) / normalizer
        ctx.normalizer = normalizer
        ctx.save_for_backward(decay)
        return decay

    @staticmethod
    def backward(ctx: Any, d_decay: Tensor) -> tuple[Tensor | None, ...]:
        (decay,) = ctx.saved_tensors
        slope = (decay.to(accumulator_dtype(decay.dtype)) * ctx.normalizer).expm1() / -ctx.normalizer
        return (d_decay * slope).to(decay.dtype), None


def step_gates(inputs: StepGates) -> tuple[Tensor, Tensor]:
    logits, A_log, dt_bias, beta_logits, mask, beta_max, lower_bound, dt_min, dt_max, _ = inputs
    dtype = accumulator_dtype(logits.dtype)
    z = logits.to(dtype) + dt_bias.to(dtype)
    rate = A_log.to(dtype).exp()[:, None].expand(-1, logits.shape[2] // A_log.shape[0]).flatten()
    if lower_bound is None:
        dt = F.softplus(z, threshold=40)  # at the default of 20, float64 would see the jump
        dt = dt if dt_min is None else dt.clamp(dt_min, dt_max)
        g = -rate * dt
    else:
        g = lower_bound * (rate * z).sigmoid()
    weights = dt.to(logits.dtype) if beta_logits is None else beta_max * beta_logits.to(dtype).sigmoid()
    if mask is None:
        return g, weights
    return torch.where(mask[..., None], g, 0), torch.where(mask[..., None], weights, 0)


def _is_compiled() -> bool:
    """Export keeps no backward pass to save memory in, and its strict mode would lose our own."""
    return torch.compiler.is_compiling() and not is_exporting()


def activation(inputs: Activation) -> tuple[Tensor, ...]:
    (x, gate, weight, matrices, size, eps, _, kind, zero_centered, returns_x, addend), dtype = inputs, inputs.dtype
    if returns_x:
        x = x if addend is None else (x + addend).to(x.dtype)
        return *activation(Activation(x, gate, weight, matrices, size, eps, "torch", kind, zero_centered)), x
    options = size, eps, kind, zero_centered
    if not (_is_compiled() and needs_gradient(*matrices)) or (gate is None and eps is None):
        y = _activate(x, gate, weight, *options).to(dtype)
        return tuple([F.linear(y, matrix) for matrix in matrices]) if matrices else (y,)
    # Left alone, the compiler keeps whatever a matrix product reads, and so any view made outside the checkpoint.
    rows = checkpoint(
        lambda x, gate, weight: _activate(x, gate, weight, *options).to(dtype).reshape(-1, x.shape[-1]),
        x, gate, weight, use_reentrant=False,
    )  # fmt: skip
    return tuple([F.linear(rows, matrix).view(*x.shape[:-1], matrix.shape[0]) for matrix in matrices])


def _activate(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, size: int | None, eps: float | None, kind: str,
    zero_centered: bool,
) -> Tensor:  # fmt: skip
    if eps is not None:
        # `x` comes first: a compiled checkpoint saves its inputs in the order of use, with dynamic shapes or without.
        heads = x.unflatten(-1, (-1, x.shape[-1] if size is None else size))
        weight = None if weight is None else weight.to(x.dtype)
        # The norm accumulates in float32 anyway; autocast would add a float32 copy of x.
        with torch.autocast(x.device.type, enabled=False) if autocast_is_on(x) else nullcontext():
            heads = F.rms_norm(heads, (heads.shape[-1],), None if zero_centered else weight, eps)
            x = (torch.addcmul(heads, heads, weight) if zero_centered and weight is not None else heads).flatten(-2)
    return x if gate is None else x * (gate.sigmoid() if kind == "sigmoid" else F.silu(gate))


def normed_rotary(inputs: NormedRotary) -> tuple[Tensor, Tensor | None]:
    x, weight, cos, sin, eps, zero_centered, _ = inputs
    size, half, dtype = weight.shape[0], cos.shape[2] // 2, accumulator_dtype(x.dtype)
    heads = _activate(x[..., :size].to(dtype), None, weight, None, eps, "silu", zero_centered)
    first, second, rest = heads.split([half, half, size - 2 * half], 3)
    turned = heads[..., : 2 * half] * cos[:, :, None] + torch.cat([-second, first], 3) * sin[:, :, None]
    return torch.cat([turned, rest], 3).to(x.dtype), x[..., size:].contiguous() if inputs.has_gate else None


def convolution(inputs: Convolution) -> tuple[Tensor, Tensor | None]:
    inputs = inputs.placed()
    return _convolve(*inputs[:5]), _next_history(inputs) if inputs.output_history else None


def _convolve(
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


def _next_history(inputs: Convolution) -> Tensor:
    """The last inputs of each sequence, in memory of their own: a view would keep all of `x` alive."""
    x, weight, _, history, boundaries, lengths = inputs[:6]
    (batch, time, channels), reach = x.shape, weight.shape[2] - 1
    if history is None:
        history = x.new_zeros(inputs.sequences.size, reach, channels)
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


def append_token(inputs: Append) -> None:
    keys, values, used, k, v, mask, _ = inputs
    rows = torch.arange(len(k), device=k.device)
    for stored, new in ((keys, k), (values, v)):
        stored.unflatten(0, (len(k), -1)).index_put_((rows, used), new)
    used.add_(1 if mask is None else mask)


def cross_entropy(inputs: CrossEntropy) -> tuple[Tensor, ...]:
    logits, labels, _ = inputs
    rows = logits.reshape(labels.numel(), logits.shape[-1]).to(accumulator_dtype(logits.dtype))
    return (F.cross_entropy(rows, labels.long().flatten(), ignore_index=IGNORED, reduction="none").view(labels.shape),)


def losses_leaving_gradient(chunk: tuple[Tensor, Tensor, float | None]) -> Tensor:
    """Returns the losses. With a `scale`, it overwrites `logits` with that times the gradient of their sum."""
    logits, labels, scale = chunk
    logprobs = logits.log_softmax(1, dtype=accumulator_dtype(logits.dtype))
    losses = F.nll_loss(logprobs, labels, ignore_index=IGNORED, reduction="none")
    if scale is None:
        return losses
    gradient = logprobs.exp_().scatter_add_(1, labels.clamp_min(0)[:, None], logprobs.new_full((len(labels), 1), -1))
    torch.mul(gradient, scale * (labels != IGNORED)[:, None], out=logits)
    return losses


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    def weights(numbers: Tensor) -> Tensor:
        x = numbers * CHECKSUM_FACTOR
        return x * (x >> 32) | 1

    device = tensors[0].device
    lanes = weights(-1 - torch.arange(CHECKSUM_GROUP, device=device))

    def sums_of_groups(words: Tensor) -> Tensor:
        words = F.pad(words, (0, missing)) if (missing := -len(words) % CHECKSUM_GROUP) else words
        return (words >> 32).add_(words).view(-1, CHECKSUM_GROUP).mul_(lanes).sum(1)

    def checksum(x: Tensor) -> Tensor:
        words = x.detach().as_subclass(Tensor).view(-1).view(torch.int64)
        groups = torch.cat([sums_of_groups(chunk) for chunk in words.split(_CHECKSUM_CHUNK)])
        return (groups * weights(1 + torch.arange(len(groups), device=device))).sum()

    return torch.stack([checksum(x) for x in tensors])
