import math
from functools import partial

import torch

from fla_layers import CascadeAttention, GatedDeltaNet, GatedLinearAttention, KimiDeltaAttention, Mamba2
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.oracle import float64_weights, mix_batch

# One size wherever kernels run, since each new one is compiled.
HIDDEN_SIZE = 64
CONVOLUTION = {"use_short_conv": True, "conv_bias": True, "num_kv_heads": 2, "feature_map": "sigmoid"}
# By mixer: the layer, and options that give it grouped heads. With this epsilon, half precision is well-conditioned.
_GROUPED = {"num_heads": 2, "num_v_heads": 4, "head_dim": 16, "expand_v": 1, "norm_eps": 1e-2}
STEPPED = {
    "gated_delta": (GatedDeltaNet, _GROUPED),
    "kda": (KimiDeltaAttention, _GROUPED),
    "mamba2": (Mamba2, {"num_heads": 4, "expand": 1, "state_size": 16, "n_groups": 2, "norm_eps": 1e-2}),
}


def make_layer(dtype=torch.float64, **options):
    layer = GatedLinearAttention(hidden_size=HIDDEN_SIZE, **options)
    if layer.g_norm.weight is not None:
        torch.nn.init.uniform_(layer.g_norm.weight, 0.5, 1.5)
    return layer.to(DEVICE, dtype)


def make_stepped(name, dtype=torch.float64, **options):
    kind, sizes = STEPPED[name]
    return with_varied_vectors(kind(HIDDEN_SIZE, **sizes | options)).to(DEVICE, dtype)


@torch.no_grad()
def with_varied_vectors(module):
    """Decays that matter within a few tokens but erase nothing, and gains that differ from channel to channel."""
    ranges = {"A_log": (-2, 0), "dt_bias": (-2, 0), "D": (0.5, 1.5), "norm.weight": (0.5, 1.5)}
    for name, weight in module.named_parameters():
        for ending in filter(name.endswith, ranges):
            weight.uniform_(*ranges[ending])
    return module


def stepped_case(name):
    """A function that makes the layer, and its options."""
    return partial(make_stepped, name), STEPPED[name][1]


def make_cascade(dtype=torch.float64, **options):
    layer = CascadeAttention(HIDDEN_SIZE, **{"num_heads": 4} | options)
    # Larger than the default, so that attention is far from uniform.
    for projection in (layer.q_proj, layer.k_proj):
        torch.nn.init.normal_(projection.weight, std=0.15)
    return layer.to(DEVICE, dtype)


def layer_tolerance(dtype):
    # An op rounds its result once. A layer's gradient passes through some twenty roundings of up to eps / 2 each.
    return 3 * torch.finfo(dtype).eps if dtype.itemsize == 2 else TOLERANCE[dtype]


def feed(layer, cache, x, sizes, attention_mask=None):
    masks = [None] * len(sizes) if attention_mask is None else attention_mask.split(sizes, 1)
    return torch.cat([layer(part, mask, cache=cache) for part, mask in zip(x.split(sizes, 1), masks, strict=True)], 1)


def make_input(batch, time, dtype=torch.float64):
    return torch.randn(batch, time, HIDDEN_SIZE).to(DEVICE, dtype).requires_grad_()


def make_mask(time):
    """Rows with left padding, right padding, holes, nothing masked and everything masked."""
    mask = torch.ones(5, time, dtype=torch.int64)
    mask[0, :5] = mask[1, -6:] = mask[2, 1::3] = mask[2, 8:14] = mask[4] = 0
    return mask.to(DEVICE)


def make_case(name, time=70):
    """The batch size and the keyword arguments of a call."""
    cu_seqlens = torch.tensor([0, 0, 1, 3, 12, 12, time], device=DEVICE, dtype=torch.int32)
    return {
        "dense": (2, {}),
        "masked": (5, {"attention_mask": make_mask(time)}),
        "packed": (1, {"cu_seqlens": cu_seqlens}),
        "masked and packed": (1, {"attention_mask": make_mask(time)[2:3], "cu_seqlens": cu_seqlens}),
    }[name]


def assert_matches_oracle(layer, x, output, options, tolerance, places=slice(None), **call):
    """Checks `output`, the layer's for `x[:, places]`, and its gradients for `x` and every parameter."""
    weights = float64_weights(layer)
    exact_x = x.detach().double().cpu().requires_grad_()
    expected = mix_batch(weights, exact_x[:, places], **{name: value.cpu() for name, value in call.items()}, **options)
    assert_close(output, expected, tolerance, "output")

    # Each entry of a gradient is a sum of random signs. The norm of a head's few may be far below its rounding scale,
    # so half precision is judged over enough cotangents to give every parameter 32 entries.
    smallest = min(weight.numel() for weight in weights.values())
    cotangents = [torch.randn_like(output) for _ in range(math.ceil(32 / smallest) if output.itemsize == 2 else 1)]
    gradients = stacked_gradients(output, [x, *layer.parameters()], cotangents)
    expected_gradients = stacked_gradients(expected, [exact_x, *weights.values()], cotangents)
    for name, gradient, expected_gradient in zip(["x", *weights], gradients, expected_gradients, strict=True):
        assert_close(gradient, expected_gradient, tolerance, f"gradient of {name}")


def stacked_gradients(output, leaves, cotangents):
    passes = [
        torch.autograd.grad(output, leaves, y.to(output), retain_graph=y is not cotangents[-1]) for y in cotangents
    ]
    return map(torch.stack, zip(*passes, strict=True))


def bytes_held(cache):
    return sum(x.untyped_storage().nbytes() for x in cache.state + cache.waiting)
