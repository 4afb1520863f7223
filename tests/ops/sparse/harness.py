"""Runs a sparse op and its oracle on the same inputs, with a loss on every floating result."""

import pytest
import torch

from tests.helpers import DEVICE, TOLERANCE, assert_close


def on_list_backends(names, rows, **options):
    """Parametrizes with each row on the PyTorch path, and in the kernels with and without atomics by turns."""
    rows = [row if isinstance(names, tuple) else [row] for row in rows]
    rows = [(*row, x) for index, row in enumerate(rows) for x in ("torch", ("triton-atomics", "triton")[index % 2])]
    names = [*names] if isinstance(names, tuple) else [names]
    return pytest.mark.parametrize([*names, "list_backend"], rows, indirect=["list_backend"], **options)


def draw(*shape):
    """All random inputs come from the CPU's generator, so that a test has the same ones on every device."""
    return torch.randn(shape).to(DEVICE)


def sixteenths(*shape):
    return (16 * draw(*shape)).round() / 16


def small_integers(*shape):
    """Sums of their products are exact in every dtype, and often equal."""
    return torch.randint(-2, 3, shape).to(DEVICE, torch.float32)


def lists(*shape, below):
    """With duplicates, -1, and numbers out of range on both sides."""
    strays = torch.tensor([-2, -1, below, below + 1])[torch.randint(4, shape)]
    return torch.randint(max(below, 1), shape).where(torch.rand(shape) < 0.8, strays).to(DEVICE, torch.int32)


def flags(*shape):
    return (torch.rand(shape) < 0.8).to(DEVICE)


def table(values, dtype=torch.int32):
    return None if values is None else torch.tensor(values, dtype=dtype, device=DEVICE)


def cast(inputs, dtype):
    """An lse keeps the precision in which an attention op returns it."""
    wide = torch.promote_types(dtype, torch.float32)
    return {name: x.to(wide if name == "lse" else dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def solve(function, inputs, **options):
    """The results of `function(**inputs, **options)` and all gradients, under cotangents fixed by the shapes."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    results = function(**inputs | leaves, **options)
    results = [results] if isinstance(results, torch.Tensor) else results
    named = {f"result {index}": x.detach() for index, x in enumerate(results)}
    gradients = [torch.zeros_like(x) for x in leaves.values()]
    if roots := [x for x in results if x.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in roots]
        # A mean's gradients would be too small for float16, so a loss is scaled as in training.
        cotangents = [x if x.ndim else torch.full_like(x, 192) for x in cotangents]
        gradients = torch.autograd.grad(roots, list(leaves.values()), cotangents, materialize_grads=True)
    return named | {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}


def assert_matches(results, truth, dtype):
    """Integers and -inf exactly. A float32 result of half-precision inputs, such as an lse, has float32's tolerance."""
    assert results.keys() == truth.keys()
    for name, x in results.items():
        if not x.is_floating_point():
            torch.testing.assert_close(x, truth[name], rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")
            continue
        hidden = truth[name] == -torch.inf
        assert torch.equal(x == -torch.inf, hidden), f"{name}: another shape, or -inf in other places"
        is_wide = name.startswith("result") and x.dtype == torch.float32 and dtype != torch.float64
        assert_close(x[~hidden], truth[name][~hidden], TOLERANCE[torch.float32 if is_wide else dtype], name)


def assert_same_bits(results, others):
    assert results.keys() == others.keys()
    for name, x in results.items():
        assert torch.equal(x, others[name]), name


def check(op, oracle, inputs, dtype=torch.float32, backend=None, **options):
    """`inputs` are tensors by name; the floating ones are rounded to `dtype` and differentiated.

    Both callables get `inputs` and `options`, and only the op gets a `backend`. Returns the op's results.
    """
    inputs = cast(inputs, dtype)
    results = solve(op, inputs, **options, **({} if backend is None else {"backend": backend}))
    assert_matches(results, solve(oracle, cast(inputs, torch.float64), **options), dtype)
    return results
