"""Float64 oracles of the fused ops, and their comparison with an op, gradients included."""

from itertools import pairwise

import pytest
import torch

from tests.helpers import DEVICE, TOLERANCE, assert_close

# The PyTorch path rounds after each step, as unfused layers do.
every_path = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("torch", torch.float64),
        ("triton", torch.float32),
        ("triton", torch.float16),
        pytest.param("triton", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).to(DEVICE, dtype).requires_grad_()


def assert_matches(op, oracle, *inputs):
    """Both map `inputs` to a tensor or a tuple of them."""
    exact = [None if x is None else x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    actual, expected = ((y,) if torch.is_tensor(y) else y for y in (op(*inputs), oracle(*exact)))
    tolerance = max(TOLERANCE[x.dtype] for x in (*actual, inputs[0]))
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance, f"output {index}")
    d_outputs = [torch.randn_like(y) for y in actual]
    gradients = _gradients(actual, inputs, d_outputs), _gradients(expected, exact, [d.double() for d in d_outputs])
    for index, pair in enumerate(zip(*gradients, strict=True)):
        assert_close(*pair, tolerance, f"gradient {index}")


def _gradients(outputs, inputs, d_outputs):
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    return torch.autograd.grad(outputs, leaves, d_outputs, materialize_grads=True)


def silu(x):
    return x / (1 + (-x).exp())


def norm(x, gate, weight, size, eps):
    heads = [head / (head.square().mean(-1, keepdim=True) + eps).sqrt() for head in x.split(size, -1)]
    y = torch.cat([head if weight is None else head * weight for head in heads], -1)
    return y if gate is None else y * silu(gate)


def convolution(x, weight, bias, history, boundaries=None, lengths=None):
    width, outputs, histories = weight.shape[2], [], []
    sequences = x if boundaries is None else [x[0, start:end] for start, end in pairwise(boundaries)]
    for index, tokens in enumerate(sequences):
        inputs = torch.cat([x.new_zeros(width - 1, x.shape[2]) if history is None else history[index], tokens])
        outputs += [(inputs[t : t + width] * weight[:, 0].T).sum(0) for t in range(len(tokens))]
        histories.append(inputs[len(tokens) if lengths is None else lengths[index] :][: width - 1])
    return silu(torch.stack(outputs).view(x.shape) + (0 if bias is None else bias)), torch.stack(histories)


def token_losses(logits, labels):
    picked = logits.take_along_dim(labels.long().clamp_min(0)[..., None], -1)[..., 0]
    return torch.where(labels == -100, 0, logits.logsumexp(-1) - picked)
