"""Slices of a fused projection are read where they lie, and any other strides are copied."""

from dataclasses import replace

import pytest
import torch

from tests.ops.delta.support import KINDS, each_delta_rule, usual_problem
from tests.ops.recurrences import assert_same_bits

every_kind = pytest.mark.parametrize("kind", [*KINDS, "gla"])


def side_by_side(problem):
    """All heads of q, then of k, then of v, and NaN around them."""
    parts = [x.flatten(2) for x in (problem.q, problem.k, problem.v)]
    gap = torch.full_like(parts[0][..., :8], torch.nan)
    _, *parts, _ = torch.cat([gap, *parts, gap], 2).split([8, *(x.shape[2] for x in parts), 8], 2)
    return replace(problem, **{name: x.view_as(getattr(problem, name)) for name, x in zip("qkv", parts, strict=True)})


def head_by_head(problem):
    """Each head of q beside that of k, and each of v beside NaN."""
    q, k = torch.cat([problem.q, problem.k], 3).chunk(2, 3)
    return replace(problem, q=q, k=k, v=torch.cat([problem.v * torch.nan, problem.v], 3).chunk(2, 3)[1])


def heads_first(problem):
    return problem.map(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))


def solve_counting_copies(problem, form):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = problem.solve(getattr(problem, form), backend="triton")
    return results, sum(event.name == "aten::clone" for event in profile.events())


@pytest.mark.parametrize("sliced", [side_by_side, head_by_head])
@pytest.mark.parametrize(("form", "time"), [("chunked", 70), ("recurrent", 1)])
@every_kind
def test_the_pytorch_path_gives_the_same_bits(kind, form, time, sliced):
    problem = usual_problem(kind, time, batch=2)
    assert_same_bits(*(each.solve(getattr(problem, form), backend="torch") for each in (problem, sliced(problem))))


@every_kind
def test_kernels_give_the_same_bits_without_a_copy(kind):
    problem = usual_problem(kind, 5, batch=2)
    expected, usual_copies = solve_counting_copies(problem, "chunked")
    results, copies = solve_counting_copies((head_by_head if kind == "kda" else side_by_side)(problem), "chunked")
    assert_same_bits(expected, results)
    assert copies == usual_copies


@pytest.mark.parametrize("sliced", [side_by_side, head_by_head])
@each_delta_rule
def test_a_step_gives_the_same_bits_without_a_copy(monkeypatch, kind, sliced):
    problem = usual_problem(kind, 1, batch=2)
    expected, problem = problem.infer(problem.recurrent, backend="triton"), sliced(problem)
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda _: pytest.fail("copied"))
    assert_same_bits(expected, problem.infer(problem.recurrent, backend="triton"))


def test_other_strides_are_copied():
    problem = usual_problem("gated_delta", 5, batch=2)
    (expected, usual_copies), (results, copies) = (
        solve_counting_copies(x, "chunked") for x in (problem, heads_first(problem))
    )
    assert_same_bits(expected, results)
    assert copies > usual_copies


@pytest.mark.gpu
@every_kind
def test_slices_at_the_usual_head_size_in_bfloat16(kind):
    problem = usual_problem(kind, 200, torch.bfloat16, batch=2, sizes=(128, 128))
    assert_same_bits(problem.solve(), side_by_side(problem).solve())
