"""Slices of a sequence on several ranks, against the float64 recurrence on the whole of it."""

from dataclasses import replace
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch

from fla_layers.ops.delta import delta_rule_across_ranks
from fla_layers.ops.gla import gla_across_ranks
from fla_layers.ops.recurrence import across_ranks
from tests.ops.delta.hard_inputs import cliffs
from tests.ops.delta.support import KINDS, each_kind, usual_problem
from tests.ops.recurrences import BFLOAT16, assert_matches


def solve_slice(group, problem, lengths, backend):
    start, end = list(pairwise([0, *accumulate(lengths)]))[group.rank()]
    part = problem.map(lambda x: x if x.ndim == 1 else x[:, start:end])
    if problem.cu_seqlens is not None:
        starts = [token - start for token in problem.cu_seqlens[1:-1].tolist() if start <= token < end]
        part = replace(part, cu_seqlens=problem.cu_seqlens.new_tensor([0, *starts, end - start]))

    def op(q, k, v, g, cu_seqlens, beta=None, **_):
        if beta is None:
            return gla_across_ranks(q, k, v, g, cu_seqlens, group, backend), None
        return delta_rule_across_ranks(q, k, v, g, beta, cu_seqlens, group, backend), None

    return part.solve(op)


def check_slices(pool, problem, lengths, backend="torch", truth=None):
    parts = pool.run(len(lengths), solve_slice, problem, lengths, backend)
    by_name = {name: [part[name] for part in parts] for name in parts[0]}
    results = {name: sum(x) if x[0].ndim == 1 else torch.cat(x, 1) for name, x in by_name.items()}
    assert_matches(results, truth or problem.truth(), problem.v.dtype, problem.tolerances)


@pytest.mark.parametrize("lengths", [[90], [70, 20], [3, 0, 1, 86], [0, 30, 60, 0]], ids=str)
@pytest.mark.parametrize("boundaries", [None, [0, 90], [0, 2, 90], [0, 3, 3, 30, 70, 75, 90]], ids=str)
@each_kind
def test_slices_equal_the_whole(pool, kind, boundaries, lengths):
    check_slices(pool, usual_problem(kind, 90, torch.float64, batch=2, states=False, boundaries=boundaries), lengths)


@pytest.mark.parametrize("gate", [None, "constant"])
@pytest.mark.parametrize("kind", ["gated_delta", "mamba2"])
def test_no_gate_and_a_constant_one(pool, kind, gate):
    check_slices(pool, usual_problem(kind, 30, torch.float64, states=False, gate=gate), [9, 12, 9])


@each_kind
def test_no_state_gets_past_a_cliff(pool, kind):
    check_slices(pool, cliffs(usual_problem(kind, 60, torch.float64, states=False)), [7, 10, 37, 6])


def bytes_gathered(group, *arguments):
    with mock.patch.object(across_ranks, "all_gather", wraps=across_ranks.all_gather) as gather:
        solve_slice(group, *arguments)
    return [call.args[0].nbytes for call in gather.call_args_list]


@each_kind
def test_traffic_is_one_state_each_way_and_a_transition(pool, kind):
    column = 4 * 2 * 4 * 24  # float32, B, HV, K
    expected = [column * (40 + (1 if kind == "mamba2" else 24)), column * 40]
    problem = usual_problem(kind, 80, batch=2, states=False)
    assert pool.run(2, bytes_gathered, problem, [10, 70], "torch") == [expected] * 2


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
@pytest.mark.parametrize(("kind", "boundaries"), [*((kind, None) for kind in KINDS), ("gated_delta", [0, 2, 78, 80])])
@pytest.mark.slow_if(lambda kind, boundaries: kind == "gated_delta" and boundaries is None)
def test_the_kernels_give_the_same(pool, kind, boundaries, dtype):
    check_slices(pool, usual_problem(kind, 80, dtype, states=False, boundaries=boundaries), [5, 70, 5], "triton")


@pytest.mark.gpu
@each_kind
def test_slices_that_are_split_again(pool, kind):
    problem = usual_problem(kind, 7500, states=False)
    check_slices(pool, problem, [2300, 2700, 2500], "triton", problem.map(torch.Tensor.double).solve(backend="torch"))
