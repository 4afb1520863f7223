"""The layers in float64, one document at a time, and mixing token by token. It shares no code with the package."""

import math
from itertools import pairwise

import torch

from tests.oracles import delta_recurrence, gla_recurrence


def silu(x):
    return x / (1 + (-x).exp())


FEATURE_MAPS = {
    None: lambda x: x,
    "relu": lambda x: x * (x > 0),
    "sqrelu": lambda x: x * x * (x > 0),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "logsigmoid": lambda x: -(-x).exp().log1p(),
    "silu": silu,
    "swish": silu,
    "gelu": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
}


def float64_weights(module):
    return {name: p.detach().double().cpu().requires_grad_() for name, p in module.named_parameters()}


def rms_norm(x, weight, eps):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def convolve(u, weight, bias):
    """Tap j of token t meets token t - width + 1 + j, and zeros before the first."""
    width = weight.shape[-1]
    padded = torch.cat([u.new_zeros(width - 1, u.shape[1]), u])
    return silu(sum(weight[:, 0, j] * padded[j : j + len(u)] for j in range(width)) + bias)


def gla_document(
    weights,
    x,
    num_heads=4,
    num_kv_heads=None,
    feature_map=None,
    use_short_conv=False,
    share_conv_kernel=False,
    use_output_gate=True,
    norm_eps=1e-5,
    gate_logit_normalizer=16,
    clamp_min=None,
    **options_seen_in_the_weights,
):
    """Maps the [T, D] real tokens of one document to [T, D]."""
    if use_short_conv and share_conv_kernel:
        x = convolve(x, weights["h_conv1d.weight"], weights.get("h_conv1d.bias", 0))
    q, k, v = (x @ weights[f"{name}_proj.weight"].T for name in "qkv")
    if use_short_conv and not share_conv_kernel:
        q, k, v = (
            convolve(u, weights[f"{name}_conv1d.weight"], weights.get(f"{name}_conv1d.bias", 0))
            for name, u in zip("qkv", (q, k, v), strict=True)
        )
    logits = x @ weights["gk_proj.0.weight"].T @ weights["gk_proj.1.weight"].T + weights["gk_proj.1.bias"]
    log_decay = FEATURE_MAPS["logsigmoid"](logits) / gate_logit_normalizer
    if clamp_min is not None:
        log_decay = torch.where(log_decay < clamp_min, clamp_min, log_decay)
    q, k = FEATURE_MAPS[feature_map](q), FEATURE_MAPS[feature_map](k)

    kv_heads = num_kv_heads or num_heads
    shared = [head // (num_heads // kv_heads) for head in range(num_heads)]
    k, v, log_decay = (u.reshape(1, len(x), kv_heads, -1)[:, :, shared] for u in (k, v, log_decay))
    heads, _ = gla_recurrence(q.reshape(1, len(x), num_heads, -1), k, v, log_decay)
    output = rms_norm(heads[0], weights.get("g_norm.weight", 1), norm_eps).flatten(1)
    if use_output_gate:
        output = output * silu(x @ weights["g_proj.weight"].T)
    return output @ weights["o_proj.weight"].T


def softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def linear(weights, name, x):
    """A low-rank map has two parts."""
    if f"{name}.0.weight" in weights:
        return linear(weights, f"{name}.1", linear(weights, f"{name}.0", x))
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def delta_document(
    weights, x, num_heads=4, allow_neg_eigval=False, lower_bound=None, output_gate_activation="swish", norm_eps=1e-5,
    **options_seen_in_the_weights,
):  # fmt: skip
    """Gated DeltaNet or KDA."""
    is_kda, time, heads, sigmoid = "f_proj.0.weight" in weights, len(x), len(weights["A_log"]), FEATURE_MAPS["sigmoid"]

    def activated(name, count):
        u, taps = linear(weights, f"{name}_proj", x), weights.get(f"{name}_conv1d.weight")
        u = silu(u) if taps is None else convolve(u, taps, weights.get(f"{name}_conv1d.bias", 0))
        return u.reshape(1, time, count, -1)

    logits = (linear(weights, "f_proj" if is_kda else "a_proj", x) + weights["dt_bias"]).reshape(1, time, heads, -1)
    rate = weights["A_log"].exp()[:, None]
    g = -rate * softplus(logits) if lower_bound is None else lower_bound * sigmoid(rate * logits)
    beta = (1 + allow_neg_eigval) * sigmoid(linear(weights, "b_proj", x))[None]
    q, k, v = activated("q", num_heads), activated("k", num_heads), activated("v", heads)
    output, _ = delta_recurrence(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
    output = rms_norm(output[0], weights["o_norm.weight"], norm_eps).flatten(1)
    if is_kda or "g_proj.weight" in weights:
        output = output * (sigmoid if is_kda else FEATURE_MAPS[output_gate_activation])(linear(weights, "g_proj", x))
    return linear(weights, "o_proj", output)


def mamba2_document(
    weights, x, n_groups=1, norm_before_gate=False, dt_limit=None, norm_eps=1e-5, **options_seen_in_the_weights
):
    time, heads, inner = len(x), len(weights["A_log"]), weights["out_proj.weight"].shape[1]
    projected = linear(weights, "in_proj", x)
    gate, dt = silu(projected[:, :inner]), softplus(projected[:, -heads:] + weights["dt_bias"])
    dt = dt if dt_limit is None else dt.clamp(*dt_limit)
    convolved = convolve(projected[:, inner:-heads], weights["conv1d.weight"], weights.get("conv1d.bias", 0))
    u = convolved[:, :inner].reshape(time, heads, -1)
    B, C = convolved[:, inner:].reshape(1, time, 2, n_groups, -1).unbind(2)
    y, _ = gla_recurrence(C, B, (u * dt[..., None])[None], -(weights["A_log"].exp() * dt)[None], scale=1)
    y = (y[0] + u * weights["D"].reshape(heads, -1)).flatten(1)
    y = y if norm_before_gate else y * gate
    if "norm.weight" in weights:
        y = rms_norm(y.reshape(time, n_groups, -1), 1, norm_eps).flatten(1) * weights["norm.weight"]
    return linear(weights, "out_proj", y * gate if norm_before_gate else y)


def last_query_attention(q, k, v, window=None, scale=None):
    """One query [H, D] over the keys [T, Hkv, D] that end with its own."""
    if window is not None:
        k, v = k[-window:], v[-window:]
    shared = [head // (len(q) // k.shape[1]) for head in range(len(q))]
    weights = ((q * k[:, shared]).sum(-1, keepdim=True) * (scale or q.shape[1] ** -0.5)).exp()
    return (weights * v[:, shared]).sum(0) / weights.sum(0)


def scaled_rate(j, size, theta, rope_type=None, factor=1, original_max_position_embeddings=0, **options):
    """Of pair `j`: between its own rate and that divided by `factor`."""
    rate, kept = theta ** (-2 * j / size), 0
    if rope_type == "llama3":
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        kept = (original_max_position_embeddings / (2 * math.pi / rate) - low) / (high - low)
    elif rope_type == "yarn":
        first, last = (
            size / 2 * math.log(original_max_position_embeddings / (2 * math.pi * turns)) / math.log(theta)
            for turns in (options.get("beta_fast", 32), options.get("beta_slow", 1))
        )
        first, last = (math.floor(first), math.ceil(last)) if options.get("truncate", True) else (first, last)
        first, last = max(first, 0), min(last, size - 1)
        kept = (last - j) / (last - first)
    kept = min(max(kept, 0), 1)
    return kept * rate + (1 - kept) * rate / factor


def rotate(u, size, theta, first_position=0, scaling=None):
    """Turns the first `size` channels of [T, H, D], as complex numbers."""
    half, scaling = size // 2, scaling or {}
    rates = [scaled_rate(j, size, theta, **scaling) for j in range(half)]
    angles = [[(first_position + t) * rate for rate in rates] for t in range(len(u))]
    turn = (1j * torch.tensor(angles, dtype=torch.float64)).exp()[:, None]
    if scaling.get("rope_type") == "yarn":
        turn = turn * scaling.get("attention_factor", 0.1 * math.log(scaling["factor"]) + 1)
    turned = torch.complex(u[..., :half], u[..., half:size]) * turn
    return torch.cat([turned.real, turned.imag, u[..., size:]], -1)


def cascade_document(
    weights, x, num_heads=4, rope_theta=10000.0, rotary_dim=None, window=None, rope_scaling=None, norm_eps=1e-6,
    **options_seen_in_the_weights,
):  # fmt: skip
    """Maps the [T, D] real tokens of one document to [T, D]."""
    size = len(weights["q_proj.weight"]) // num_heads
    q, k, v = (
        (x @ weights[f"{name}_proj.weight"].T + weights.get(f"{name}_proj.bias", 0)).reshape(len(x), -1, size)
        for name in "qkv"
    )
    if "q_norm.weight" in weights:
        q, k = rms_norm(q, weights["q_norm.weight"], norm_eps), rms_norm(k, weights["k_norm.weight"], norm_eps)
    if rotary_dim != 0:
        q, k = (rotate(u, rotary_dim or size, rope_theta, scaling=rope_scaling) for u in (q, k))
    heads = torch.stack([last_query_attention(q[t], k[: t + 1], v[: t + 1], window) for t in range(len(x))])
    return heads.flatten(1) @ weights["o_proj.weight"].T + weights.get("o_proj.bias", 0)


def mix_document(weights, x, **options):
    if "A_log" in weights:
        return (mamba2_document if "in_proj.weight" in weights else delta_document)(weights, x, **options)
    return (gla_document if "gk_proj.0.weight" in weights else cascade_document)(weights, x, **options)


def mix_batch(weights, x, attention_mask=None, cu_seqlens=None, **options):
    """Runs each document alone with its masked tokens removed, and leaves zeros in their place."""
    output = torch.zeros_like(x)
    for row in range(x.shape[0]):
        for start, end in pairwise([0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()):
            real = [t for t in range(start, end) if attention_mask is None or attention_mask[row, t]]
            if real:
                output[row, real] = mix_document(weights, x[row, real], **options)
    return output
