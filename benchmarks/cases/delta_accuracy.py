"""Our bfloat16 errors and fla's, against the float64 recurrence on the same inputs. The inputs are the tests'."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from benchmarks.case import Case
from benchmarks.cases import delta
from benchmarks.cases.delta_peer import SAFE_GATE, fla_op
from benchmarks.runner import Runner, Suite
from tests.helpers import relative_error
from tests.ops.delta.hard_inputs import gates_bounded_at_5, hard_inputs
from tests.ops.recurrences import Problem, random_problem

LENGTH = 512


@dataclass(frozen=True)
class AccuracyCase(Case):
    """Its name is a workload, whose heads it takes so that fla's winners apply. Its work names the input."""

    def problem(self) -> Problem:
        kind, (_, _, key_heads, heads, key_size, value_size), _ = delta.WORKLOADS[self.name]
        shape = 1, LENGTH, key_heads, key_size, value_size
        problem = random_problem(shape, delta.DTYPE, kind=kind, group=heads // key_heads)
        return problem if self.work == "ordinary" else hard_inputs(kind)[self.work](problem)

    def by_fla(self, problem: Problem) -> tuple[dict[str, Tensor], str]:
        """As much as fla gives, and why it gives no more."""
        options = SAFE_GATE if hard_inputs(problem.kind).get(self.work) is gates_bounded_at_5 else {}
        refusal = ""
        for solve in (problem.solve, problem.infer):
            try:
                return solve(fla_op(problem.kind), **options), refusal
            except (AssertionError, RuntimeError, ValueError) as error:
                refusal = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        return {}, refusal


def errors(results: dict[str, Tensor], truth: dict[str, Tensor]) -> dict[str, float | None]:
    """None stands for NaN and infinity, which JSON lacks."""
    found = {name: relative_error(x, truth[name]) for name, x in results.items()}
    return {name: error if math.isfinite(error) else None for name, error in found.items()}


def measure(runner: Runner, cases: Sequence[AccuracyCase]) -> None:
    for case in cases:
        with runner.case(case) as result:
            problem = case.problem()
            truth = problem.truth()
            result["errors"] = errors(problem.solve(), truth)
            if runner.with_peer:
                results, result["refusal"] = case.by_fla(problem)
                result["peer_errors"] = errors(results, truth)


def warm(case: Any, side: str) -> None:
    problem = case.problem()
    problem.solve() if side == "ours" else case.by_fla(problem)


CASES = [
    AccuracyCase(
        name, work, tuned_as=f"{name} accuracy", tuned_like=(name,), family=f"{name} accuracy", warms_peer=True
    )
    for name in ("gdn", "mamba", "kda")
    for work in ("ordinary", *hard_inputs(delta.WORKLOADS[name].kind))
]
SUITES = {"delta-accuracy": Suite(CASES, measure, warm, "fla")}
