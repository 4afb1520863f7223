from functools import partial

import pytest
import torch

from fla_layers.ops import fused_recurrent_gla
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.recurrences import DTYPES, random_problem
from tests.oracles import gla_recurrence

in_place = partial(fused_recurrent_gla, in_place=True)


def assert_updates(problem, op=in_place, **options):
    inputs, state, cu_seqlens = (problem.q, problem.k, problem.v, problem.g), problem.initial_state, problem.cu_seqlens
    exact = [x if x is None else x.double() for x in inputs]
    expected_output, expected_state = gla_recurrence(*exact, initial_state=state.double(), cu_seqlens=cu_seqlens)
    output, returned = op(*inputs, initial_state=state, output_final_state=True, cu_seqlens=cu_seqlens, **options)
    assert returned is state
    assert_close(output, expected_output, TOLERANCE[problem.v.dtype], "output")
    assert_close(state, expected_state, TOLERANCE[torch.float32], "state")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("time", "options"),
    [(1, {}), (1, {"gate": "head"}), (3, {"gate": None}), (0, {}), (1, {"boundaries": [0, 0, 1, 4]})],
)
def test_overwrites_the_state(backend, dtype, time, options):
    assert_updates(random_problem((2, time, 2, 24, 40), dtype, "middling", **options), backend=backend)


def test_takes_a_view_and_leaves_its_neighbours_alone(backend):
    problem = random_problem((2, 1, 2, 24, 40))
    wide = torch.randn(2, 3, 40, 24, device=DEVICE)
    problem.initial_state, neighbour = wide[:, :2].mT, wide[:, 2].clone()
    assert_updates(problem, backend=backend)
    assert torch.equal(wide[:, 2], neighbour)


def test_compiles(backend):
    compiled = torch.compile(in_place, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    assert_updates(random_problem((2, 1, 2, 24, 40)), compiled, backend=backend)


def test_registration():
    p = random_problem((2, 1, 2, 24, 40))
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(
        torch.ops.fla_layers.recurrent_gla_in_place,
        (p.q, p.k, p.v, p.g, None, p.initial_state, None, 1.0, False, "auto", True, False),
        test_utils=checks,
    )


def test_autograd_notices_that_a_saved_state_was_overwritten(backend):
    p = random_problem((2, 1, 2, 24, 40))
    loss = (torch.ones(40, device=DEVICE, requires_grad=True) * p.initial_state).sum()
    assert in_place(p.q, p.k, p.v, p.g, initial_state=p.initial_state, backend=backend)[1] is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("initial_state", lambda x: None, ValueError, "initial_state is None"),
        ("initial_state", torch.Tensor.half, TypeError, "dtype torch.float16, expected torch.float32"),
        ("initial_state", lambda x: x[:1].expand_as(x), ValueError, "expanded view"),
        ("initial_state", torch.Tensor.requires_grad_, ValueError, "initial_state requires gradients"),
        ("g", torch.Tensor.requires_grad_, ValueError, "g requires gradients"),
        ("in_place", str, TypeError, "in_place is 'True'"),
    ],
)
def test_refusals(name, change, error, message):
    p = random_problem((2, 1, 2, 24, 40))
    arguments = {"g": p.g, "initial_state": p.initial_state, "in_place": True}
    with pytest.raises(error, match=message):
        fused_recurrent_gla(p.q, p.k, p.v, **arguments | {name: change(arguments[name])})


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 1, 4, 256, 512), (64, 1, 16, 128, 128), (4096, 1, 4, 4, 4)])
def test_replays_in_a_cuda_graph(shape):
    p = random_problem(shape, torch.bfloat16)
    assert_updates(p)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = in_place(p.q, p.k, p.v, p.g, initial_state=p.initial_state, output_final_state=True)
    for _ in range(2):
        p.v.normal_()
        assert_updates(p, lambda *_, **__: graph.replay() or results)
