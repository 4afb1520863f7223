from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fla_layers.ops import cross_entropy, linear_cross_entropy
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.fused.harness import assert_matches, every_path, randn, token_losses


def make_labels(*shape, size):
    labels = torch.randint(size, shape, device=DEVICE)
    labels[..., 1] = -100
    return labels


@every_path
@pytest.mark.parametrize("size", [50, 9000])
def test_cross_entropy(size, backend, dtype):
    logits, labels = randn(2, 3, size, dtype=dtype, scale=5), make_labels(2, 3, size=size).int()
    assert_matches(partial(cross_entropy, labels=labels, backend=backend), partial(token_losses, labels=labels), logits)


def test_banned_tokens_and_ignored_rows():
    logits, labels = randn(3, 9000), torch.tensor([8999, -100, 9000], device=DEVICE)
    logits.data[0, :5000], logits.data[1] = -torch.inf, torch.nan
    losses = cross_entropy(logits, labels, backend="triton")
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert_close(losses[0], -logits[0].double().log_softmax(0)[-1], TOLERANCE[torch.float32])
    assert losses[1] == 0 and losses[2].isnan() and gradient[2].isnan().all()
    assert gradient[0].isfinite().all() and not gradient[0, :5000].any() and not gradient[1].any()


@every_path
@pytest.mark.parametrize("trained", ["hidden weight", "hidden", "weight"])
def test_linear_cross_entropy(trained, backend, dtype):
    hidden = randn(2, 5, 32, dtype=dtype).requires_grad_("hidden" in trained)
    weight = randn(50, 32, dtype=dtype, scale=0.1).requires_grad_("weight" in trained)
    labels = make_labels(2, 5, size=50)
    op = partial(linear_cross_entropy, labels=labels, chunk_size=4, backend=backend)
    assert_matches(op, lambda hidden, weight: token_losses(hidden @ weight.T, labels).sum(), hidden, weight)
    with torch.no_grad():
        unrecorded = op(hidden, weight)
    assert_close(unrecorded, op(hidden, weight), TOLERANCE[unrecorded.dtype])


def test_float16_keeps_small_probabilities_and_large_sums(backend):
    """Unscaled, the probabilities of 1e-7 would round away. Scaled, the label's row would overflow float16."""
    hidden, weight = torch.full((8, 16), 4.0, device=DEVICE), torch.zeros(50, 16, device=DEVICE)
    weight[0] = 0.25
    labels, exact = torch.ones(8, dtype=torch.int64, device=DEVICE), weight.double().requires_grad_()
    with torch.autocast(DEVICE, torch.float16):
        loss = linear_cross_entropy(hidden, weight.requires_grad_(), labels, backend=backend)
    (gradient,) = torch.autograd.grad(1024 * loss, weight)
    (expected,) = torch.autograd.grad(1024 * token_losses(hidden.double() @ exact.T, labels).sum(), exact)
    torch.testing.assert_close(gradient.double(), expected, rtol=TOLERANCE[torch.float16], atol=0)


def test_three_products_of_one_chunk_at_a_time():
    hidden, weight, labels = randn(10, 32), randn(50, 32), make_labels(10, size=50)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        linear_cross_entropy(hidden, weight, labels, chunk_size=5, backend="torch").backward()
    places = {"aten::mm": 0, "aten::addmm_": 1}
    left_factors = [event.input_shapes[places[event.name]] for event in trace.events() if event.name in places]
    assert left_factors == [[5, 32], [5, 50], [50, 5]] * 2


def test_empty_input(backend):
    hidden, weight, labels = randn(2, 0, 8), randn(5, 8), torch.zeros(2, 0, dtype=torch.int64, device=DEVICE)
    assert cross_entropy(hidden, labels, backend=backend).shape == (2, 0)
    loss = linear_cross_entropy(hidden, weight, labels, backend=backend)
    assert loss == 0 and not torch.autograd.grad(loss, weight)[0].any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"labels": torch.zeros(3)}, TypeError, "labels has dtype"),
        ({"labels": torch.zeros(4).long()}, ValueError, "labels has shape"),
        ({"weight": torch.zeros(5, 7)}, ValueError, "weight has shape"),
        ({"weight": torch.zeros(5, 8).half()}, TypeError, "expected one dtype"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0"),
    ],
)
def test_bad_calls_are_refused_by_name(call, error, message):
    good = {"hidden": torch.zeros(3, 8), "weight": torch.zeros(5, 8), "labels": torch.zeros(3).long()}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**good | call)
