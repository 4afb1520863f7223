"""What `define_op` promises, on a small op of its own and on every real one."""

import cProfile
import gc
import io
import pstats
import weakref
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from fla_layers.ops import chunk_gla, swiglu
from fla_layers.runtime import checks, op
from fla_layers.runtime.backend import Backend, follow_autocast
from tests.helpers import DEVICE, assert_close
from tests.ops.calls import IN_PLACE, NAMES, bound, calls


class Term(NamedTuple):
    x: Tensor
    factor: Tensor | None
    power: int
    negative: bool


class Sum(NamedTuple):
    start: Tensor
    terms: list[Term]
    scale: float | None = None
    backend: Backend = "auto"


steps = Counter()


def expression(inputs):
    total = inputs.start
    for x, factor, power, negative in inputs.terms:
        total = total + (-1 if negative else 1) * (1 if factor is None else factor) * x**power
    return total * (1 if inputs.scale is None else inputs.scale)


def check(inputs):
    if not torch.compiler.is_compiling():
        steps["check"] += 1
    checks.check_dtype("start", inputs.start)
    checks.checked_scale(inputs.scale, 1)


def plan(inputs):
    steps["plan"] += 1
    return lambda inputs: (expression(inputs), None)


def fake(inputs: Sum) -> tuple[Tensor, Tensor | None]:
    return torch.empty_like(inputs.start), None


def backward(inputs, d_total, _):
    d = d_total * (1 if inputs.scale is None else inputs.scale)
    signed = [(-d if term.negative else d, *term[:3]) for term in inputs.terms]
    return d, [(d * (1 if f is None else f) * p * x ** (p - 1), d * x**p) for d, x, f, p in signed]


def cast(inputs):
    return inputs._replace(start=follow_autocast(inputs.start))


total = op.define_op("test_sum", check=check, cast=cast, plan=plan, fake=fake, backward=backward)


class Module(torch.nn.Module):
    def __init__(self, function=lambda inputs: total(inputs)[0]):
        super().__init__()
        self.function = function

    def forward(self, a, b, c):
        unweighted = self.function(Sum(a, [Term(b, None, 2, False), Term(c, None, 1, True)]))
        return self.function(Sum(unweighted, [Term(b, None, 2, True), Term(c, a, 3, False)], 0.5))


def simple(x, scale=None):
    return total(Sum(x, [Term(x, None, 1, False)], scale))[0]


def exported(*inputs):
    lengths = [{0: torch.export.Dim("length")}] * 3
    torch.export.save(torch.export.export(Module(), inputs, dynamic_shapes=lengths), file := io.BytesIO())
    return torch.export.load(file).module()


@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_nested_inputs_get_their_own_gradients(way):
    module = exported(*torch.randn(3, 4, device=DEVICE).clone().unbind()) if way == "exported" else Module()
    if way == "compiled":
        backend = "inductor" if DEVICE == "cuda" else "aot_eager"
        module = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    inputs = [torch.randn(5, device=DEVICE, requires_grad=True) for _ in range(3)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = module(*inputs), Module(expression)(*exact)
    assert_close(found, expected, 1e-5)
    for pair in zip(torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(expected.sum(), exact), strict=True):
        assert_close(*pair, 1e-5)


def test_a_layout_is_checked_and_planned_once():
    steps.clear()
    for _ in range(3):
        x = torch.randn(4, 4, device=DEVICE)
        assert torch.equal(simple(x), 2 * x)
    assert steps == {"check": 1, "plan": 1}
    misaligned = torch.randn(17, device=DEVICE)[1:].view(4, 4)
    for count, other in enumerate([x[:3], x.T, x.double(), misaligned, x.clone().requires_grad_()], 2):
        simple(other)
        assert steps == {"check": count, "plan": count}


def test_a_mode_has_plans_of_its_own():
    x = torch.randn(4, device=DEVICE, requires_grad=True)
    for _ in range(2):
        assert simple(x).requires_grad and simple(x).dtype == torch.float32
        with torch.no_grad():
            assert not simple(x).requires_grad
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(DEVICE, dtype):
                assert total(Sum(x, [Term(x.to(dtype), None, 1, False)]))[0].dtype == dtype


@pytest.mark.parametrize("wrong", [True, {}, torch.ones(())], ids=str)
def test_a_good_call_lets_no_bad_one_through(wrong):
    simple(x := torch.randn(4, device=DEVICE), 1)
    with pytest.raises(TypeError, match="scale must be a number"):
        simple(x, wrong)


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(checks, "MOST_REMEMBERED", 8)
    for length in range(1, 30):
        simple(torch.ones(length, device=DEVICE))
    assert 0 < max(map(len, op._all_plans)) <= 8


@pytest.mark.parametrize("name", NAMES)
def test_plans_keep_no_tensor_and_serve_new_values(name, backend):
    def run():
        torch.manual_seed(1)
        function, inputs = bound(call := calls()[name], backend)
        inputs = [x.clone().requires_grad_(name not in IN_PLACE) for x in inputs]
        results = function(*inputs)
        roots = [x for x in results if x.requires_grad]
        gradients = torch.autograd.grad(roots, inputs, [x.detach() for x in roots], allow_unused=True) if roots else ()
        found = [x for x in (*results, *gradients) if x is not None]
        return [x.detach().clone() for x in found], [weakref.ref(x) for x in (*call[1].values(), *inputs, *found)]

    first, references = run()
    gc.collect()
    assert not any(reference() is not None for reference in references)
    torch.testing.assert_close(run()[0], first, equal_nan=True)


@pytest.mark.parametrize(
    "function", [lambda x, **how: chunk_gla(x, x, x, None, **how)[0], lambda x, **how: swiglu(x, x, **how)]
)
def test_a_lazy_zero_gradient_is_read_as_zeros(function):
    x = torch.randn(1, 3, 1, 4, device=DEVICE, requires_grad=True)
    assert not torch.autograd.grad(function(x, backend="triton").sgn().sum(), x)[0].any()


@pytest.mark.parametrize("special", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape, device=x.device)])
def test_a_lazy_tensor_does_not_take_the_plan_of_an_ordinary_one(special):
    x = torch.randn(1, 3, 1, 4, device=DEVICE)
    for function in (lambda v: chunk_gla(x, x, v, None, backend="triton")[0], lambda v: swiglu(x, v, backend="triton")):
        function(x)
        assert_close(function(special(x)), function(special(x).clone()).double(), 1e-5)


@pytest.mark.gpu
def test_a_bound_launch_skips_tritons_python_unless_a_profiler_listens():
    from triton import knobs

    x, seen = torch.randn(8, device=DEVICE), []
    expected = swiglu(x, x)
    (profile := cProfile.Profile()).runcall(swiglu, x, x)
    assert not [file for file, _, _ in pstats.Stats(profile).stats if "/triton/" in file]
    knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        assert torch.equal(swiglu(x, x), expected) and len(seen) == 1
    finally:
        knobs.runtime.launch_enter_hook.remove(seen.append)
