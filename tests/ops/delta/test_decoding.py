"""The recurrent form, alone, in place and after the chunked one."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import TOLERANCE, assert_close
from tests.ops.delta.hard_inputs import hard_inputs
from tests.ops.delta.support import each_delta_rule, each_kind, uninterpreted, usual_problem
from tests.ops.recurrences import DTYPES, assert_matches, check, random_problem


def assert_updates(problem, op=None, **options):
    truth = problem.truth()
    results = problem.infer(op or problem.recurrent, in_place=True, **options)
    assert results["state"] is problem.initial_state
    assert_close(results["output"], truth["output"], TOLERANCE[problem.v.dtype], "output")
    assert_close(results["state"], truth["state"], TOLERANCE[torch.float32], "state")


@each_kind
def test_one_step_and_its_gradients(backend, kind):
    problem = usual_problem(kind, 1, batch=2)
    check(problem, problem.recurrent, backend=backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{"time": 1}, {"time": 3}, {"boundaries": [0, 0, 1, 4]}], ids=str)
@each_kind
def test_in_place(backend, kind, options, dtype):
    assert_updates(usual_problem(kind, dtype=dtype, **options), backend=backend)


@pytest.mark.parametrize("sizes", [(1, 3), (96, 192), (256, 256)], ids=str)
@each_delta_rule
def test_smallest_and_largest_heads(backend, kind, sizes):
    assert_updates(random_problem((1, 1, 1, *sizes), kind=kind), backend=backend)


@pytest.mark.parametrize("gate", [None, "constant"])
def test_no_gate_and_a_constant_one(backend, gate):
    assert_updates(usual_problem("gated_delta", 1, gate=gate), backend=backend)


@uninterpreted
@each_kind
def test_hard_inputs_a_token_at_a_time(backend, kind):
    for change in hard_inputs(kind).values():
        problem = change(usual_problem(kind, 60))
        truth = problem.truth()
        assert_matches(decode(problem, 0, backend), {name: truth[name] for name in ("output", "state")}, torch.float32)


def tokens(problem, start, end):
    fields = {name: getattr(problem, name) for name in ("q", "k", "v", "g", "beta")}
    return replace(problem, **{name: x[:, start:end] for name, x in fields.items() if x is not None})


def decode(problem, prompt, backend):
    output, state = tokens(problem, 0, prompt).infer(backend=backend).values()
    steps = [
        tokens(problem, t, t + 1).infer(problem.recurrent, initial_state=state, in_place=True, backend=backend)[
            "output"
        ]
        for t in range(prompt, problem.q.shape[1])
    ]
    return {"output": torch.cat([output, *steps], 1), "state": state}


@each_kind
def test_steps_after_a_prompt_equal_one_chunked_pass(backend, kind):
    problem = usual_problem(kind, 12, batch=2)
    assert_matches(decode(problem, 9, backend), problem.infer(backend=backend), torch.float32)


@each_delta_rule
def test_compiles_in_place(backend, kind):
    torch.compiler.reset()
    problem = usual_problem(kind, 1)
    assert_updates(problem, torch.compile(problem.recurrent, fullgraph=True, backend="aot_eager"), backend=backend)


@each_delta_rule
def test_in_place_refuses_a_beta_that_needs_gradients(kind):
    problem = usual_problem(kind, 1)
    problem.beta.requires_grad_()
    with pytest.raises(ValueError, match="beta requires gradients"):
        problem.infer(problem.recurrent, in_place=True)


@pytest.mark.gpu
@each_kind
def test_replays_in_a_cuda_graph_with_the_card_full(kind):
    problem = usual_problem(kind, 1, torch.bfloat16, batch=256, sizes=(128, 128))
    assert_updates(problem)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tuple(problem.infer(problem.recurrent, in_place=True).values())
    for _ in range(2):
        problem.v.normal_()
        assert_updates(problem, lambda **_: graph.replay() or results)
