"""What only a GPU shows: huge inputs, CUDA graphs, host syncs and compile keys."""

from dataclasses import replace

import pytest
import torch

from fla_layers.ops import chunk_gla, chunk_global_cumsum, chunk_local_cumsum, fused_recurrent_gla
from tests.helpers import assert_close, no_waiting_for_the_gpu, relative_error
from tests.ops.recurrences import Problem, assert_matches, random_problem

pytestmark = pytest.mark.gpu


def test_past_32_bit_offsets():
    """In an input, only in the states, and with batch x heads above 65,535. One test, as each needs most of a card."""
    for batch, heads, key_size, value_size in [(33000, 16, 64, 64), (4200, 4, 256, 512)]:
        keys = torch.randn(batch, 64, heads, key_size, device="cuda", dtype=torch.bfloat16)
        values = keys if key_size == value_size else torch.randn_like(keys[..., :1].expand(-1, -1, -1, value_size))
        problem = Problem(keys, keys, values, keys.abs().div_(-16), None, values, None)
        truth = problem.map(lambda x: x[[0, -1]]).truth()
        results = {name: x[[0, -1]] for name, x in problem.solve().items()}
        assert_matches(results, truth, torch.bfloat16)
        output = fused_recurrent_gla(keys, keys, values, problem.g)[0][[0, -1]]
        assert_close(output, truth["output"], 5e-3)
        assert_close(chunk_local_cumsum(keys, 64, head_first=False)[-1], keys[-1].double().cumsum(0), 1e-6)
        del keys, values, problem
        torch.cuda.empty_cache()


@pytest.mark.parametrize("op", [chunk_gla, fused_recurrent_gla])
def test_graph_replay_follows_changed_boundaries(backend, op):
    problem = random_problem(boundaries=[0, 3, 70])
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        problem.solve(op, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = problem.solve(op, backend=backend)
        sums = chunk_global_cumsum(problem.g, offsets=problem.cu_seqlens, head_first=False, backend=backend)
    problem.cu_seqlens[1] = 65
    graph.replay()
    assert_matches(results, problem.truth(), torch.float32)
    assert_close(sums, torch.cat([part.double().cumsum(1) for part in problem.g.split([65, 5], 1)], 1), 1e-6)


@pytest.mark.parametrize("device", ["cpu", "pinned", "cuda"])
def test_no_host_sync(backend, device):
    problem = random_problem(boundaries=[0, 3, 70])
    problem.cu_seqlens = problem.cu_seqlens.cpu().pin_memory() if device == "pinned" else problem.cu_seqlens.to(device)
    problem.solve(backend=backend)
    with no_waiting_for_the_gpu():
        results = problem.solve(backend=backend)
    assert_matches(results, problem.truth(), torch.float32)


@pytest.mark.parametrize("boundaries", [[0, 10**12, 4000], [-(10**9), 3, 10**9], [4000, 2000, 0], [0, -5000, 9000]])
def test_bad_boundaries_stay_inside_the_tensors(unchecked_tables, backend, boundaries):
    problem = random_problem(boundaries=[0, 3, 4000])
    before = problem.solve(backend=backend)
    bad = replace(problem, cu_seqlens=torch.tensor(boundaries, device="cuda"))
    for op in (chunk_gla, fused_recurrent_gla):
        bad.solve(op, backend=backend)
    chunk_local_cumsum(bad.g, 64, True, bad.cu_seqlens, head_first=False, backend=backend)
    torch.cuda.synchronize()
    assert_matches(problem.solve(backend=backend), before, torch.float32)


@pytest.mark.parametrize("packed", [False, True])
def test_new_lengths_compile_nothing(monkeypatch, packed):
    import triton

    def run(time):
        problem = random_problem(
            (1, time, 2, 64, 64), torch.bfloat16, boundaries=[0, time // 3, time] if packed else None
        )
        problem.solve()
        problem.solve(fused_recurrent_gla)
        chunk_local_cumsum(problem.g, 64, offsets=problem.cu_seqlens, head_first=False)

    run(1), run(70), run(5000)  # a decode step, whole, and cut into segments
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for time in [1, 2, 16, 64, 4096, *range(7, 9000, 199)]:
        run(time)
    assert compiled == []
    x = torch.ones(1, 1, 13 + packed, 11, device="cuda")  # a shape that no other test has
    fused_recurrent_gla(x, x, x, None)
    assert compiled, "the hook must see a kernel that is new"


def test_float32_follows_the_tf32_setting(monkeypatch):
    problem = random_problem()
    truth = problem.truth()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for name, x in problem.solve().items():
        assert 1e-5 < relative_error(x, truth[name]) < 5e-3, name


def test_the_gradients_take_the_place_of_what_was_prepared():
    problem = random_problem((8, 2048, 4, 128, 256), torch.bfloat16, states=False)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = problem.solve()
    states = 2 * (8 * 2048 // 64) * 4 * 128 * 256 * 2
    assert torch.cuda.max_memory_allocated() - before < states + sum(x.nbytes for x in results.values()) + 2**20
