"""Every tiling, since Triton can miscompile one and not its neighbours."""

import random

import pytest
import torch

from fla_layers.ops import chunk_global_cumsum, cumsum, normed_cumsum
from fla_layers.ops.cumsum import kernels
from tests.helpers import TOLERANCE
from tests.ops.cumsum.harness import assert_distribution, assert_sums, random_values, weights
from tests.ops.cumsum.tilings import CARDS, Example, every_tiling, tiling_of

TILINGS = every_tiling()


def examples(form):
    return pytest.mark.parametrize("example", [x for x in TILINGS.values() if x.form == form], ids=str, indirect=True)


@pytest.fixture
def example(monkeypatch, request):
    """Runs on the tiles of the example's card, whichever card is there."""
    monkeypatch.setattr(kernels, "gpu_info", lambda _: CARDS[request.param.card])
    return request.param


def test_the_examples_miss_no_tiling():
    rng = random.Random(0)

    def size(bits):
        return int(2 ** rng.uniform(0, bits)) * rng.choice([1, 4])

    for _ in range(20000):
        form, dtype = rng.choice(["plain", "packed", "normed"]), rng.choice(list(TOLERANCE))
        shape = 1 if form == "packed" else size(13), size(16), rng.choice([1, size(11)])
        task = Example(form, dtype, shape, rng.choice([0, 0, 1]), "nvidia").task("meta")
        if form != "normed" and rng.random() < 0.3:
            task = task._replace(chunk_size=size(12))
        for card in CARDS:
            assert tiling_of(task, card) in TILINGS, (form, dtype, shape, task.chunk_size, card)


@pytest.mark.gpu
@examples("plain")
def test_plain(example):
    x = example.input(random_values).requires_grad_()
    sums, gradient = cumsum(x, backend="triton"), example.input(random_values)
    assert_sums(sums, x, 1)
    assert_sums(torch.autograd.grad(sums, x, gradient)[0], gradient, 1, reverse=True)


@pytest.mark.gpu
@examples("packed")
def test_packed(example):
    x, gradient = example.input(random_values).requires_grad_(), example.input(random_values)
    sums = chunk_global_cumsum(x, offsets=torch.tensor([0, 3, x.shape[1]]), head_first=False, backend="triton")
    (x_gradient,) = torch.autograd.grad(sums, x, gradient)
    for tokens in (slice(3), slice(3, None)):
        assert_sums(sums[:, tokens], x[:, tokens], 1)
        assert_sums(x_gradient[:, tokens], gradient[:, tokens], 1, reverse=True)


@pytest.mark.gpu
@examples("normed")
def test_normed(example):
    """Its gradient runs the plain tilings."""
    x = example.input(weights)
    assert_distribution(normed_cumsum(x, 1, backend="triton"), x, 1)
