"""Outputs, states and gradients against the float64 recurrence."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from fla_layers.ops import chunk_gla, fused_recurrent_gla
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.recurrences import DTYPES, PER_TOKEN, STEEPNESS, assert_matches, assert_same_bits, check, random_problem
from tests.oracles import gla_recurrence

both_forms = pytest.mark.parametrize("op", [chunk_gla, fused_recurrent_gla])


@pytest.mark.parametrize("steepness", STEEPNESS)
@pytest.mark.parametrize("gate", ["channel", "head"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gates(backend, dtype, gate, steepness):
    check(random_problem((1, 150, 2, 24, 40), dtype, steepness, gate), backend=backend)


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_gate(backend, dtype):
    check(random_problem(dtype=dtype, gate=None), backend=backend)


@pytest.mark.parametrize("steepness", STEEPNESS)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_float32_gate_with_half_precision_input(backend, dtype, steepness):
    problem = random_problem(dtype=dtype)
    problem.g = F.logsigmoid(torch.randn_like(problem.g, dtype=torch.float32)) * STEEPNESS[steepness]
    assert check(problem, backend=backend)["dg"].dtype == torch.float32


@pytest.mark.parametrize("steepness", STEEPNESS)
@pytest.mark.parametrize("boundaries", [None, [0, 3, 3, 140]])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_pytorch_path_in_the_dtypes_that_the_interpreter_lacks(dtype, boundaries, steepness):
    results = check(random_problem(dtype=dtype, steepness=steepness, boundaries=boundaries), backend="torch")
    assert results["state"].dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("time", [1, 63, 64, 65])
@pytest.mark.parametrize(("key_size", "value_size"), [(1, 3), (8, 16), (24, 40), (100, 72), (256, 40)])
def test_awkward_sizes(backend, time, key_size, value_size):
    check(random_problem((1, time, 2, key_size, value_size)), backend=backend)


@pytest.mark.parametrize("gate", ["channel", "head", None])
@pytest.mark.parametrize(("batch", "time"), [(16 if DEVICE == "cuda" else 3, 1), (2, 9)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_recurrent(backend, dtype, batch, time, gate):
    check(random_problem((batch, time, 2, 24, 40), dtype, "middling", gate), fused_recurrent_gla, backend=backend)


@both_forms
@pytest.mark.parametrize("missing", [("initial_state",), ("d_state",), ("initial_state", "d_state")])
def test_without_states(backend, op, missing):
    check(replace(random_problem((2, 5, 2, 24, 40)), scale=0.7, **dict.fromkeys(missing)), op, backend=backend)


@both_forms
def test_first_token_has_nothing_to_decay(backend, op):
    problem = replace(random_problem((2, 1, 2, 24, 40)), initial_state=None)
    results, truth = problem.solve(op, backend=backend), problem.truth()
    assert not truth.pop("dg").any()
    assert results.pop("dg").norm() < 1e-5 * truth["dk"].norm()
    assert_matches(results, truth, torch.float32)


def test_gradient_through_the_final_state_alone(backend):
    problem = random_problem()
    k = problem.k.requires_grad_()
    states = (
        chunk_gla(problem.q, k, problem.v, problem.g, None, problem.initial_state, True, backend=backend)[1],
        gla_recurrence(problem.q, k, problem.v, problem.g, None, problem.initial_state)[1],
    )
    assert_close(*(torch.autograd.grad(state.square().sum(), k)[0] for state in states), 1e-4)


@both_forms
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_empty_sequences_keep_their_state(backend, op, index_dtype):
    problem = random_problem(boundaries=[0, 0, 5, 5, 70])
    problem.cu_seqlens = problem.cu_seqlens.to(index_dtype)
    results = check(problem, op, backend=backend)
    assert torch.equal(results["state"][::2], problem.initial_state[::2])
    assert torch.equal(results["dinitial_state"][::2], problem.d_state[::2])


@pytest.mark.parametrize("seed", range(6))
def test_random_packings(backend, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 63, 64, 65, rng.randint(2, 140)]) for _ in range(rng.randint(0, 4))] + [7]
    rng.shuffle(lengths)
    problem = random_problem(steepness=rng.choice(list(STEEPNESS)), boundaries=[0, *accumulate(lengths)])
    check(replace(problem, cu_seqlens=problem.cu_seqlens.cpu()), backend=backend)


def test_nan_stays_in_its_own_document(backend):
    problem = random_problem(boundaries=[0, 30, 50, 120])
    truth = problem.truth()
    for x in (problem.q, problem.k, problem.v, problem.g, problem.d_output):
        x[:, 30:50] = torch.nan
    for name, x in problem.solve(backend=backend).items():
        clean = [0, 2] if "state" in name else (slice(None), [*range(30), *range(50, 120)])
        assert_close(x[clean], truth[name][clean], 1e-4, name)


@both_forms
def test_nan_gate_is_not_hidden(backend, op):
    problem = random_problem()
    problem.g[0, 10, 0, 0] = torch.nan
    assert problem.solve(op, backend=backend)["output"][0, 10:, 0].isnan().all()


@pytest.mark.parametrize("reset", [-1e4, -1e37, -torch.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_very_steep_gate_separates_two_sequences(backend, dtype, reset):
    problem = random_problem((1, 100, 2, 24, 40), dtype, states=False)
    separate = replace(problem, cu_seqlens=torch.tensor([0, 41, 100])).truth()
    problem.g[:, 41] = torch.tensor(reset).to(dtype)
    results = problem.solve(backend=backend)
    assert_matches(results, separate, dtype)
    assert not results["dg"][:, 41].any()


@pytest.mark.parametrize("size", [1e-12, 1e9])
@pytest.mark.parametrize("gate", [-1.29, -1.3])
def test_tiny_and_huge_gradients_on_either_side_of_the_mild_limit(backend, gate, size):
    problem = random_problem((1, 128, 2, 24, 40), states=False)
    check(replace(problem, g=torch.full_like(problem.g, gate), d_output=problem.d_output * size), backend=backend)


@pytest.mark.parametrize(("time", "gate"), [(128, -1.29), (8, -9), (2, -9)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_small_gate_gradient_is_not_lost_in_cancellation(backend, dtype, time, gate):
    problem = random_problem((1, time, 2, 24, 40), dtype, states=False)
    check(replace(problem, g=torch.full_like(problem.g, gate), d_output=problem.d_output * 64), backend=backend)


@both_forms
def test_any_strides_give_the_same_bits_and_leave_the_inputs_alone(backend, op):
    problem = random_problem((2, 9, 2, 24, 40))
    strided = problem.map(lambda x: torch.stack([x, x], -1).transpose(0, 2).contiguous().transpose(0, 2)[..., 1])
    assert not strided.q.is_contiguous()
    assert_same_bits(problem.solve(op, backend=backend), strided.solve(op, backend=backend))
    assert torch.equal(problem.initial_state, strided.initial_state)


@both_forms
@pytest.mark.parametrize("shape", [(0, 4, 2, 8, 8), (1, 0, 2, 8, 8), (1, 4, 0, 8, 8), (1, 4, 2, 0, 8), (1, 1, 2, 8, 0)])
def test_empty_tensors(backend, op, shape):
    problem = random_problem(shape)
    results = problem.solve(op, backend=backend)
    assert torch.equal(results["output"], torch.zeros_like(problem.v))
    assert torch.equal(results["state"], problem.initial_state)
    assert torch.equal(results["dinitial_state"], problem.d_state)
    assert torch.equal(results["dg"], torch.zeros_like(problem.g))


def truth_in_blocks(problem, size=256):
    """The recurrence and its gradients, holding the autograd graph of one block at a time."""
    blocks = [problem.map(lambda x, t=t: x[:, t : t + size].double().cpu()) for t in range(0, problem.q.shape[1], size)]
    state = None
    for block in blocks:
        block.initial_state = state
        _, state = gla_recurrence(block.q, block.k, block.v, block.g, None, state)
    parts, d_state = [], None
    for block in reversed(blocks):
        parts.insert(0, replace(block, d_state=d_state).truth())
        d_state = parts[0].get("dinitial_state")
    return {name: torch.cat([part[name] for part in parts], 1) for name in PER_TOKEN if name in parts[0]}


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("time", [4000, pytest.param(43884, marks=pytest.mark.slow)])
def test_error_does_not_grow_with_length(backend, time):
    """Four problems of one head each, which the oracle takes as four heads."""
    size = 64 if DEVICE == "cuda" else 16
    problem = random_problem((1, time, 4, size, size), states=False)
    problem.g[:] = torch.tensor([0, -1e-4, -5, -50])[:, None]
    problem = replace(problem, d_output=problem.d_output / 64).map(lambda x: x.bfloat16().half())  # exact in both
    truth = truth_in_blocks(problem)
    for dtype in (torch.float16, torch.bfloat16):
        for head in range(4):
            alone = problem.map(lambda x, head=head, dtype=dtype: x[:, :, head, None].to(DEVICE, dtype))
            for name, actual in alone.solve(backend=backend).items():
                expected = truth[name][:, :, head, None]
                if (name, head, dtype) == ("dg", 3, torch.float16):
                    expected = expected.half()  # about 1e-23, which float16 holds as 0
                assert_close(actual, expected, TOLERANCE[dtype], f"{name} of head {head} in {dtype}")


def test_a_retained_graph_keeps_what_was_prepared(backend):
    problem = random_problem((1, 9, 2, 8, 8), states=False)
    output, _ = chunk_gla(problem.q.requires_grad_(), problem.k, problem.v, problem.g, backend=backend)
    expected = problem.truth()["dq"]
    for retain in (True, False):
        assert_close(torch.autograd.grad(output, problem.q, problem.d_output, retain)[0], expected, 1e-4)
