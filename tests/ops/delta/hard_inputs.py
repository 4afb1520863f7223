"""Inputs on which chunked recurrences lose digits or overflow. Each function makes one from a random problem."""

from dataclasses import replace

import torch

from tests.ops.recurrences import DELTA_RULES

CLIFFS = (-1e4, -1e37, -torch.inf)


def identical_keys(problem):
    return replace(problem, k=problem.k[:, :1].expand_as(problem.k).contiguous(), ill_conditioned=True)


def near_identical_keys(problem):
    return replace(problem, k=problem.k[:, :1] + problem.k / 32, ill_conditioned=True)


def zero_keys(problem):
    return replace(problem, k=problem.k * (torch.rand_like(problem.k[..., :1]) > 0.3))


def beta_of_0_and_2(problem):
    """A beta of 2 reflects the state, so no rounding error ever fades."""
    return replace(problem, beta=2 * problem.beta.round(), ill_conditioned=True)


def no_decay(problem):
    return replace(problem, g=torch.zeros_like(problem.g))


def cliffs(problem):
    """Every 23rd token forgets everything. A difference of two cumsums would lose the mild gates that follow."""
    g = -torch.rand_like(problem.g) / 16
    for index, cliff in enumerate(CLIFFS):
        g[:, 5 + 23 * index :: 23 * len(CLIFFS)] = cliff
    return replace(problem, g=g)


def cliffs_in_single_channels(problem):
    g = -torch.rand_like(problem.g) / 16
    for cliff in CLIFFS:
        g[torch.rand_like(g) < 0.003] = cliff
    return replace(problem, g=g)


def gates_bounded_at_5(problem):
    """The steepest heads stay at the bound for whole chunks."""
    return replace(problem, g=(8 * problem.g).clamp(min=-5))


def hard_inputs(kind):
    changes = [zero_keys, no_decay, cliffs]
    changes += [identical_keys, near_identical_keys, beta_of_0_and_2] * (kind in DELTA_RULES)
    changes += [cliffs_in_single_channels, gates_bounded_at_5] * (kind == "kda")
    return {change.__name__.replace("_", " "): change for change in changes}
