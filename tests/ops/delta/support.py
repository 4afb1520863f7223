"""One shape for most tests, since a GPU compiles every kernel again for each."""

import pytest
import torch

from tests.ops.recurrences import DELTA_RULES, random_problem

KINDS = (*DELTA_RULES, "mamba2")
each_kind = pytest.mark.parametrize("kind", KINDS)
each_delta_rule = pytest.mark.parametrize("kind", DELTA_RULES)
both_forms = pytest.mark.parametrize("form", ["chunked", "recurrent"])
# For sweeps that the interpreter has no time for.
uninterpreted = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])


def usual_problem(kind, time=70, dtype=torch.float32, *, batch=1, sizes=(24, 40), **options):
    """Four value heads on two of q and k."""
    return random_problem((batch, time, 2, *sizes), dtype, kind=kind, group=2, **options)
