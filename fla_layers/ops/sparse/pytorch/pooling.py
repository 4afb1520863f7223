"""Softmax pooling of blocks of tokens into entries."""

import torch
from einops import rearrange
from torch import Tensor

from fla_layers.ops.sparse.records import Pooling, PoolingBackward


def compress(inputs: Pooling) -> tuple[Tensor, Tensor]:
    value, logit, _, _ = _blocks(inputs)
    lse = logit.logsumexp(1)
    lse = lse.masked_fill_(lse == -torch.inf, 0)
    pooled = (logit.sub_(lse[:, None]).exp_() * value).sum(1)
    return pooled.view(inputs.shape).detach(), lse.view(inputs.shape)  # autograd forbids changing a view in place


def compress_backward(task: PoolingBackward) -> tuple[Tensor, Tensor, Tensor]:
    (values, logits, bias, *_), streams = task.inputs, task.inputs.streams
    value, logit, index, present = _blocks(task.inputs)
    d_pooled, pooled, lse = (x.flatten(0, 1)[:, None] for x in task[1:])
    d_value = (logit - lse).exp_().mul_(d_pooled)
    d_logit = (d_value * (value - pooled)).masked_fill_(~present[..., None], 0)
    gradients = torch.zeros_like(values), torch.zeros_like(logits)
    for whole, own in zip(gradients, (d_value, d_logit), strict=True):
        _by_stream(whole, streams)[index[present]] = own[present].to(whole.dtype)
    return *gradients, rearrange(d_logit.sum(0), "(s m) d -> m (s d)", s=streams, m=len(bias)).contiguous()


def _blocks(inputs: Pooling) -> tuple[Tensor, ...]:
    """[entries, streams * m, D] values and biased logits, their rows in `_by_stream`, and which of those exist."""
    (values, logits, bias, *_), streams, entries = inputs, inputs.streams, inputs.entries()
    size, slot = len(bias), torch.arange(streams * len(bias), device=bias.device)
    present = entries.number[:, None] >= streams - 1 - slot // size
    index = ((entries.first_token[:, None] + slot - (streams - 1) * size) * streams + slot // size) * present
    value, logit = (_by_stream(x, streams)[index].to(bias.dtype) for x in (values, logits))
    logit += rearrange(bias, "m (s d) -> (s m) d", s=streams, d=value.shape[2])
    absent = ~present[..., None]
    return value.masked_fill_(absent, 0), logit.masked_fill_(absent, -torch.inf), index, present


def _by_stream(x: Tensor, streams: int) -> Tensor:
    return x.view(x.shape[0] * x.shape[1] * streams, x.shape[2] // streams)
