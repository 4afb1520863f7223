"""Outputs, states and gradients of the delta rules and of Mamba-2's gates, against the float64 recurrence."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.delta.hard_inputs import CLIFFS, hard_inputs, identical_keys, no_decay
from tests.ops.delta.support import KINDS, both_forms, each_delta_rule, each_kind, uninterpreted, usual_problem
from tests.ops.recurrences import BFLOAT16, DTYPES, assert_matches, assert_same_bits, check, random_problem

HARD = [(kind, name) for kind in KINDS for name in hard_inputs(kind)]


@pytest.mark.parametrize("dtype", DTYPES)
@each_kind
def test_trained_gates(backend, kind, dtype):
    problem = usual_problem(kind, dtype=dtype)
    results = check(problem, backend=backend)
    assert results["state"].dtype == results["dg"].dtype == torch.float32


@each_kind
def test_each_head_of_each_row_is_right(backend, kind):
    """The slow heads would hide the steep ones in one norm."""
    problem = usual_problem(kind, 130, batch=2)
    truth = problem.truth()
    results = problem.solve(backend=backend)
    for name, expected in truth.items():
        heads = [x.movedim(1 if "state" in name else 2, 1).flatten(0, 1) for x in (results[name], expected)]
        for index, pair in enumerate(zip(*heads, strict=True)):
            assert_close(*pair, TOLERANCE[torch.float32], f"{name} of head {index}")


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
@pytest.mark.parametrize(("kind", "name"), HARD)
def test_hard_inputs(backend, kind, name, dtype):
    check(hard_inputs(kind)[name](usual_problem(kind, 80, dtype)), backend=backend)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("kind", "name"), HARD)
def test_pytorch_path_in_the_dtypes_that_the_interpreter_lacks(kind, name, dtype):
    results = check(
        hard_inputs(kind)[name](usual_problem(kind, dtype=dtype, boundaries=[0, 3, 3, 90])), backend="torch"
    )
    assert results["state"].dtype == torch.promote_types(dtype, torch.float32)


@each_delta_rule
def test_one_key_that_reflects_the_state_at_every_token(backend, kind):
    """The entries of a chunk's inverse are then 2 and -2, and a series in powers of its matrix has terms near 1e29."""
    problem = no_decay(identical_keys(usual_problem(kind)))
    check(replace(problem, beta=torch.full_like(problem.beta, 2)), backend=backend)


@each_delta_rule
def test_a_beta_of_zero_writes_nothing_and_has_a_gradient(backend, kind):
    problem = no_decay(usual_problem(kind, 9))
    results = check(replace(problem, beta=torch.zeros_like(problem.beta)), backend=backend)
    assert torch.equal(results["state"], problem.initial_state) and results["dbeta"].all()


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
def test_a_steep_channel_in_either_tile_of_keys_beside_a_mild_tile(backend, dtype):
    problem = random_problem((1, 64, 2, 72, 40), dtype, "mild", kind="kda")
    problem.g[:, :, 0, 3] = problem.g[:, :, 1, 70] = -4
    check(problem, backend=backend)


@pytest.mark.parametrize("gate", [None, "constant"])
@pytest.mark.parametrize("kind", ["gated_delta", "mamba2"])
def test_no_gate_and_a_constant_one(backend, kind, gate):
    check(usual_problem(kind, gate=gate), backend=backend)


@both_forms
@each_delta_rule
def test_without_the_norm_the_states_or_grouped_heads(backend, kind, form):
    time = 70 if form == "chunked" else 3
    problem = replace(random_problem((1, time, 2, 24, 40), kind=kind, normalize=False, states=False), scale=0.7)
    problem.g /= 16
    check(problem, getattr(problem, form), backend=backend)


@uninterpreted
@pytest.mark.parametrize("missing", ["initial_state", "d_state"])
def test_with_one_of_the_states(backend, missing):
    check(replace(usual_problem("gated_delta"), **{missing: None}), backend=backend)


@uninterpreted
@each_kind
def test_gates_in_half_precision(backend, kind):
    results = check(usual_problem(kind, dtype=torch.bfloat16, steepness="middling"), backend=backend)
    assert results["dg"].dtype == torch.bfloat16


@both_forms
@pytest.mark.parametrize("steepness", ["mild", "steep"])
def test_grouped_heads_with_a_gate_for_each_channel(backend, form, steepness):
    problem = usual_problem("gla", 70 if form == "chunked" else 3, steepness=steepness)
    check(problem, getattr(problem, form), backend=backend)


@uninterpreted
@pytest.mark.parametrize("time", [1, 63, 64, 65])
@each_kind
def test_lengths_around_a_chunk(backend, kind, time):
    check(usual_problem(kind, time, batch=2), backend=backend)


@pytest.mark.parametrize("sizes", [(1, 3), (8, 16), (100, 72)], ids=str)
@each_kind
def test_awkward_head_sizes_on_the_pytorch_path(kind, sizes):
    """A norm makes keys of size 1 constant, which leaves no gradient to compare."""
    check(usual_problem(kind, 65, sizes=sizes, normalize=sizes[0] > 1), backend="torch")


@pytest.mark.parametrize("sizes", [(1, 3), (96, 192), (256, 256)], ids=str)
@each_kind
def test_smallest_and_largest_heads(backend, kind, sizes):
    check(random_problem((1, 65, 1, *sizes), kind=kind, normalize=sizes[0] > 1), backend=backend)


def test_one_gate_a_head_on_heads_too_wide_for_the_delta_rules_kernels(backend):
    check(random_problem((1, 9, 1, 264, 8), kind="mamba2", group=2), backend=backend)


@each_kind
def test_empty_sequences_keep_their_state(backend, kind):
    problem = usual_problem(kind, boundaries=[0, 0, 5, 5, 70])
    results = check(problem, backend=backend)
    assert torch.equal(results["state"][::2], problem.initial_state[::2])
    assert torch.equal(results["dinitial_state"][::2], problem.d_state[::2])


@uninterpreted
@pytest.mark.parametrize("seed", range(4))
@each_kind
def test_random_packings(backend, kind, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 63, 64, 65, rng.randint(2, 140)]) for _ in range(rng.randint(0, 4))] + [7]
    rng.shuffle(lengths)
    problem = usual_problem(kind, boundaries=[0, *accumulate(lengths)])
    check(replace(problem, cu_seqlens=problem.cu_seqlens.to("cpu", torch.int32 if seed % 2 else None)), backend=backend)


@each_kind
def test_nan_stays_in_its_own_document(backend, kind):
    problem = usual_problem(kind, boundaries=[0, 30, 50, 60])
    truth = problem.truth()
    for x in (problem.q, problem.k, problem.v, problem.g, problem.beta, problem.d_output):
        if x is not None:
            x[:, 30:50] = torch.nan
    for name, x in problem.solve(backend=backend).items():
        clean = [0, 2] if "state" in name else (slice(None), [*range(30), *range(50, 60)])
        assert_close(x[clean], truth[name][clean], 1e-4, name)


@both_forms
@each_kind
def test_nan_gate_is_not_hidden(backend, kind, form):
    problem = usual_problem(kind, 5)
    problem.g[0, 2, 0] = torch.nan
    output = problem.infer(getattr(problem, form), backend=backend)["output"]
    assert output[0, 2:, 0].isnan().all() and output[0, :, 1:].isfinite().all()


@uninterpreted
@pytest.mark.parametrize("cliff", CLIFFS)
@each_kind
def test_one_very_steep_gate_separates_two_sequences(backend, kind, cliff):
    problem = usual_problem(kind, 100)
    states = (
        torch.cat([problem.initial_state, 0 * problem.initial_state]),
        torch.cat([0 * problem.d_state, problem.d_state]),
    )
    separate = replace(
        problem, cu_seqlens=torch.tensor([0, 41, 100]), initial_state=states[0], d_state=states[1]
    ).truth()
    problem.g[:, 41] = cliff
    results = problem.solve(backend=backend)
    separate |= {"state": separate["state"][1:], "dinitial_state": separate["dinitial_state"][:1]}
    assert_matches(results, separate, torch.float32)
    assert not results["dg"][:, 41].any()


@uninterpreted
@each_kind
def test_the_same_input_gives_the_same_bits_and_is_left_alone(backend, kind):
    problem = usual_problem(kind, 200, batch=2)
    before = problem.map(torch.clone)
    assert_same_bits(problem.solve(backend=backend), problem.solve(backend=backend))
    assert_same_bits({name: x for name, x in vars(before).items() if torch.is_tensor(x)}, vars(problem))


@both_forms
@pytest.mark.parametrize("shape", [(0, 4, 2, 8, 8), (1, 0, 2, 8, 8), (1, 4, 0, 8, 8), (1, 4, 2, 0, 8), (1, 1, 2, 8, 0)])
@each_kind
def test_empty_tensors(backend, kind, form, shape):
    problem = random_problem(shape, kind=kind, group=2)
    results = problem.solve(getattr(problem, form), backend=backend)
    assert torch.equal(results.pop("state"), problem.initial_state)
    assert torch.equal(results.pop("dinitial_state"), problem.d_state)
    for name, x in results.items():
        assert torch.equal(x, torch.zeros_like(getattr(problem, "v" if name == "output" else name[1:]))), name


@uninterpreted
@each_kind
def test_error_does_not_grow_with_length(backend, kind):
    """The reference is the float64 PyTorch path, checked above: the token loop would take minutes."""
    problem = usual_problem(kind, 43884 if DEVICE == "cuda" else 4000)
    problem.g.movedim(2, -1)[:] = torch.tensor([0, -1e-4, -5, -50])
    problem = replace(problem, d_output=problem.d_output / 64).map(lambda x: x.bfloat16().half().float())
    truth = problem.map(torch.Tensor.double).solve(backend="torch")
    for dtype in (torch.float16, torch.bfloat16):
        names = ("q", "k", "v", "d_output", *["beta"] * (problem.beta is not None))
        narrow = replace(problem, **{name: getattr(problem, name).to(dtype) for name in names})
        assert_matches(narrow.solve(backend=backend), truth, dtype, problem.tolerances)


@each_delta_rule
def test_a_retained_graph_keeps_what_was_prepared(backend, kind):
    problem = usual_problem(kind, 9)
    expected = problem.truth()["dk"]
    problem.k.requires_grad_()
    results = list(problem.infer(backend=backend).values())
    for retain in (True, False):
        assert_close(
            torch.autograd.grad(results, problem.k, [problem.d_output, problem.d_state], retain)[0], expected, 1e-4
        )


@each_kind
def test_a_rising_gate_beside_a_cliff(backend, kind):
    problem = no_decay(usual_problem(kind, 64))
    problem.g[:, 10], problem.g[:, 40] = 0.4, -50
    check(problem, backend=backend)


def test_float16_gradients_do_not_pass_through_a_dv_that_underflows(backend):
    problem = usual_problem("gated_delta", 9, torch.float16, states=False)
    problem = replace(problem, v=problem.v * 1000, d_output=problem.d_output * 1e-6)
    results, truth = problem.solve(backend=backend), problem.truth()
    assert results["dv"].dtype == torch.float16
    assert_close(results["dg"], truth["dg"], TOLERANCE[torch.float16])


@pytest.mark.parametrize("group", [1, 2])
def test_mamba2s_values_of_64_whose_dk_takes_the_memory_of_the_states(backend, group):
    check(random_problem((1, 128, 2 // group, 72, 64), kind="mamba2", group=group), backend=backend)
