"""Random GLA problems, and their comparison with the float64 recurrence."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from fla_layers.ops import chunk_gla
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.oracles import gla_recurrence

STEEPNESS = {"mild": 1 / 16, "middling": 1, "steep": 4}
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu, id="bfloat16")  # the interpreter cannot do it
DTYPES = [pytest.param(torch.float32, id="float32"), pytest.param(torch.float16, id="float16"), BFLOAT16]
PER_TOKEN = ("output", "dq", "dk", "dv", "dg")


@dataclass
class Problem:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor | None
    initial_state: torch.Tensor | None
    d_output: torch.Tensor
    d_state: torch.Tensor | None
    cu_seqlens: torch.Tensor | None = None
    scale: float | None = None

    def solve(self, op=chunk_gla, **options):
        """The results and all gradients, by name."""
        leaves = {name: getattr(self, name) for name in ("q", "k", "v", "g", "initial_state")}
        leaves = {name: x if x is None else x.detach().requires_grad_() for name, x in leaves.items()}
        output, state = op(
            **leaves,
            scale=self.scale,
            output_final_state=self.d_state is not None,
            cu_seqlens=self.cu_seqlens,
            **options,
        )
        results, seeds = {"output": output}, [self.d_output]
        if self.d_state is not None:
            results["state"] = state
            seeds.append(self.d_state)
        leaves = {f"d{name}": x for name, x in leaves.items() if x is not None}
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), seeds)
        return {name: x.detach() for name, x in results.items()} | dict(zip(leaves, gradients, strict=True))

    def map(self, change):
        tensors = {name: x for name, x in vars(self).items() if torch.is_tensor(x) and x.is_floating_point()}
        return replace(self, **{name: change(x) for name, x in tensors.items()})

    def truth(self):
        def oracle(output_final_state, **arguments):
            return gla_recurrence(**arguments)

        return self.map(torch.Tensor.double).solve(oracle)


def random_problem(
    shape=(2, 70, 2, 24, 40), dtype=torch.float32, steepness="mild", gate="channel", states=True, boundaries=None
):
    batch, time, heads, key_size, value_size = shape
    if boundaries is not None:
        batch, time = 1, boundaries[-1]

    def tokens(*size):
        return torch.randn(batch, time, heads, *size, device=DEVICE, dtype=dtype)

    def state():
        sequences = batch if boundaries is None else len(boundaries) - 1
        size = (sequences, heads, key_size, value_size)
        return torch.randn(size, device=DEVICE, dtype=torch.promote_types(dtype, torch.float32)) if states else None

    g = F.logsigmoid(tokens(key_size) if gate == "channel" else tokens()) * STEEPNESS[steepness] if gate else None
    cu_seqlens = None if boundaries is None else torch.tensor(boundaries, device=DEVICE)
    return Problem(
        tokens(key_size), tokens(key_size), tokens(value_size), g, state(), tokens(value_size), state(), cu_seqlens
    )


def assert_matches(results, truth, dtype):
    assert results.keys() == truth.keys()
    for name, expected in truth.items():
        assert_close(results[name], expected, TOLERANCE[dtype], name)


def assert_every_chunk_matches(results, truth, dtype):
    """One wrong tile hides in the error of a large tensor, so each 64 tokens of each head are judged alone too."""
    assert_matches(results, truth, dtype)
    for name in PER_TOKEN:
        expected = truth[name][:, : truth[name].shape[1] // 64 * 64].unflatten(1, (-1, 64))
        actual = results[name][:, : expected.shape[1] * 64].unflatten(1, (-1, 64))
        worst = ((actual - expected).norm(dim=(2, 4)) / expected.norm(dim=(2, 4))).max().item()
        assert worst < 2 * TOLERANCE[dtype], f"{name}: relative error {worst:.2e} in the worst chunk"


def assert_same_bits(first, second):
    for name, x in first.items():
        assert torch.equal(x, second[name]), name


def check(problem, op=chunk_gla, **options):
    results = problem.solve(op, **options)
    assert results["output"].dtype == problem.v.dtype
    assert_matches(results, problem.truth(), problem.v.dtype)
    return results
