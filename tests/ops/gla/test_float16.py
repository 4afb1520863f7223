"""What passes between the kernels leaves float16's range long before the results do."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import TOLERANCE, assert_close
from tests.ops.recurrences import random_problem

LIMIT = TOLERANCE[torch.float16]
# The factors of q, k, v and d_output, and the results in float16 that still fit it.
SIZES = {
    "huge states": ((1e-4, 3e3, 3e3, 1e-4), ("output", "dq", "dk", "dv")),
    "huge scores": ((3e3, 3e3, 1e-5, 1e-5), ("output", "dv")),
    "tiny scores": ((1e-6, 1e-1, 1e4, 1e4), ("output", "dk", "dv")),
    "tiny states": ((1e4, 1e-6, 1e-1, 1e4), ("output", "dq", "dv")),
    "tiny gradients": ((1e-3, 1e3, 1e3, 1e-6), ("output", "dq")),
}


def float16_problem(shape=(1, 70, 1, 24, 40), steepness="mild"):
    """With float32 gates and an initial state of zeros, whose gradients can hold any size."""
    problem = random_problem(shape, torch.float16, steepness)
    return replace(problem, g=problem.g.float(), initial_state=problem.initial_state * 0, d_state=problem.d_state * 0)


@pytest.mark.parametrize("steepness", ["mild", "steep"])
@pytest.mark.parametrize("sizes", SIZES)
def test_range(sizes, steepness):
    problem, (factors, fitting) = float16_problem(steepness=steepness), SIZES[sizes]
    for x, factor in zip((problem.q, problem.k, problem.v, problem.d_output), factors, strict=True):
        x *= factor
    results, truth = problem.solve(backend="triton"), problem.truth()
    for name in (*fitting, "state", "dg", "dinitial_state"):
        assert_close(results[name], truth[name], LIMIT, name)


def test_gradients_that_have_all_but_decayed():
    problem = float16_problem()
    problem.g[:] = -50
    results, truth = problem.solve(backend="triton"), problem.truth()
    for name in ("dg", "dinitial_state"):
        assert_close(results[name].double() * 1e22, truth[name] * 1e22, LIMIT, name)


def test_tiles_and_channels_of_very_different_sizes():
    problem = float16_problem((1, 70, 1, 136, 72))
    keys, values = (torch.logspace(-x, x, size).to(problem.q) for x, size in ((2, 136), (1, 72)))
    problem = replace(problem, q=problem.q / keys, k=problem.k * keys, v=problem.v * values)
    problem.d_output /= values
    results, truth = problem.solve(backend="triton"), problem.truth()
    states = keys.double()[:, None] * values
    sizes = {"output": values, "state": states, "dq": keys, "dk": 1 / keys, "dv": 1 / values, "dg": 1}
    for name, size in (sizes | {"dinitial_state": 1 / states}).items():
        assert_close(results[name].double() / size, truth[name] / size, LIMIT, name)


def test_a_loss_scaler_sees_an_infinite_gradient():
    problem = float16_problem()
    problem.d_output[0, 69, 0, 0] = torch.inf
    results = problem.solve(backend="triton")
    assert not any(results[name][:, :64].isfinite().all() for name in ("dk", "dv", "dg"))
