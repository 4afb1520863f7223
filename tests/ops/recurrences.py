"""Random problems for every recurrence, and their comparison with its float64 definition."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from fla_layers import ops
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.oracles import delta_recurrence

# The chunked and the recurrent op of each kind.
KINDS = {
    "gla": (ops.chunk_gla, ops.fused_recurrent_gla),
    "mamba2": (ops.chunk_gla, ops.fused_recurrent_gla),
    "gated_delta": (ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule),
    "kda": (ops.chunk_kda, ops.fused_recurrent_kda),
}
DELTA_RULES = ("gated_delta", "kda")
# A delta rule rounds its inverse and its errors to bfloat16 as well, and similar keys amplify that.
DELTA_TOLERANCE = TOLERANCE | {torch.bfloat16: 1e-2}
ILL_CONDITIONED_TOLERANCE = TOLERANCE | {torch.bfloat16: 3e-2}

STEEPNESS = {"mild": 1 / 16, "middling": 1, "steep": 4}
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu, id="bfloat16")  # the interpreter cannot do it
DTYPES = [pytest.param(torch.float32, id="float32"), pytest.param(torch.float16, id="float16"), BFLOAT16]
PER_TOKEN = ("output", "dq", "dk", "dv", "dg", "dbeta")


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
    beta: torch.Tensor | None = None
    normalize: bool = False
    kind: str = "gla"
    ill_conditioned: bool = False

    @property
    def chunked(self):
        return KINDS[self.kind][0]

    @property
    def recurrent(self):
        return KINDS[self.kind][1]

    @property
    def tolerances(self):
        if self.beta is None:
            return TOLERANCE
        return ILL_CONDITIONED_TOLERANCE if self.ill_conditioned else DELTA_TOLERANCE

    def arguments(self):
        """All that its ops take, by name."""
        names = "q", "k", "v", "g", "initial_state", "scale", "cu_seqlens"
        delta = {} if self.beta is None else {"beta": self.beta, "use_qk_l2norm_in_kernel": self.normalize}
        return {name: getattr(self, name) for name in names} | delta | {"output_final_state": self.d_state is not None}

    def infer(self, op=None, **options):
        """The results by name, without gradients. The default op is the chunked one."""
        results = (op or self.chunked)(**self.arguments() | options)
        return dict(zip(("output", "state")[: 1 + (self.d_state is not None)], results, strict=False))

    def solve(self, op=None, **options):
        """The results and all gradients, by name."""
        inputs = {name: getattr(self, name) for name in ("q", "k", "v", "g", "beta", "initial_state")}
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
        results = replace(self, **leaves).infer(op, **options)
        seeds = [self.d_output, self.d_state][: len(results)]
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), seeds)
        gradients = {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        return {name: x.detach() for name, x in results.items()} | gradients

    def map(self, change):
        tensors = {name: x for name, x in vars(self).items() if torch.is_tensor(x) and x.is_floating_point()}
        return replace(self, **{name: change(x) for name, x in tensors.items()})

    def truth(self):
        def oracle(output_final_state, beta=None, **arguments):
            return delta_recurrence(beta=beta, **arguments)

        return self.map(torch.Tensor.double).solve(oracle)


def random_problem(
    shape=(2, 70, 2, 24, 40), dtype=torch.float32, steepness=None, gate="usual", states=True, boundaries=None, *,
    kind="gla", group=1, normalize=True,
):  # fmt: skip
    """`shape` is B, T, H, K, V, and there are `group` value heads for each of those H.

    `gate` is "channel", "head", "constant" or None. `steepness` is one of STEEPNESS, for gates in `dtype`, or else
    "trained": float32 gates with rates from 0.001 in the first head to 10 in the last, the default but for "gla".
    """
    batch, time, key_heads, key_size, value_size = shape
    heads, wide = key_heads * group, torch.promote_types(dtype, torch.float32)
    steepness = steepness or ("mild" if kind == "gla" else "trained")
    gate = ("channel" if kind in ("gla", "kda") else "head") if gate == "usual" else gate
    if boundaries is not None:
        batch, time = 1, boundaries[-1]

    def tokens(*size, dtype=dtype):
        return torch.randn(batch, time, *size, device=DEVICE, dtype=dtype)

    def state():
        sequences = batch if boundaries is None else len(boundaries) - 1
        return torch.randn(sequences, heads, key_size, value_size, device=DEVICE, dtype=wide) if states else None

    def gates(*size):
        if steepness != "trained":
            return F.logsigmoid(tokens(heads, *size)) * STEEPNESS[steepness]
        return -F.softplus(tokens(heads, *size, dtype=wide)) * rates.view(heads, *[1] * len(size))

    rates = torch.logspace(-3, 1, heads, device=DEVICE, dtype=wide)
    g = gate and {"channel": lambda: gates(key_size), "head": gates, "constant": rates.neg}[gate]()
    cu_seqlens = None if boundaries is None else torch.tensor(boundaries, device=DEVICE)
    q, k, v = tokens(key_heads, key_size), tokens(key_heads, key_size), tokens(heads, value_size)
    problem = Problem(q, k, v, g, state(), tokens(heads, value_size), state(), cu_seqlens, kind=kind)
    if kind in DELTA_RULES:
        problem.beta, problem.normalize = tokens(heads).sigmoid(), normalize
        if not normalize:  # longer keys make the state grow without bound
            problem.k = F.normalize(k, dim=3) * (0.5 + tokens(key_heads, 1).sigmoid())
    return problem


def assert_matches(results, truth, dtype, tolerances=TOLERANCE):
    assert results.keys() == truth.keys()
    for name, expected in truth.items():
        assert_close(results[name], expected, tolerances[dtype], name)


def assert_every_chunk_matches(results, truth, dtype, tolerances=TOLERANCE):
    """One wrong tile hides in the error of a large tensor, so each 64 tokens of each head are judged alone too."""

    def norms(x):
        return x[:, : x.shape[1] // 64 * 64].reshape(len(x), x.shape[1] // 64, 64, x.shape[2], -1).norm(dim=(2, 4))

    assert_matches(results, truth, dtype, tolerances)
    for name, expected in truth.items():
        if name in PER_TOKEN and expected.ndim > 1:
            worst = (norms(results[name] - expected) / norms(expected)).max().item()
            assert worst < 2 * tolerances[dtype], f"{name}: relative error {worst:.2e} in the worst chunk"


def assert_same_bits(first, second):
    for name, x in first.items():
        assert torch.equal(x, second[name]), name


def check(problem, op=None, **options):
    results = problem.solve(op, **options)
    assert results["output"].dtype == problem.v.dtype
    assert_matches(results, problem.truth(), problem.v.dtype, problem.tolerances)
    return results
