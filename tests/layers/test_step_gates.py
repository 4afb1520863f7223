"""The fused ops that only the delta rules' layers and Mamba-2 use."""

from functools import partial

import pytest
import torch

from fla_layers import GatedRMSNorm
from fla_layers.ops import gated_rms_norm
from fla_layers.ops.fused import step_gates
from fla_layers.runtime import gpu
from tests.helpers import DEVICE, TOLERANCE
from tests.layers.oracle import softplus
from tests.ops.fused.harness import assert_matches, every_path, norm, randn

both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def exact_gates(logits, A_log, dt_bias, beta_logits=None, mask=None, beta_max=1, lower_bound=None, dt_limit=None):
    z, rate = logits + dt_bias, A_log.exp().repeat_interleave(len(dt_bias) // len(A_log))
    dt = softplus(z) if dt_limit is None else softplus(z).clamp(*dt_limit)
    g = -rate * dt if lower_bound is None else lower_bound * (rate * z).sigmoid()
    weights = dt if beta_logits is None else beta_max * beta_logits.sigmoid()
    return (g, weights) if mask is None else (g * mask[..., None], weights * mask[..., None])


@every_path
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("heads", "size", "has_beta", "options"),
    [
        (6, 1, True, {"beta_max": 2.0}),
        (130, 1, True, {}),
        (3, 50, True, {}),
        (3, 50, True, {"lower_bound": -5.0}),
        (5, 1, False, {}),
        (5, 1, False, {"dt_limit": (0.2, 1.5)}),
        (5, 1, False, {"dt_limit": (0.2, float("inf"))}),
    ],
    ids=str,
)
def test_gates_and_gradients(heads, size, has_beta, options, masked, backend, dtype, monkeypatch):
    monkeypatch.setattr(gpu, "_query", lambda _: gpu.H100._replace(multiprocessors=1))  # several tiles for a program
    options = options | {"mask": (torch.rand(2, 19) < 0.7).to(DEVICE) if masked else None}
    logits, betas = randn(2, 19, heads * size, dtype=dtype, scale=2), randn(2, 19, heads, dtype=dtype)
    inputs = logits, randn(heads, dtype=dtype), randn(heads * size, dtype=dtype), betas if has_beta else None
    assert_matches(partial(step_gates, **options, backend=backend), partial(exact_gates, **options), *inputs)


@both_backends
@pytest.mark.parametrize("has_beta", [False, True])
@pytest.mark.parametrize("result", [0, 1])
def test_a_loss_on_one_result(result, has_beta, backend):
    inputs = randn(1, 5, 6), randn(3), randn(6), randn(1, 5, 3) if has_beta else None
    assert_matches(lambda *x: step_gates(*x, backend=backend)[result], lambda *x: exact_gates(*x)[result], *inputs)


@both_backends
def test_half_precision_keeps_the_digits_of_weak_and_steep_decays(backend):
    logits = torch.linspace(-30, 6e4, 999).index_copy(0, torch.arange(500), torch.linspace(-30, 30, 500))
    inputs = [x.to(DEVICE).half() for x in (logits.view(1, -1, 1), torch.tensor([4.9]), torch.tensor([-6.9]))]
    inputs.append(inputs[0])
    for actual, exact in zip(step_gates(*inputs, backend=backend), exact_gates(*(x.double() for x in inputs))):  # noqa: B905
        torch.testing.assert_close(actual.double(), exact, rtol=TOLERANCE[torch.float32], atol=0)


@both_backends
def test_no_tokens_give_zero_gradients(backend):
    logits, A_log, dt_bias = randn(2, 0, 6), randn(3), randn(6)
    g, dt = step_gates(logits, A_log, dt_bias, backend=backend)
    assert g.shape == dt.shape == logits.shape
    assert not any(x.any() for x in torch.autograd.grad(g.sum(), (A_log, dt_bias)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A_log": torch.zeros(4)}, "A_log has 4 heads"),
        ({"dt_bias": torch.zeros(3)}, "dt_bias has shape"),
        ({"beta_logits": torch.zeros(1, 5, 6)}, "beta_logits has shape"),
        ({"mask": torch.ones(1, 4, dtype=torch.bool)}, "mask has shape"),
        ({"lower_bound": -5.0}, "lower_bound came without beta_logits"),
    ],
)
def test_bad_calls_are_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        step_gates(**{"logits": torch.zeros(1, 5, 6), "A_log": torch.zeros(3), "dt_bias": torch.zeros(6)} | change)


@every_path
def test_a_norm_with_a_sigmoid_gate(backend, dtype):
    assert_matches(
        partial(gated_rms_norm, head_size=24, eps=0.1, activation="sigmoid", backend=backend),
        lambda x, gate, weight, matrix: (norm(x, None, weight, 24, 0.1) * gate.sigmoid()) @ matrix.T,
        *(randn(*shape, dtype=dtype) for shape in [(2, 3, 48), (2, 3, 48), (24,), (7, 48)]),
    )


def test_another_activation_is_refused_by_name():
    for attempt in (partial(GatedRMSNorm, 4), partial(gated_rms_norm, torch.ones(4), torch.ones(4))):
        with pytest.raises(ValueError, match="activation is 'tanh'"):
            attempt(activation="tanh")
