import random

import pytest
import torch

from fla_layers.ops import normed_cumsum
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.covering import covering
from tests.ops.cumsum.harness import FLOATS, assert_distribution, random_view, weights

lengths = pytest.mark.parametrize("length", [40, 9000], ids=["one tile", "look-back"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on the padding's zero totals


def check_gradient(actual, x, dim):
    exact, gradient = x.detach().double().requires_grad_(), torch.randn_like(actual)
    expected = exact.cumsum(dim) / exact.sum(dim, keepdim=True)
    gradients = torch.autograd.grad(actual, x, gradient) + torch.autograd.grad(expected, exact, gradient.double())
    assert_close(actual, expected, TOLERANCE[x.dtype])
    assert_close(*gradients, TOLERANCE[x.dtype], "gradient")


@pytest.mark.parametrize("seed", range(8))
def test_random_weights_rise_to_exactly_one(backend, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, *FLOATS])
    x = random_view(rng, lambda shape: weights(shape, dtype))
    dim = rng.choice([rng.randrange(-x.ndim, x.ndim), x.shape.index(max(x.shape))])
    actual = normed_cumsum(x, dim, backend=backend)
    assert actual.dtype == dtype
    assert_distribution(actual, x, dim)


@covering(4, along=[((3, 50), -1), ((2, 9000), 1), ((300, 20), 0)], dtype=FLOATS, mean=[1, -1])
def test_values_of_either_sign_and_their_gradient(backend, mean, along, dtype):
    shape, dim = along
    x = (torch.randn(shape, device=DEVICE) + mean).to(dtype).requires_grad_()
    check_gradient(normed_cumsum(x, dim, backend=backend), x, dim)


@lengths
def test_leading_and_trailing_zeros_are_never_sampled(backend, length):
    x = weights((3, length)) + 0.1
    x[:, : length // 2 + 1], x[:, -length // 5 :] = 0, 0
    assert_distribution(normed_cumsum(x, backend=backend), x, 1)


@covering(4, scale=[2.0**-135, 2.0**-110, 2.0**114], length=[40, 9000])
def test_tiny_and_huge_totals(backend, scale, length):
    x = torch.randint(3, (1, length), device=DEVICE).double().mul(scale).float()
    assert_distribution(normed_cumsum(x, backend=backend), x, 1)


def test_gradient_of_a_huge_total(backend):
    x = torch.full((2000,), 1e35, device=DEVICE, requires_grad=True)
    check_gradient(normed_cumsum(x, backend=backend), x, 0)


@lengths
def test_unusable_totals_spoil_their_own_row(backend, length):
    x = torch.zeros(5, length, device=DEVICE)
    x[1, 0], x[1, -1], x[2, 7], x[3, -7], x[4] = 1, -1, torch.inf, torch.nan, 1
    actual = normed_cumsum(x, backend=backend)
    assert actual[:4].isnan().all()
    assert_distribution(actual[4:], x[4:], 1)


@pytest.mark.parametrize(
    ("source", "dtype", "expected"),
    [
        (torch.bool, None, torch.float32),
        (torch.int64, None, torch.float32),
        (torch.int32, torch.float64, torch.float64),
        (torch.float16, torch.float32, torch.float32),
        (torch.float64, torch.float16, torch.float16),
    ],
)
def test_dtypes(backend, source, dtype, expected):
    actual = normed_cumsum(torch.tensor([1, 0, 1, 1, 1], dtype=source, device=DEVICE), dtype=dtype, backend=backend)
    assert (actual.dtype, actual.tolist()) == (expected, [0.25, 0.25, 0.5, 0.75, 1])


@pytest.mark.parametrize("shape", [(), (0, 4, 2), (1, 0, 2), (1, 4, 0)])
def test_no_axes_and_empty(backend, shape):
    x = torch.full(shape, 3.0, device=DEVICE, requires_grad=True)
    actual = normed_cumsum(x, backend=backend)
    assert torch.equal(actual, torch.ones_like(x))
    assert torch.equal(torch.autograd.grad(actual.sum(), x)[0], torch.zeros_like(x))


def test_second_order_gradient(backend):
    x = torch.rand(2, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: normed_cumsum(x, backend=backend), x, fast_mode=True)


def test_compiled(backend):
    torch.compiler.reset()
    compiled = torch.compile(normed_cumsum, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    for length in (40, 55):
        x = torch.rand(3, length, device=DEVICE, requires_grad=True)
        check_gradient(compiled(x, backend=backend), x, 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(3, dtype=torch.complex64)}, TypeError, "x has dtype torch.complex64"),
        ({"dtype": torch.int64}, TypeError, "dtype is torch.int64"),
        ({"dim": 1}, IndexError, "dim is 1"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        normed_cumsum(**{"x": torch.ones(3)} | change)
