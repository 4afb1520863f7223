import gc
import random
import weakref
from functools import partial

import pytest
import torch

from fla_layers.ops import chunk_global_cumsum, chunk_local_cumsum, cumsum, normed_cumsum
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.covering import covering
from tests.ops.cumsum.harness import FLOATS, INTEGERS, assert_sums, random_values, random_view


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_axes_strides_dtypes_and_directions(backend, seed):
    rng = random.Random(seed)
    dtype, reverse = rng.choice(rng.choice([FLOATS, FLOATS, INTEGERS])), rng.random() < 0.5
    x = random_view(rng, lambda shape: random_values(shape, dtype)).requires_grad_(dtype in FLOATS)
    dim = rng.choice([rng.randrange(-x.ndim, x.ndim), x.shape.index(max(x.shape))])
    actual = cumsum(x, dim, reverse=reverse, backend=backend)
    assert_sums(actual, x, dim, reverse)

    plain = x.detach().cpu()  # where torch accumulates half precision in float32, as we do
    expected = plain.flip(dim).cumsum(dim).flip(dim) if reverse else plain.cumsum(dim)
    assert actual.dtype == expected.dtype
    assert actual.is_contiguous()
    if dtype in INTEGERS:
        assert torch.equal(actual.cpu(), expected)
        return
    assert_close(actual, expected, TOLERANCE[dtype])
    gradient = torch.randn_like(actual)
    assert_sums(torch.autograd.grad(actual, x, gradient)[0], gradient, dim, not reverse)


@pytest.mark.parametrize("source", INTEGERS + FLOATS, ids=str)
def test_dtypes_follow_torch(backend, source):
    """Quarters sum exactly in every float, and show whether the cast came first. Narrow integers wrap."""
    x = (torch.tensor([[2.75, 0, 1.5, 9.25, 30, 0.5]]) * (1 if source in FLOATS else 4)).to(source)
    dtypes = [*INTEGERS[1:], *FLOATS]
    if backend == "triton":  # where each pair is a build of its own
        dtypes = dtypes[(INTEGERS + FLOATS).index(source) % 3 :: 3]
    for dtype in [None, *dtypes]:
        actual = cumsum(x.to(DEVICE), dtype=dtype, backend=backend)
        torch.testing.assert_close(actual.cpu(), x.cumsum(1, dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    "view", [lambda x: x.permute(2, 1, 0), lambda x: x[::2, :, 1:].mT, lambda x: x[:, :1].expand(4, 6, 5).mT]
)
def test_a_cast_copy_of_a_view_is_read_as_it_lies(backend, view):
    x = view(random_values((4, 6, 5), torch.int64))
    assert_sums(cumsum(x, dtype=torch.int16, backend=backend), x, 1)


def test_input_is_rounded_to_dtype_before_it_is_summed(backend):
    x = torch.tensor([1 + 2**-12, -1], device=DEVICE)
    assert cumsum(x, 0, dtype=torch.float16, backend=backend).tolist() == [1, 0]


@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_complex(backend, shape):
    x = torch.randn(shape, dtype=torch.complex128, device=DEVICE, requires_grad=True)
    gradient = torch.randn_like(x)
    actual, expected = cumsum(x.conj(), -1, backend=backend), x.conj().cumsum(-1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, gradient) for y in (actual, expected)))


@covering(3, value=[2**31 + 1, -(2**62) - 1, 2**53 + 1], length=[6, 3000, 20000])
def test_int64_is_exact_and_wraps(backend, value, length):
    x = torch.full((length,), value, device=DEVICE)
    assert torch.equal(cumsum(x, 0, backend=backend), x.cumsum(0))


@pytest.mark.parametrize("half", [32, 2000, 10000])
def test_reverse_is_not_total_minus_prefix(backend, half):
    x = torch.tensor([1e8] * half + [1.0] * half, device=DEVICE)
    assert cumsum(x, 0, reverse=True, backend=backend)[half] == half


@pytest.mark.parametrize("length", [4, 3000, 20000])
@pytest.mark.filterwarnings("ignore:overflow")
def test_half_precision_accumulates_in_float32(backend, length):
    """In float16 the first two would overflow, or the small ones vanish beside them."""
    x = torch.full((length,), 0.25, device=DEVICE, dtype=torch.float16)
    x[:2], x[-2:] = 60000, -60000
    assert torch.equal(cumsum(x, 0, backend=backend), x.double().cumsum(0).half())


@pytest.mark.filterwarnings("ignore:invalid value")
@covering(5, along=[(100, 1), (3000, 1), (20000, 1), (100, 0), (3000, 0)], reverse=[False, True])
def test_inf_and_nan_reach_only_later_elements(backend, along, reverse):
    length, dim = along
    x = torch.ones(4, length, device=DEVICE)
    x[0, length // 2], x[1, length // 2 + 1], x[2, 5], x[2, -6] = torch.nan, -torch.inf, torch.inf, -torch.inf
    x = x.movedim(1, dim).contiguous()
    expected = x.flip(dim).cumsum(dim).flip(dim) if reverse else x.cumsum(dim)
    actual = cumsum(x, dim, reverse=reverse, backend=backend)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dim", [0, -1])
def test_no_axes(backend, dim):
    x = torch.tensor(3.0, device=DEVICE, requires_grad=True)
    actual = cumsum(x, dim, backend=backend)
    assert (actual.shape, actual.item()) == ((), 3)
    actual.mul_(2).backward()
    assert (x.item(), x.grad.item()) == (3, 2)


@pytest.mark.parametrize("shape", [(0, 4, 2), (1, 0, 2), (1, 4, 0)])
def test_empty(backend, shape):
    x = torch.ones(shape, device=DEVICE, requires_grad=True)
    for dim in range(3):
        actual = cumsum(x, dim, backend=backend)
        assert actual.shape == torch.autograd.grad(actual.sum(), x)[0].shape == shape


OUTS = {
    "fresh": lambda storage: torch.empty(6, 40, device=DEVICE),
    "empty": lambda storage: torch.empty(0, device=DEVICE),
    "float64": lambda storage: torch.empty(6, 40, device=DEVICE, dtype=torch.float64),
    "transposed": lambda storage: torch.empty(40, 6, device=DEVICE).T,
    "unaligned": lambda storage: torch.empty(241, device=DEVICE)[1:].view(6, 40),
    "the input": lambda storage: storage[:6],
    "overlapping the input": lambda storage: storage[1:],
}


@pytest.mark.parametrize("kind", OUTS)
def test_out(backend, kind):
    storage = torch.randn(7, 40, device=DEVICE)
    before, out = storage[:6].clone(), OUTS[kind](storage)
    assert cumsum(storage[:6], 0, out=out, backend=backend) is out
    assert_sums(out, before, 0)


def test_an_out_of_one_layout_may_overlap_the_input_in_some_calls(backend):
    x = torch.randn(200, 64, device=DEVICE)
    for out in (torch.empty_like(x[1:]), x[1:]):
        before = x[:-1].clone()
        assert_sums(cumsum(x[:-1], 0, out=out, backend=backend), before, 0)


def test_inputs_of_one_shape_do_not_share_a_launch_that_suits_only_one(backend):
    storage = torch.randn(130, device=DEVICE)
    views = [storage[:64], storage[4:68], storage[1:65], storage[:128:2], storage[:1].expand(64), storage[:64].half()]
    for x in views * 2:
        for reverse in (False, True):
            assert_sums(cumsum(x, 0, reverse=reverse, backend=backend), x, 0, reverse)


def test_no_tensor_is_kept_alive(backend):
    x = torch.randn(3, 17, 5, device=DEVICE)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, cumsum(x, backend=backend))]
    del x
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


def test_autograd_notices_that_out_was_overwritten(backend):
    weight, out = torch.ones(4, device=DEVICE, requires_grad=True), torch.ones(4, device=DEVICE)
    loss = weight @ out
    cumsum(torch.ones(4, device=DEVICE), 0, out=out, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_of_both_orders(backend):
    x = torch.randn(2, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: cumsum(x, backend=backend), x, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: cumsum(x, backend=backend), x, fast_mode=True)


def test_gradient_has_the_dtype_of_the_input(backend):
    x = torch.ones(1, 3, dtype=torch.float16, device=DEVICE, requires_grad=True)
    cumsum(x, dtype=torch.float64, backend=backend).sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.float16, [[3, 2, 1]])


def test_gradient_is_not_rounded_to_a_narrower_dtype(backend):
    x = torch.zeros(3, device=DEVICE, requires_grad=True)
    cumsum(x, 0, dtype=torch.float16, backend=backend).backward(x.new_tensor([1, 60000, 60000]).half())
    assert x.grad.tolist() == [120001, 120000, 60000]


def test_integer_result_of_a_float_has_no_gradient(backend):
    sums = cumsum(torch.tensor([1.5, 2.5], device=DEVICE, requires_grad=True), 0, dtype=int, backend=backend)
    assert (sums.dtype, sums.tolist(), sums.requires_grad) == (torch.int64, [1, 3], False)


def test_autocast_follows_torch(backend):
    x = torch.ones(1, 3, dtype=torch.float16, device=DEVICE)
    with torch.autocast(DEVICE):
        assert cumsum(x, backend=backend).dtype == x.cumsum(1).dtype


def test_compiled(backend):
    def both(x, out):
        cumsum(x.detach(), 0, out=out, backend=backend)
        return cumsum(x, -1, reverse=True, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True)
    for length in (40, 55):
        x, out = torch.randn(3, length, device=DEVICE, requires_grad=True), torch.empty(3, length, device=DEVICE)
        actual, gradient = compiled(x, out), torch.randn_like(x)
        assert_sums(actual, x, 1, reverse=True)
        assert_sums(out, x, 0)
        assert_sums(torch.autograd.grad(actual, x, gradient)[0], gradient, 1)


@pytest.mark.parametrize("op", [cumsum, normed_cumsum])
def test_compiled_with_a_changing_axis(op):
    torch.compiler.reset()
    compiled, x = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager"), torch.rand(3, 4, device=DEVICE)
    for dim in (0, 1, -2):
        assert torch.equal(compiled(x, dim), op(x, dim))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1, 2]}, TypeError, "x must be a tensor, got list"),
        ({"x": torch.ones(2, 3).to_sparse()}, TypeError, "expected a dense tensor"),
        ({"x": torch.ones(3)}, IndexError, r"dim is 1, expected -1 to 0 for x of shape \[3\]"),
        ({"dim": -3}, IndexError, "dim is -3"),
        ({"dim": 1.0}, TypeError, "dim must be an int, got float"),
        ({"dtype": torch.bool}, TypeError, "dtype is torch.bool"),
        ({"out": torch.ones(3, 2)}, ValueError, r"out has shape \[3, 2\], expected \[2, 3\]"),
        ({"out": torch.ones(2, 3), "dtype": torch.float64}, TypeError, "out has dtype torch.float32"),
        ({"out": torch.ones(2, 3, device="meta")}, ValueError, "out is on meta"),
        ({"out": torch.ones(2, 3), "x": torch.ones(2, 3, requires_grad=True)}, RuntimeError, "x requires one"),
        ({"out": torch.ones(2, 3).to_sparse()}, TypeError, "out is torch.sparse_coo"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        cumsum(**{"x": torch.ones(2, 3)} | change)


@pytest.mark.parametrize(
    "op", [cumsum, partial(chunk_local_cumsum, chunk_size=4), chunk_global_cumsum], ids=["cumsum", "local", "global"]
)
def test_a_direction_that_comes_as_a_tensor_is_read_in_each_call(backend, op):
    """A plan is found by layout, in which one such tensor is like the other."""
    x = torch.ones(1, 1, 3, device=DEVICE)
    op = partial(op, dim=2) if op is cumsum else op
    for reverse, expected in [(True, [3, 2, 1]), (False, [1, 2, 3])]:
        assert op(x, reverse=torch.tensor(reverse), backend=backend).flatten().tolist() == expected
