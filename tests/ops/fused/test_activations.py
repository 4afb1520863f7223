from functools import partial

import pytest
import torch

from fla_layers.ops import gated_rms_norm, log_decay, rms_norm_linears, swiglu
from fla_layers.ops.fused import linears, low_rank_decay, normed_rotary
from fla_layers.ops.fused.kernels import activation
from fla_layers.runtime import gpu
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.fused.harness import assert_matches, every_path, norm, randn, silu


def exact_log_decay(x, normalizer=16, clamp_min=None):
    return (-torch.logaddexp(torch.zeros_like(x), -x) / normalizer).clamp(clamp_min, 1)


@every_path
@pytest.mark.parametrize("options", [{}, {"normalizer": 0.5, "clamp_min": -1.3}], ids=["free", "clamped"])
def test_log_decay(options, backend, dtype):
    x = randn(3, 50, 24, dtype=dtype, scale=4)
    assert_matches(partial(log_decay, **options, backend=backend), partial(exact_log_decay, **options), x)


@every_path
@pytest.mark.parametrize(
    ("rank", "channels", "has_bias", "clamp_min"),
    [(16, 128, True, None), (3, 70, False, -1.3), (32, 1, True, None), (33, 8, True, None)],
)
def test_low_rank_decay(rank, channels, has_bias, clamp_min, backend, dtype):
    assert_matches(
        lambda x, weight, bias: low_rank_decay(x, weight, bias, 0.5, clamp_min, backend),
        lambda x, weight, bias: exact_log_decay(x @ weight.T + (bias if has_bias else 0), 0.5, clamp_min),
        randn(3, 50, 2 * rank, dtype=dtype)[..., :rank],
        randn(channels, rank, dtype=dtype, scale=0.5),
        randn(channels, dtype=dtype) if has_bias else None,
    )


def test_weak_and_steep_decays_keep_their_digits(backend):
    x = torch.cat([torch.linspace(-30, 30, 999), torch.tensor([-1e30])]).to(DEVICE).requires_grad_()
    decay = log_decay(x, backend=backend)
    (slope,) = torch.autograd.grad(decay.sum(), x)
    torch.testing.assert_close(decay.double(), exact_log_decay(x.double()), rtol=TOLERANCE[x.dtype], atol=0)
    torch.testing.assert_close(slope.double(), (-x.double()).sigmoid() / 16, rtol=TOLERANCE[x.dtype], atol=0)


@every_path
@pytest.mark.parametrize("matrix", ["none", "trained", "frozen"])
def test_swiglu(matrix, backend, dtype):
    weight = None if matrix == "none" else randn(5, 48, dtype=dtype).requires_grad_(matrix == "trained")
    assert_matches(
        partial(swiglu, backend=backend),
        lambda gate, up, weight: silu(gate) * up if weight is None else (silu(gate) * up) @ weight.T,
        *randn(2, 33, 96, dtype=dtype, scale=3).chunk(2, -1),
        weight,
    )


@every_path
@pytest.mark.parametrize(
    ("size", "given"),
    [(24, "gate weight matrix"), (1, "gate"), (256, "weight"), (256, "gate weight matrix"), (5000, "gate weight")],
)
def test_gated_rms_norm(size, given, backend, dtype):
    shapes = {"gate": (2, 3, 3 * size), "weight": (size,), "matrix": (7, 3 * size)}
    others = [randn(*shape, dtype=dtype) if name in given else None for name, shape in shapes.items()]

    def oracle(x, gate, weight, matrix):
        y = norm(x, gate, weight, size, 0.1)
        return y if matrix is None else y @ matrix.T

    op = partial(gated_rms_norm, head_size=size, eps=0.1, backend=backend)
    assert_matches(op, oracle, randn(2, 3, 3 * size, dtype=dtype), *others)


@every_path
def test_a_zero_centered_weight(backend, dtype):
    assert_matches(
        lambda x, weight: gated_rms_norm(x, None, weight, head_size=24, zero_centered=True, backend=backend),
        lambda x, weight: norm(x, None, 1 + weight, 24, 1e-5),
        randn(2, 3, 48, dtype=dtype),
        randn(24, dtype=dtype, scale=0.1),
    )


@every_path
def test_swiglu_with_a_sigmoid(backend, dtype):
    op = partial(swiglu, activation="sigmoid", backend=backend)
    assert_matches(op, lambda gate, up: up / (1 + (-gate).exp()), *randn(2, 5, 48, dtype=dtype, scale=3).chunk(2, -1))


@every_path
@pytest.mark.parametrize(("size", "rotated", "has_gate"), [(256, 64, True), (24, 24, False), (10, 2, True)])
def test_normed_rotary(size, rotated, has_gate, backend, dtype):
    cos, sin = (randn(2, 5, rotated, dtype=dtype).detach() for _ in range(2))

    def op(x, weight):
        return normed_rotary(x, weight, cos, sin, eps=0.1, zero_centered=has_gate, backend=backend)[: 1 + has_gate]

    def oracle(x, weight):
        heads, half = list(norm(x[..., :size], None, weight + has_gate, size, 0.1).unbind(3)), rotated // 2
        for low, high in zip(range(half), range(half, rotated), strict=True):
            heads[low], heads[high] = (
                heads[low] * cos[..., low, None] - heads[high] * sin[..., low, None],
                heads[high] * cos[..., high, None] + heads[low] * sin[..., high, None],
            )
        return (torch.stack(heads, 3), x[..., size:])[: 1 + has_gate]

    inputs = randn(2, 5, 3, size * (1 + has_gate), dtype=dtype), randn(size, dtype=dtype)
    assert_matches(op, oracle, *inputs)
    assert_matches(lambda *x: op(*x)[0], lambda *x: oracle(*x)[0], *inputs)


@every_path
def test_linears(backend, dtype):
    x, matrices = randn(2, 7, 80, dtype=dtype)[..., :40], [randn(size, 40, dtype=dtype) for size in (50, 3, 16)]
    matrices[1].requires_grad_(False)
    assert_matches(
        lambda x, *matrices: linears(x, matrices, backend=backend),
        lambda x, *matrices: tuple(x @ matrix.T for matrix in matrices),
        x,
        *matrices,
    )
    with torch.no_grad():
        for count in (1, 3):
            for result, matrix in zip(linears(x, matrices[:count], backend=backend), matrices, strict=False):
                assert_close(result, x.double() @ matrix.double().T, TOLERANCE[dtype])


@every_path
def test_rms_norm_linears_with_several_tiles_for_each_program(backend, dtype, monkeypatch):
    monkeypatch.setattr(gpu, "_query", lambda _: gpu.H100._replace(multiprocessors=1))
    assert_matches(
        lambda x, weight, *matrices: rms_norm_linears(x, weight, matrices, eps=0, backend=backend),
        lambda x, weight, *matrices: tuple(norm(x, None, weight, 1024, 0) @ matrix.T for matrix in matrices),
        *(randn(*shape, dtype=dtype) for shape in [(3, 7, 1024), (1024,), (16, 1024), (40, 1024), (8, 1024)]),
    )


@every_path
@pytest.mark.parametrize("has_addend", [True, False])
@pytest.mark.parametrize("used", [slice(None), slice(1), slice(-1, None)], ids=["all", "product", "residual"])
def test_rms_norm_linears_at_a_residual_connection(has_addend, used, backend, dtype):
    def op(x, addend, weight, *matrices):
        return rms_norm_linears(x, weight, matrices, addend=addend, residual=not has_addend, backend=backend)[used]

    def oracle(x, addend, weight, *matrices):
        total = x + addend if has_addend else x
        return (*(norm(total, None, weight, 40, 1e-5) @ matrix.T for matrix in matrices), total)[used]

    x, addend = randn(2, 7, 80, dtype=dtype).chunk(2, -1)
    others = (randn(*shape, dtype=dtype) for shape in [(40,), (16, 40), (5, 40)])
    assert_matches(op, oracle, x, addend if has_addend else None, *others)


@pytest.mark.parametrize("learns", ["all", "addend"])
def test_a_half_addend_and_a_low_rank_decay_under_autocast(learns, backend):
    def step(x, addend, down, up, bias):
        with torch.autocast(DEVICE, torch.float16):
            narrow, total = rms_norm_linears(x, None, [down], addend=addend, backend=backend)
            return low_rank_decay(narrow, up, bias, 2, None, backend), total

    def oracle(x, addend, down, up, bias):
        return exact_log_decay(norm(x + addend, None, None, 64, 1e-5) @ down.T @ up.T + bias, 2), x + addend

    shapes = (2, 9, 64), (16, 64), (24, 16), (24,)
    x, *weights = (randn(*shape, scale=0.2).requires_grad_(learns == "all") for shape in shapes)
    inputs = x, randn(2, 9, 64, dtype=torch.float16), *weights
    assert [y.dtype for y in step(*inputs)] == [torch.float16, torch.float32]
    assert_matches(step, oracle, *inputs)


@pytest.mark.parametrize("frozen", [[], [1], [0, 1, 2]], ids=str)
def test_rms_norm_linears_with_frozen_matrices(frozen, backend):
    matrices = [randn(size, 24).requires_grad_(index not in frozen) for index, size in enumerate((5, 3, 9))]
    assert_matches(
        lambda x, *matrices: rms_norm_linears(x, None, matrices, backend=backend)[::2],
        lambda x, *matrices: tuple(norm(x, None, None, 24, 1e-5) @ matrix.T for matrix in matrices[::2]),
        randn(2, 7, 24),
        *matrices,
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_with_backward_outside(compiled, backend):
    torch.compiler.reset()

    def step(x, weight, first, second, last):
        with torch.autocast(DEVICE, torch.float16):
            gate, up = rms_norm_linears(x, weight, [first, second], backend=backend)
            return swiglu(log_decay(gate, 2, backend=backend), up, last, backend=backend)

    def oracle(x, weight, first, second, last):
        y = norm(x, None, weight, 64, 1e-5)
        return (silu(exact_log_decay(y @ first.T, 2)) * (y @ second.T)) @ last.T

    inputs = randn(2, 9, 64), randn(64), randn(48, 64, scale=0.1), randn(48, 64, scale=0.1), randn(64, 48)
    assert step(*inputs).dtype == torch.float16
    assert_matches(torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step, oracle, *inputs)


def test_without_gradients_and_for_one_vector(backend):
    x, gate, matrix = randn(64), randn(64), randn(3, 64)
    op = partial(gated_rms_norm, weight=None, out_weight=matrix, backend=backend)
    assert_matches(op, lambda x, gate: matrix.double() @ norm(x, gate, None, 64, 1e-5), x, gate)
    with torch.no_grad():
        unrecorded = op(x, gate), log_decay(x, backend=backend)
    assert_close(unrecorded[0], op(x, gate), 1e-10)
    assert_close(unrecorded[1], log_decay(x, backend=backend), 1e-10)


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8)])
def test_empty_input(shape, backend):
    x, weight, matrix = randn(*shape), randn(8), randn(8, 8)
    (y,) = rms_norm_linears(log_decay(x, backend=backend), weight, [matrix], backend=backend)
    y = gated_rms_norm(swiglu(y, y, matrix, backend=backend), x, weight, matrix, backend=backend)
    assert y.shape == shape
    assert not any(gradient.any() for gradient in torch.autograd.grad(y.sum(), (weight, matrix)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: log_decay(x.long()), TypeError, "logits has dtype"),
        (lambda x: log_decay(x, 0), ValueError, "normalizer is 0"),
        (lambda x: log_decay(x, backend="gpu"), ValueError, "backend is 'gpu'"),
        (lambda x: log_decay(x.double(), backend="triton"), TypeError, "backend='triton'"),
        (lambda x: swiglu(x, x[:1]), ValueError, "up has shape"),
        (lambda x: swiglu(x, None), TypeError, "up must be a tensor"),
        (lambda x: swiglu(x, x.to("meta")), ValueError, "up is on meta"),
        (lambda x: swiglu(x, x, x.T), ValueError, "a linear map has shape"),
        (lambda x: gated_rms_norm(x, x, head_size=3), ValueError, "head_size is 3"),
        (lambda x: gated_rms_norm(x, x, x[0], head_size=4), ValueError, "weight has shape"),
        (lambda x: rms_norm_linears(x, None, []), ValueError, "matrices is empty"),
        (lambda x: rms_norm_linears(x, None, [x], addend=x[0]), ValueError, "addend has shape"),
    ],
)
def test_bad_calls_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(2, 8))


@pytest.mark.parametrize(("rows", "channels"), [(1, 24), (16, 1024), (17, 200), (64, 1024)])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_a_few_rows_go_through_all_matrices_in_one_launch(monkeypatch, dtype, rows, channels):
    monkeypatch.delattr(activation, "F")
    x, weight = randn(rows, 1, channels, dtype=dtype).detach(), randn(channels, dtype=dtype).detach()
    matrices = [randn(size, channels, dtype=dtype).detach() for size in (64, 1, 0, 33, 16)]
    normed = norm(x.double(), None, weight.double(), channels, 1e-5)
    for output, matrix in zip(rms_norm_linears(x, weight, matrices, backend="triton"), matrices, strict=True):
        assert_close(output, normed @ matrix.double().T, TOLERANCE[dtype])
