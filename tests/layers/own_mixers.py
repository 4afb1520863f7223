"""Mixers as a user would write them, and the oracle of the recurrent one."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from fla_layers import GatedRMSNorm, RecurrentMixer, ShortConvolution


class Average(RecurrentMixer):
    """Knows nothing of masks or packing. A token of zeros would still decay its state and raise its count."""

    convolutions = ("conv",)
    context_parallel = True

    def __init__(self, hidden_size, num_heads=2, start=0.5):
        super().__init__(hidden_size)
        self.num_heads = num_heads
        self.in_proj = nn.Linear(hidden_size, 2 * hidden_size)
        nn.init.constant_(self.in_proj.bias, 0.25)
        self.keep = nn.Parameter(torch.full((hidden_size,), start))
        self.register_buffer("ramp", torch.arange(hidden_size) / 64 + 1, persistent=False)
        self.conv = ShortConvolution(hidden_size, 3)
        self.g_norm = GatedRMSNorm(hidden_size // num_heads)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def project(self, x):
        v, gate = self.in_proj(x).chunk(2, -1)
        return (v,), gate

    def recur(self, inputs, state):
        (v,), outputs = inputs, []
        total, count = (torch.zeros_like(v[:, 0]), v.new_zeros(len(v), 1)) if state is None else state
        for token in v.unbind(1):
            total, count = self.keep * total + token * self.ramp, count + 1
            outputs.append(total + 1 / count)
        return torch.stack(outputs, 1), (total, count)


def average_of_document(layer, x):
    """For [T, D], in closed form."""
    v, gate = F.linear(x, layer.in_proj.weight, layer.in_proj.bias).chunk(2, -1)
    v = F.silu(F.conv1d(F.pad(v.T, (2, 0)), layer.conv.weight, groups=v.shape[1]).T)
    time = torch.arange(len(x), device=x.device, dtype=x.dtype)
    age = (time[:, None] - time)[..., None]
    heads = ((age >= 0) * layer.keep ** age.clamp_min(0) * v * layer.ramp).sum(1) + 1 / (time[:, None] + 1)
    heads = heads.unflatten(1, (layer.num_heads, -1))
    normed = heads / (heads.square().mean(2, keepdim=True) + 1e-5).sqrt() * layer.g_norm.weight
    return (normed.flatten(1) * F.silu(gate)) @ layer.o_proj.weight.T


def average_of_batch(layer, x, attention_mask=None, cu_seqlens=None):
    real = torch.ones_like(x[..., 0]).bool() if attention_mask is None else attention_mask.bool()
    edges = range(0, real.numel() + 1, x.shape[1]) if cu_seqlens is None else cu_seqlens.tolist()
    tokens, output = x.flatten(0, 1), torch.zeros_like(x).flatten(0, 1)
    for start, end in pairwise(edges):
        if len(places := start + real.flatten()[start:end].nonzero()[:, 0]):
            output = output.index_copy(0, places, average_of_document(layer, tokens[places]))
    return output.view_as(x)
