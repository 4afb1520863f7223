"""The first weights of a mixer that takes an attention layer's place.

A recurrence starts as an average of recent values, weighted by how well their keys match the query, at about the size
that attention's output has. The constants come from comparing such starts with the layers of SmolLM2-135M.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_layers.integrations.conversion.entries import SOFTMAX
from fla_layers.integrations.conversion.source import Attention

DECAY = 0.1  # the negative log decay of a token
# The RMS of what enters SiLU. Queries and keys come out mostly positive, and values stay where it is nearly linear.
LEVELS = {"q": 2.0, "k": 2.0, "v": 0.3}
# The gain of the output norm, for values of RMS 1. A delta rule's heads are so small that the epsilon damps them too.
OUTPUT_SHARES = {"gla": 0.15, "mamba2": 0.15, "gated_delta": 0.25, "kda": 0.25}
SILU_IS_ONE = 1.278464542761074


class Channels(NamedTuple):
    """A recurrence's input is `silu(scale * (weight @ x + bias))`."""

    weight: Tensor
    bias: Tensor
    scale: Tensor


@torch.no_grad()
def start_mixer(mixer: Any, attention: Attention) -> None:
    """Gives weights to a mixer on the meta device, which was built from `entry_for`."""
    name, like = mixer.registered_as, attention.weights["q_proj.weight"]
    if name in SOFTMAX:
        mixer.load_state_dict(_softmax_weights(mixer, attention), assign=True)
        return
    mixer.to(like.dtype).to_empty(device=like.device)
    mixer.reset_parameters()  # the first half of a low-rank gate stays random, so that its second has a gradient
    {"gla": _start_gla, "mamba2": _start_mamba2}.get(name, _start_delta_rule)(mixer, attention)


def _softmax_weights(mixer: Any, attention: Attention) -> dict[str, Tensor]:
    like, weights = attention.weights["q_proj.weight"], {}
    for name, unset in mixer.named_parameters():  # biases and norms that only the entry asks for
        if name not in attention.weights:
            weights[name] = like.new_full(unset.shape, 0 if name.endswith("bias") else 1)
    for name, weight in attention.weights.items():
        is_grouped = name.startswith(("k_proj", "v_proj"))
        weights[name] = _repeated(weight, attention, mixer.num_kv_heads) if is_grouped else weight.clone()
    return weights


def _start_gla(mixer: Any, attention: Attention) -> None:
    _start_projections(mixer, attention, mixer.num_kv_heads)
    mixer.gk_proj[1].weight.zero_()
    mixer.gk_proj[1].bias.fill_(-_inverse_softplus(DECAY * mixer.gate_logit_normalizer))
    if mixer.use_output_gate:  # without a bias, its only constant is zero
        mixer.g_proj.weight.zero_()
    (mixer.o_proj if mixer.g_norm.weight is None else mixer.g_norm).weight.mul_(_output_size(mixer, attention))


def _start_delta_rule(mixer: Any, attention: Attention) -> None:
    _start_projections(mixer, attention, mixer.num_heads)
    for name, weight in mixer.named_parameters():
        if name.startswith(("A_log", "a_proj", "b_proj", "f_proj.1", "g_proj.1", "g_proj.weight")):
            weight.zero_()
    if mixer.lower_bound is None:
        mixer.dt_bias.fill_(_inverse_softplus(DECAY))
    else:
        mixer.dt_bias.fill_(min(DECAY / -mixer.lower_bound, 0.5)).logit_()
    gate = 0.5 if hasattr(mixer, "g_proj") else 1  # the sigmoid of zero
    mixer.o_norm.weight.fill_(_output_size(mixer, attention) / gate)


def _start_mamba2(mixer: Any, attention: Attention) -> None:
    """Its heads, B and C are the values, keys and queries."""
    parts = [_channels(attention, name, mixer.num_heads) for name in "vkq"]
    channels, inner = Channels(*map(torch.cat, zip(*parts, strict=True))), mixer.num_heads * mixer.head_dim
    convolved = slice(inner, 4 * inner)
    mixer.in_proj.weight.zero_()[convolved] = channels.weight
    mixer.in_proj.bias.zero_()[convolved] = channels.bias
    mixer.in_proj.bias[:inner] = SILU_IS_ONE
    _start_convolution(mixer.conv1d, channels.scale, torch.zeros_like(channels.bias))
    mixer.A_log.fill_(math.log(DECAY))
    mixer.dt_bias.fill_(_inverse_softplus(1))
    mixer.D.zero_()
    mixer.norm.weight.fill_(_output_size(mixer, attention))
    mixer.out_proj.weight.copy_(attention.weights["o_proj.weight"])
    mixer.out_proj.bias.copy_(attention.weights.get("o_proj.bias", 0))


def _start_projections(mixer: Any, attention: Attention, kv_heads: int) -> None:
    for name, heads in {"q": mixer.num_heads, "k": kv_heads, "v": kv_heads}.items():
        weight, bias, scale = _channels(attention, name, heads)
        if mixer.use_short_conv:
            _start_convolution(getattr(mixer, f"{name}_conv1d"), scale, bias)
        getattr(mixer, f"{name}_proj").weight.copy_(weight if mixer.use_short_conv else weight * scale[:, None])
    mixer.o_proj.weight.copy_(attention.weights["o_proj.weight"])


def _start_convolution(convolution: Any, scale: Tensor, bias: Tensor) -> None:
    """It only scales the newest token."""
    convolution.weight.zero_()[:, 0, -1] = scale
    if convolution.bias is not None:
        convolution.bias.copy_(scale * bias)


def _channels(attention: Attention, name: str, heads: int) -> Channels:
    weight = attention.weights[f"{name}_proj.weight"]
    bias = attention.weights.get(f"{name}_proj.bias", weight.new_zeros(len(weight)))
    gain = attention.weights.get(f"{name}_norm.weight", weight.new_ones(attention.options["head_dim"])).float()
    size = math.hypot(*_sizes(attention, name)) * _rms(gain)
    scale = (gain * (LEVELS[name] / (size or 1))).repeat(len(weight) // len(gain))
    return Channels(*(_repeated(x, attention, heads) for x in (weight, bias, scale)))


def _repeated(rows: Tensor, attention: Attention, heads: int) -> Tensor:
    """A copy of a projection's rows for `heads` heads, of which neighbours share one of the source's."""
    by_head = rows.unflatten(0, (-1, attention.options["head_dim"]))
    return by_head.repeat_interleave(heads // len(by_head), 0).flatten(0, 1)


def _sizes(attention: Attention, name: str) -> tuple[float, float]:
    """The RMS of a projection of normalised noise without the bias, and that of the bias."""
    weight, bias = attention.weights[f"{name}_proj.weight"], attention.weights.get(f"{name}_proj.bias")
    return _rms(weight.float() * attention.input_gain) * weight.shape[1] ** 0.5, 0 if bias is None else _rms(bias)


def _output_size(mixer: Any, attention: Attention) -> float:
    """Averaging shrinks the values, but not their bias."""
    varying, constant = _sizes(attention, "v")
    return math.hypot(OUTPUT_SHARES[mixer.registered_as] * varying, constant)


def _rms(x: Tensor) -> float:
    return x.float().square().mean().sqrt().item()


def _inverse_softplus(x: float) -> float:
    return x + math.log(-math.expm1(-x))
