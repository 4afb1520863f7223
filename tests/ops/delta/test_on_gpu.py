"""What only a GPU shows: huge inputs, long ones in segments, CUDA graphs, host syncs and compile keys."""

from dataclasses import replace

import pytest
import torch

from fla_layers.ops.recurrence.segments import MIN_SEGMENT
from tests.helpers import assert_close, no_waiting_for_the_gpu
from tests.ops.delta.support import both_forms, each_kind, usual_problem
from tests.ops.recurrences import assert_matches, assert_same_bits

pytestmark = pytest.mark.gpu

WIDE = {"dtype": torch.bfloat16, "sizes": (128, 128)}


def test_past_32_bit_offsets():
    """In v and the states, with batch x heads above 65,535. One test, as each kind needs much of a card."""
    for kind in ("gated_delta", "mamba2", "kda"):
        pair = usual_problem(kind, 64, torch.bfloat16, batch=2, states=False, steepness="mild", sizes=(8, 256))
        rows = 2**31 // pair.v[0].numel() + 2
        problem = pair.map(lambda x, rows=rows: x[(torch.arange(rows, device="cuda") == rows - 1).long()])
        results = {name: x[[0, -1]] for name, x in problem.solve().items()}
        truth = pair.truth()
        assert_matches(results, truth, torch.bfloat16, pair.tolerances)
        assert_close(problem.infer(problem.recurrent)["output"][[0, -1]], truth["output"], 5e-3)
        del problem
        torch.cuda.empty_cache()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [{}, WIDE], ids=["float32", "bfloat16"])
@each_kind
def test_segments_hand_on_a_state_that_lasts(kind, options, packed):
    """With a small beta, a delta rule's state outlasts a segment. The reference is the float64 PyTorch path."""
    time = 9 * MIN_SEGMENT + 5
    problem = usual_problem(kind, time, boundaries=[0, 0, 70, time - 2500, time] if packed else None, **options)
    problem = replace(problem, g=problem.g / 8, beta=None if problem.beta is None else problem.beta / 32)
    results = problem.solve()
    truth = problem.map(torch.Tensor.double).solve(backend="torch")
    assert_matches(results, truth, problem.v.dtype, problem.tolerances)
    assert_same_bits(results, problem.solve())


@both_forms
@each_kind
def test_graph_replay_follows_changed_boundaries(backend, kind, form):
    problem = usual_problem(kind, boundaries=[0, 3, 70])
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        problem.solve(getattr(problem, form), backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = problem.solve(getattr(problem, form), backend=backend)
    problem.cu_seqlens[1] = 65
    graph.replay()
    assert_matches(results, problem.truth(), torch.float32)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("time", [70, 5000])
@each_kind
def test_no_host_sync(backend, kind, time, device):
    problem = usual_problem(kind, boundaries=[0, 3, time])
    problem.cu_seqlens = problem.cu_seqlens.to(device)
    expected = problem.solve(backend=backend)
    with no_waiting_for_the_gpu():
        results = problem.solve(backend=backend)
    assert_same_bits(results, expected)


@pytest.mark.parametrize("boundaries", [[0, 10**12, 4000], [-(10**9), 3, 10**9], [4000, 2000, 0], [0, -5000, 9000]])
@each_kind
def test_bad_boundaries_stay_inside_the_tensors(unchecked_tables, kind, boundaries):
    problem = usual_problem(kind, boundaries=[0, 3, 4000])
    before = problem.solve()
    for op in (problem.chunked, problem.recurrent):
        replace(problem, cu_seqlens=torch.tensor(boundaries, device="cuda")).solve(op)
    torch.cuda.synchronize()
    assert_same_bits(problem.solve(), before)


@pytest.mark.parametrize("packed", [False, True])
@each_kind
def test_new_lengths_compile_nothing(monkeypatch, kind, packed):
    import triton

    def run(time):
        problem = usual_problem(kind, time, boundaries=[0, time // 3, time] if packed else None, **WIDE)
        problem.solve()
        problem.infer(problem.recurrent)

    run(1), run(70), run(5000)  # a decode step, whole, and cut into segments
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for time in [1, 2, 16, 64, 4096, *range(7, 9000, 199)]:
        run(time)
    assert compiled == []
    new = usual_problem(kind, 1, sizes=(11, 13 + packed))  # a shape that no other test has
    new.infer(new.recurrent)
    assert compiled, "the hook must see a kernel that is new"
