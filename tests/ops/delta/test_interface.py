"""Errors, autocast, torch.compile and the registered ops."""

import pytest
import torch

from tests.helpers import DEVICE
from tests.ops.delta.support import both_forms, each_delta_rule, each_kind, usual_problem
from tests.ops.recurrences import assert_matches, assert_same_bits

zeros = torch.zeros
MISTAKES = [
    ({"q": zeros(16, 2, 24)}, ValueError, r"q has shape \[16, 2, 24\], expected \[batch, time, heads, key_size"),
    ({"k": zeros(1, 16, 4, 24)}, ValueError, "k has shape .* heads=2"),
    ({"v": zeros(1, 15, 4, 40)}, ValueError, "v has shape .* time=16"),
    ({"v": zeros(1, 16, 3, 40)}, ValueError, "v has 3 heads, expected a multiple of the 2 heads of q and k"),
    ({"v": zeros(1, 16, 1, 40)}, ValueError, "v has 1 heads, expected a multiple of the 2 heads"),
    ({"v": zeros(1, 16, 0, 40)}, ValueError, "v has 0 heads"),
    ({"v": zeros(1, 16, 4, 40).half()}, TypeError, "q, k and v have dtypes"),
    ({"g": zeros(1, 16, 2)}, ValueError, "g has shape .* heads=4"),
    ({"g": zeros(2)}, ValueError, "g has shape .*heads=4"),
    ({"g": zeros(())}, ValueError, r"g has shape \[\]"),
    ({"g": -0.5}, TypeError, "g must be a tensor, got float"),
    ({"initial_state": zeros(1, 2, 24, 40)}, ValueError, "initial_state has shape .* heads=4"),
    ({"initial_state": zeros(1, 4, 40, 24)}, ValueError, "initial_state has shape .* key_size=24, value_size=40"),
    ({"cu_seqlens": torch.tensor([0, 12, 8, 16]), "initial_state": None}, ValueError, "cu_seqlens falls from 12 to 8"),
    ({"cu_seqlens": torch.tensor([0, 8, 16])}, ValueError, "initial_state has shape .*sequences=2"),
    ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
]
DELTA_MISTAKES = [
    ({"beta": None}, TypeError, "beta must be a tensor, got None"),
    ({"beta": zeros(1, 16, 2)}, ValueError, "beta has shape .* heads=4"),
    ({"beta": zeros(1, 16, 4, 1)}, ValueError, "beta has shape"),
    ({"beta": zeros(1, 16, 4).long()}, TypeError, "beta has dtype torch.int64"),
    ({"beta": zeros(1, 16, 4, device="meta")}, ValueError, "beta is on meta, expected cpu"),
    ({"v": zeros(1, 16, 4, 513)}, ValueError, "v has head size 513, expected at most 512"),
    (dict.fromkeys("qk", zeros(1, 16, 2, 257)), ValueError, "q has head size 257, expected at most 256"),
    ({"use_qk_l2norm_in_kernel": "no"}, TypeError, "use_qk_l2norm_in_kernel is 'no'"),
]
OWN_MISTAKES = {
    "mamba2": [],
    "gated_delta": [*DELTA_MISTAKES, ({"g": zeros(1, 16, 4, 24)}, ValueError, r"g has shape \[1, 16, 4, 24\]")],
    "kda": [
        *DELTA_MISTAKES,
        ({"g": None}, TypeError, "g must be a tensor, got None"),
        ({"g": zeros(1, 16, 4)}, ValueError, "g has shape .* key_size=24"),
        ({"g": zeros(1, 16, 4, 1)}, ValueError, "g has shape .* key_size=24"),
    ],
}
OP_NAMES = {"gated_delta": "gated_delta_rule", "kda": "kda", "mamba2": "scalar_gla"}


@both_forms
@each_kind
def test_bad_arguments_are_named(kind, form):
    problem = usual_problem(kind, 16).map(torch.Tensor.cpu)
    problem.infer(getattr(problem, form))  # its plan must not let the next calls through
    for change, error, message in MISTAKES + OWN_MISTAKES[kind]:
        with pytest.raises(error, match=message):
            problem.infer(getattr(problem, form), **change)


@both_forms
@each_delta_rule
def test_positional_arguments_are_in_flas_order(kind, form):
    p = usual_problem(kind, 5)
    p.scale, op = 0.3, getattr(p, form)
    output, state = op(p.q, p.k, p.v, p.g, p.beta, 0.3, p.initial_state, True, True)
    assert_same_bits({"output": output, "state": state}, p.infer(op))
    assert op(p.q, p.k, p.v, p.g, p.beta, backend="torch")[1] is None


@each_delta_rule
def test_autocast_sets_the_dtype_but_not_the_accumulators(kind):
    problem = usual_problem(kind).map(lambda x: x.bfloat16().float())
    with torch.autocast(DEVICE, torch.bfloat16):
        results = problem.infer()
        inside = problem.solve()
    outside = problem.solve(torch.autocast(DEVICE, torch.bfloat16)(problem.chunked))
    assert (results["output"].dtype, results["state"].dtype) == (torch.bfloat16, torch.float32)
    assert_matches(outside, problem.truth(), torch.bfloat16, problem.tolerances)
    assert_same_bits(outside, inside)


@pytest.mark.parametrize(
    ("kind", "packed", "backend"),
    [
        *((kind, packed, "torch") for kind, packed in [("gated_delta", False), ("kda", True), ("mamba2", True)]),
        ("gated_delta", True, "triton"),
        *(pytest.param(kind, False, "triton", marks=pytest.mark.gpu) for kind in OP_NAMES),
    ],
)
def test_compiled_equals_eager_at_changing_lengths(kind, packed, backend):
    torch.compiler.reset()
    problems = [usual_problem(kind, time, boundaries=[0, 3, time] if packed else None) for time in (70, 131, 200)]
    compiled = torch.compile(
        problems[0].chunked, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    for index, problem in enumerate(problems):
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_same_bits(problem.solve(compiled, backend=backend), problem.solve(backend=backend))


def registered_arguments(problem, backend):
    g = problem.g if problem.g.ndim == 4 else problem.g[..., None].detach().requires_grad_(problem.g.requires_grad)
    tensors = problem.q, problem.k, problem.v, g, problem.beta, problem.initial_state
    return *tensors, None, 0.5, problem.normalize, backend, True


@pytest.mark.parametrize("form", ["chunk", "recurrent"])
@each_kind
def test_registration(backend, kind, form):
    problem = usual_problem(kind, 3, torch.float16).map(torch.Tensor.requires_grad_)
    op = getattr(torch.ops.fla_layers, f"{form}_{OP_NAMES[kind]}")
    # Tracing is slow, and the same for both forms.
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    checks += ["test_aot_dispatch_dynamic"] * (form == "chunk")
    torch.library.opcheck(op, (*registered_arguments(problem, backend), form == "chunk"), test_utils=checks)


@each_kind
def test_registration_in_place(kind):
    op = getattr(torch.ops.fla_layers, f"recurrent_{OP_NAMES[kind]}_in_place")
    arguments = *registered_arguments(usual_problem(kind, 1), "auto"), False
    torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
