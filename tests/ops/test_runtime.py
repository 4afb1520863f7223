"""What `define_op` promises, on a small op of its own and on every real one."""

import cProfile
import gc
import io
import pstats
import weakref
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fla_layers.ops import chunk_gla, gated_rms_norm, log_decay, swiglu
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

    with torch.autograd.set_multithreading_enabled(False):  # a GPU's thread lets go of its last task only later
        first, references = run()
    if any(reference() is not None for reference in references):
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


@pytest.mark.parametrize("name", ["normalizer", "clamp_min", "head_size"])
def test_a_tensor_is_refused_where_a_plan_would_keep_its_value(name, backend):
    function = partial(gated_rms_norm, gate=None) if name == "head_size" else log_decay
    x = torch.randn(4, device=DEVICE)
    with pytest.raises(TypeError, match=f"{name} is a tensor, expected a number"):
        function(x, **{name: torch.tensor(2)}, backend=backend)
    assert torch.equal(*[function(x, **{name: two}, backend=backend) for two in (np.int64(2), 2)])


def gated_product(x, weight):
    return swiglu(x, x, weight, backend="triton")


def leaves():
    return [torch.randn(3, 4, device=DEVICE, requires_grad=True) for _ in range(2)]


def assert_product_gradients(x, weight, tolerance):
    exact = [t.detach().double().requires_grad_() for t in (x, weight)]
    F.linear(F.silu(exact[0]) * exact[0], exact[1]).square().sum().backward()
    assert_close(x.grad, exact[0].grad, tolerance)
    assert_close(weight.grad, exact[1].grad, tolerance)


def test_a_call_without_gradients_leaves_autocasts_cache_as_torch_does():
    def learns_after(function):
        x, weight = leaves()
        with torch.autocast(DEVICE, torch.float16):
            with torch.no_grad():
                function(x, weight)
            return F.linear(x.detach(), weight).requires_grad

    assert learns_after(gated_product) == learns_after(F.linear)


def test_selective_checkpointing_sees_the_same_casts_with_a_new_plan_and_an_old_one():
    x, weight = leaves()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])
    with torch.autocast(DEVICE, torch.float16):
        squares = checkpoint(
            lambda: gated_product(x, weight).float().square(), use_reentrant=False, context_fn=contexts
        )
    squares.sum().backward()
    assert_product_gradients(x, weight, 5e-3)


def test_compiled_autograd_trains_a_matrix_that_a_hook_has_detached():
    x, weight = leaves()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.clone):
        loss = gated_product(x, weight).square().sum()
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_product_gradients(x, weight, 1e-5)


def test_after_an_error_dynamo_compiles_nothing_inside_an_op():
    x, graphs = torch.randn(1, 3, 1, 4, device=DEVICE), []
    function = torch.compile(
        lambda k: chunk_gla(x, k, x, None, backend="torch")[0], backend=lambda graph, _: graphs.append(graph) or graph
    )
    try:
        with pytest.raises(ValueError, match="k has shape"):
            function(x[:, :2])
        assert torch.equal(function(x), chunk_gla(x, x, x, None, backend="torch")[0])
    finally:
        torch.compiler.reset()  # or it would skip `chunk_gla` from now on
    assert not [node for graph in graphs for node in graph.graph.nodes if "matmul" in node.name]


def test_no_kernel_runs_where_only_torchs_ops_are_recorded():
    x, weight = leaves()
    y = gated_product(x, weight)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert gated_product(x, weight).shape == y.shape
    with pytest.raises(NotImplementedError, match="activation_backward cannot be traced without its forward pass"):
        make_fx(lambda dy: torch.autograd.grad(y, x, dy))(y.detach())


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
