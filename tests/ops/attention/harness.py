"""Runs an attention op and its oracle on the same inputs, with a loss on both results."""

import torch

from fla_layers.ops import attention
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.oracles import keep_last, softmax_attention, visible_in_groups


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def differentiate(function, tensors, wide=False):
    """The results of `function(**tensors)` and all gradients, under cotangents that depend on the shapes alone."""
    leaves = {name: (x.double() if wide else x).detach().requires_grad_() for name, x in tensors.items()}
    results = function(**leaves)
    generator = torch.Generator(DEVICE).manual_seed(1)
    cotangents = [torch.randn(x.shape, device=DEVICE, generator=generator).bfloat16().to(x.dtype) for x in results]
    gradients = torch.autograd.grad(results, list(leaves.values()), cotangents, materialize_grads=True)
    return dict(zip(["output", "lse", *(f"d{name}" for name in leaves)], [*results, *gradients], strict=True))


def assert_matches(results, truth, dtype):
    assert results.keys() == truth.keys()
    empty = truth["lse"] == -torch.inf
    assert torch.equal(results["lse"] == -torch.inf, empty)
    for name, x in results.items():
        if name == "lse":
            tolerance = TOLERANCE[torch.float64 if dtype == torch.float64 else torch.float32]
            assert_close(x[~empty], truth[name][~empty], tolerance, name)
        else:
            assert_close(x, truth[name], TOLERANCE[dtype], name)


def assert_same_bits(results, others):
    for name, x in results.items():
        assert torch.equal(x, others[name]), name


def random_inputs(batch, queries, keys, heads, kv_heads, size, value_size=None, dtype=torch.float32, sink=False):
    tensors = {
        "q": draw(batch, queries, heads, size, dtype=dtype),
        "k": draw(batch, keys, kv_heads, size, dtype=dtype),
        "v": draw(batch, keys, kv_heads, value_size or size, dtype=dtype),
    }
    return tensors | ({"sink": 2 + draw(heads)} if sink else {})


def solve(tensors, op=attention, **options):
    return differentiate(lambda **leaves: op(**leaves, **options), tensors)


def truth(tensors, causal=False, window=None, scale=None, softcap=None, cu_seqlens_q=None, cu_seqlens_k=None):
    boundaries = [
        [0, x.shape[1]] if table is None else table.tolist()
        for x, table in ((tensors["q"], cu_seqlens_q), (tensors["k"], cu_seqlens_k))
    ]
    visible = keep_last(visible_in_groups(*boundaries, causal), window)

    def oracle(q, k, v, sink=None):
        rows = [softmax_attention(*row, visible, scale, sink, softcap) for row in zip(q, k, v, strict=True)]
        return [torch.stack(parts) for parts in zip(*rows, strict=True)]

    return differentiate(oracle, tensors, wide=True)


def check(tensors, backend, **options):
    assert_matches(solve(tensors, backend=backend, **options), truth(tensors, **options), tensors["q"].dtype)


def table(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)
