from functools import partial

import pytest
import torch

from fla_layers import (
    CompressedSparseAttention,
    HeavilyCompressedAttention,
    MiniMaxSparseAttention,
    NeighborhoodAttention,
)
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.sparse import oracle
from tests.layers.support import HIDDEN_SIZE

EXACT = TOLERANCE[torch.float64]
SHARED = {"num_heads": 4, "head_dim": 16, "rope_theta": 100.0, "rotary_dim": 8}
COMPRESSED = {"block_size": 4, "window": 3, "o_groups": 2, "o_lora_rank": 24, "q_lora_rank": 24, "norm_eps": 1e-3}
# With 4 index heads, one score in 16 is exactly zero, so the rule for ties is always in use.
CSA = COMPRESSED | {"top_k": 2, "index_num_heads": 4, "index_head_dim": 32}
MSA = {"num_kv_heads": 2, "block_size": 4, "top_k": 3, "index_head_dim": 32, "norm_eps": 1e-3}
NA = {"num_kv_heads": 2, "kernel_size": 3, "dilation": 2, "mode": "causal", "qkv_bias": True, "o_bias": True}
KINDS = {
    "na": (NeighborhoodAttention, oracle.neighborhood, NA),
    "hca": (HeavilyCompressedAttention, oracle.compressed, COMPRESSED),
    "csa": (CompressedSparseAttention, oracle.compressed, CSA),
    "msa": (MiniMaxSparseAttention, oracle.minimax_sparse, MSA),
}
INDEXED = ["csa", "msa"]
every_kind = pytest.mark.parametrize("kind", KINDS)
indexed_kinds = pytest.mark.parametrize("kind", INDEXED)


@torch.no_grad()
def randomise(module):
    """Also the sinks, biases and gains, whose initial values would hide their misuse."""
    for name, weight in module.named_parameters():
        if weight.ndim == 2 and "position_bias" not in name:
            weight.normal_(std=weight.shape[1] ** -0.5)
        else:
            weight.uniform_(0.3, 1.5)
    return module


def make(kind, dtype=torch.float64, dense=False, **options):
    """A layer that carries its `definition`, made from the arguments and not from its own attributes."""
    layer_class, define, defaults = KINDS[kind]
    options = SHARED | defaults | options
    layer = randomise(layer_class(HIDDEN_SIZE, **options)).to(DEVICE, dtype).eval()
    layer.definition = partial(define, **options, dense=dense)
    if dense:
        layer.dense_warmup = True
    return layer


def run(layer, x, **call):
    """The output, and the indexer's loss or None."""
    if hasattr(layer, "dense_warmup"):
        return layer(x, **call, return_indexer_loss=True)
    return layer(x, **call), None


def gradients(value, tensors, cotangent=None):
    """Zeros where there is none."""
    return torch.autograd.grad(value, tensors, cotangent, retain_graph=True, materialize_grads=True)


def assert_matches_oracle(layer, x, output, loss=None, tolerance=EXACT, places=slice(None), **call):
    """Checks the layer's results for `x[:, places]`, and the gradients of each for `x` and every parameter."""
    weights = {name: weight.detach().double().cpu().requires_grad_() for name, weight in layer.named_parameters()}
    exact_x = x.detach().double().cpu().requires_grad_()
    call = {name: value.cpu() for name, value in call.items()}
    define = partial(layer.definition, weights)
    expected = oracle.mix_batch(define, exact_x[:, places], **call, each_token=loss is None)
    for what, actual, wanted in zip(("output", "loss"), (output, loss), expected, strict=True):
        if actual is None:
            continue
        assert_close(actual, wanted, tolerance, what)
        cotangent = torch.randn(actual.shape).to(actual)
        found = gradients(actual, [x, *layer.parameters()], cotangent)
        cotangent = cotangent.double().cpu()
        total = (wanted * cotangent).sum()
        if loss is None:  # then each token teaches the indexer by how much the result depends on it
            index = torch.arange(x.shape[1])[places]  # a token that several sequences share counts once
            summed = torch.zeros_like(exact_x).index_add(1, index, cotangent)
            norms = summed.norm(dim=2) / index.bincount(minlength=x.shape[1])
            total = total + 0.1 * (norms[:, index] * wanted.detach().square().mean(2).sqrt() * expected[1]).sum()
        exact = gradients(total, [exact_x, *weights.values()])
        for name, gradient, exact_gradient in zip(["x", *weights], found, exact, strict=True):
            assert_close(gradient, exact_gradient, tolerance, f"gradient of the {what} for {name}")
