"""The sparse layers in float64, for one sequence [T, D] and with whole score matrices.

Each takes a state dict and the constructor's options, and returns the output and each token's indexer loss.
"""

from itertools import pairwise

import torch
from torch.nn import functional as F


def rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def frequencies(size, theta):
    return theta ** (-2 * torch.arange(size // 2, dtype=torch.float64) / max(size, 1))


def turn(x, positions, rates, first, second):
    """Turns the channel pairs (first[i], second[i]) of [T, H, D]."""
    angles, turned = positions[:, None, None] * rates, x.clone()
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., first] * angles.sin() + x[..., second] * angles.cos()
    return turned


def rope_on_halves(x, size, theta):
    pairs = torch.arange(size // 2)
    return turn(x, torch.arange(len(x)), frequencies(size, theta), pairs, pairs + size // 2)


def rope_on_last_pairs(x, positions, rates):
    first = x.shape[-1] - 2 * len(rates) + 2 * torch.arange(len(rates))
    return turn(x, positions, rates, first, first + 1)


def best(scores, allowed, count):
    """Marks the `count` best allowed places of each row. Ties go to the lower index."""
    order = scores.detach().masked_fill(~allowed, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    return allowed & (order.argsort(-1) < count)


def divergence(mass, scores, seen):
    """KL from `mass`, normalised, to the softmax of `scores`, both over the seen places. An empty row gives zero."""
    target = mass.detach() / mass.detach().sum(-1, keepdim=True).clamp_min(1e-300)
    log_prediction = scores.masked_fill(~seen, -1e300).log_softmax(-1).masked_fill(~seen, 0)
    return (torch.xlogy(target, target) - target * log_prediction).sum(-1)


def grouped_attention(q, k, v, seen):
    """Returns the joined heads, and the probabilities [H, T, T]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    probabilities = (torch.einsum("thd,jhd->htj", q, k) / q.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("htj,jhd->thd", probabilities, v).flatten(1), probabilities


def neighbours(time, kernel_size, dilation, mode):
    seen = torch.zeros(time, time, dtype=torch.bool)
    for t in range(time):
        members, place = range(t % dilation, time, dilation), t // dilation
        if mode == "causal":
            low, high = place - kernel_size + 1, place
        elif mode == "clip":
            low, high = place - kernel_size // 2, place + kernel_size // 2
        else:
            low = max(min(place - kernel_size // 2, len(members) - kernel_size), 0)
            high = low + kernel_size - 1
        seen[t, list(members[max(low, 0) : high + 1])] = True
    return seen


def neighborhood(weights, x, *, head_dim, kernel_size, dilation, mode, rope_theta, rotary_dim, **_):
    q, k, v = (linear(weights, f"{name}_proj", x).unflatten(1, (-1, head_dim)) for name in "qkv")
    q, k = (rope_on_halves(heads, rotary_dim, rope_theta) for heads in (q, k))
    heads, _ = grouped_attention(q, k, v, neighbours(len(x), kernel_size, dilation, mode))
    return linear(weights, "o_proj", heads), x.new_zeros(len(x))


def minimax_sparse(
    weights, x, *, head_dim, index_head_dim, block_size, top_k, rope_theta, rotary_dim, norm_eps, dense=False, **_
):
    def positioned(name, source, size):
        normed = rms(linear(weights, f"{name}_proj", source).unflatten(1, (-1, size)), norm_eps)
        return rope_on_halves((1 + weights[f"{name}_norm.weight"]) * normed, rotary_dim, rope_theta)

    q, k = (positioned(name, x, head_dim) for name in "qk")
    index_q, index_k = (positioned(f"indexer.{name}", x.detach(), index_head_dim) for name in "qk")
    scores = torch.einsum("tgd,jd->gtj", index_q, index_k[:, 0]) / index_head_dim**0.5
    t, groups = torch.arange(len(x)), k.shape[1]
    seen = (t <= t[:, None]).expand_as(scores)
    if not dense:
        maxima = torch.stack([part.amax(-1) for part in scores.split(block_size, -1)], -1)
        blocks, own = torch.arange(maxima.shape[-1]), t[:, None] // block_size
        seen = seen & (best(maxima, blocks < own, top_k - 1) | (blocks == own))[..., t // block_size]
    v = linear(weights, "v_proj", x).unflatten(1, (-1, head_dim))
    heads, probabilities = grouped_attention(q, k, v, seen.repeat_interleave(q.shape[1] // groups, 0))
    losses = divergence(probabilities.unflatten(0, (groups, -1)).mean(1), scores, seen)
    return linear(weights, "o_proj", heads), losses.mean(0)


def compressed_entries(weights, name, x, block_size, rates, eps):
    gain, count = weights[f"{name}.kv_norm.weight"], len(x) // block_size
    values, logits = (
        linear(weights, f"{name}.{part}_proj", x[: count * block_size]).unflatten(0, (count, block_size))
        for part in ("kv", "gate")
    )
    logits = logits + weights[f"{name}.position_bias"]
    if values.shape[-1] == 2 * len(gain):
        # The first half of a block's channels goes to the next entry.
        values, logits = (
            torch.cat([F.pad(both[..., : len(gain)], (0, 0, 0, 0, 1, 0), value=none)[:-1], both[..., len(gain) :]], 1)
            for both, none in ((values, 0), (logits, -torch.inf))
        )
    pooled = gain * rms((logits.softmax(1) * values).sum(1), eps)
    return rope_on_last_pairs(pooled[:, None], torch.arange(count) * block_size, rates)[:, 0]


def compressed(
    weights, x, *, head_dim, block_size, window, o_groups, rope_theta, rotary_dim, norm_eps,
    top_k=None, yarn_factor=1, dense=False, **_,
):  # fmt: skip
    """Heavily compressed attention, or with `top_k` compressed sparse attention."""
    t, rates, losses = torch.arange(len(x)), frequencies(rotary_dim, rope_theta), x.new_zeros(len(x))
    if yarn_factor != 1:
        # The ramp of DeepSeek-V4's own settings.
        rates = rates * (1 - 15 / 16 * ((torch.arange(32, dtype=torch.float64) - 15) / 10).clamp(0, 1))
    latent = weights["q_a_norm.weight"] * rms(linear(weights, "q_a_proj", x), norm_eps)
    q = rope_on_last_pairs(rms(linear(weights, "q_b_proj", latent).unflatten(1, (-1, head_dim)), norm_eps), t, rates)
    tokens = weights["kv_norm.weight"] * rms(linear(weights, "kv_proj", x), norm_eps)
    entries = compressed_entries(weights, "compressor", x, block_size, rates, norm_eps)
    seen = torch.arange(len(entries)) < (t[:, None] + 1) // block_size

    if top_k is not None:
        keys = compressed_entries(weights, "compressor.indexer", x.detach(), block_size, rates, norm_eps)
        index_q = linear(weights, "compressor.indexer.q_b_proj", latent.detach()).unflatten(1, (-1, keys.shape[1]))
        factors = linear(weights, "compressor.indexer.scorer.weights_proj", x.detach()) / index_q[0].numel() ** 0.5
        scores = (factors[..., None] * (rope_on_last_pairs(index_q, t, rates) @ keys.T).relu()).sum(1)
        seen = seen if dense else best(scores, seen, top_k)

    elements = torch.cat([rope_on_last_pairs(tokens[:, None], t, rates)[:, 0], entries])
    in_reach = torch.cat([(t <= t[:, None]) & (t > t[:, None] - window), seen], 1)
    mass = (q @ elements.T / head_dim**0.5).exp() * in_reach[:, None]
    probabilities = mass / (mass.sum(-1) + weights["sinks"].exp())[..., None]
    if top_k is not None:
        losses = divergence(probabilities[..., len(x) :].sum(1), scores, seen)
    groups = rope_on_last_pairs(probabilities @ elements, -t, rates).flatten(1).chunk(o_groups, 1)
    pairs = zip(groups, weights["o_a_proj.weight"].chunk(o_groups), strict=True)
    return linear(weights, "o_b_proj", torch.cat([group @ matrix.T for group, matrix in pairs], 1)), losses


def mix_batch(define, x, attention_mask=None, cu_seqlens=None, indexer_loss_mask=None, each_token=False):
    """Runs `define` on the real tokens of each sequence alone. Returns the output and the mean loss."""
    batch, time = x.shape[:2]
    real = torch.ones(batch * time, dtype=torch.bool) if attention_mask is None else attention_mask.flatten().bool()
    output, losses = x.new_zeros(batch * time, x.shape[2]), x.new_zeros(batch * time)
    for start, end in pairwise(range(0, batch * time + 1, time) if cu_seqlens is None else cu_seqlens.tolist()):
        if len(places := torch.arange(start, end)[real[start:end]]):
            output[places], losses[places] = define(x.flatten(0, 1)[places])
    counted = real if indexer_loss_mask is None else real & indexer_loss_mask.flatten().bool()
    return output.view_as(x), (losses * counted).view(batch, time) if each_token else losses[counted].mean()
