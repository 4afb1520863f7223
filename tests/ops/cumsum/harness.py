"""Inputs of any layout, and what the scans should make of them."""

import numpy as np
import torch

from tests.helpers import DEVICE, TOLERANCE, assert_close

# The interpreter has no bfloat16.
FLOATS = [torch.float16, torch.float32, torch.float64, *([torch.bfloat16] if DEVICE == "cuda" else [])]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def random_values(shape, dtype):
    if dtype == torch.bool:
        return torch.rand(shape, device=DEVICE) < 0.5
    if dtype in INTEGERS:
        return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype, device=DEVICE)
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def random_view(rng, make):
    """A view into `make(shape)`, with up to four axes that are permuted, strided, shifted or expanded."""
    shape = [rng.choice([1, 2, 3, 4, 8]) for _ in range(rng.randint(0, 3))]
    longest = max(3000 // int(np.prod(shape)), 8)
    shape.append(rng.choice([rng.randint(1, longest), rng.randint(1, longest // 4) * 4]))
    rng.shuffle(shape)
    if rng.random() < 0.3:
        return make(shape)
    cuts = [rng.choice([(0, 1), (0, 1), (1, 1), (4, 1), (0, 2)]) for _ in shape]
    x = make([start + size * step for size, (start, step) in zip(shape, cuts, strict=True)])
    x = x[tuple(slice(start, None, step) for start, step in cuts)]
    if rng.random() < 0.2:
        x = x.narrow(rng.randrange(x.ndim), 0, 1).expand(x.shape)
    return x.permute(rng.sample(range(x.ndim), x.ndim))


def exact_sums(x, dim, reverse=False):
    """In float64 or int64, by NumPy."""
    values = x.detach().cpu().to(torch.float64 if x.is_floating_point() else torch.int64).numpy()
    sums = np.flip(np.flip(values, dim).cumsum(dim), dim) if reverse else values.cumsum(dim)
    return torch.from_numpy(sums.copy())


def assert_sums(actual, x, dim, reverse=False):
    expected = exact_sums(x, dim, reverse)
    if actual.is_floating_point():
        assert_close(actual, expected, TOLERANCE[actual.dtype])
    else:
        assert torch.equal(actual.cpu(), expected.to(actual.dtype))


def weights(shape, dtype=torch.float32):
    """Non-negative, of widely differing size, and half of them zero."""
    return (torch.rand(shape, device=DEVICE) ** 16 * (torch.rand(shape, device=DEVICE) < 0.5)).to(dtype)


def assert_distribution(actual, x, dim):
    """`actual` is the distribution function of the weights `x`, in each row that has any."""
    actual, x = (tensor.detach().movedim(dim, -1).cpu().reshape(-1, x.shape[dim]) for tensor in (actual, x))
    weighted = (x > 0).any(1)
    assert actual[~weighted].isnan().all()
    actual, x = actual[weighted], x[weighted]
    steps = actual.diff(prepend=torch.zeros_like(actual[:, :1]))
    assert (steps >= 0).all()
    assert (steps[x == 0] == 0).all()
    assert (actual[:, -1] == 1).all()
    sums = exact_sums(x, 1).double()
    assert_close(actual, sums / sums[:, -1:], TOLERANCE[actual.dtype])
