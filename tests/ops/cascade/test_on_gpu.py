"""What only a GPU shows of the softmax ops: huge inputs, CUDA graphs, host syncs and compile keys."""

import pytest
import torch

from fla_layers.ops import KVLevel, attention, cascade_attention, merge_state, merge_states
from tests.helpers import assert_close, no_waiting_for_the_gpu, relative_error
from tests.ops.attention.harness import assert_matches, draw, random_inputs, solve, table, truth
from tests.ops.cascade.harness import Cascade, Layout

pytestmark = pytest.mark.gpu


def windowed_cascade(queries=(3, 6), keys=(70, 9)):
    layouts = [Layout([9], [300], page_size=16), Layout(list(queries), list(keys), True, spare=4)]
    return Cascade(layouts, window=200)


def test_past_32_bit_offsets():
    """With batch x heads above 65,535, in a pool of pages, and in merges. One test, as each needs much of a card."""
    x, d_output = (torch.randn(17000, 64, 16, 128, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    x *= 0.3

    def gradients(x, d_output):
        leaves = [x.detach().requires_grad_() for _ in "qkv"]
        output, _ = attention(*leaves, causal=True)
        return [result[[0, -1]] for result in (output, *torch.autograd.grad(output, leaves, d_output))]

    ends = x[[0, -1]].double()
    for actual, expected in zip(gradients(x, d_output), gradients(ends, d_output[[0, -1]].double()), strict=True):
        assert_close(actual, expected, 5e-3)

    level = KVLevel(x, x, table([0, 3]), table([0, 128]), page_table=table([[0, len(x) - 1]]))
    q, keys = d_output[0, :3], ends.flatten(0, 1)[None]
    assert_close(cascade_attention(q, [level])[0], attention(q[None].double(), keys, keys)[0][0], 5e-3)

    s = draw(*x.shape[:3])
    assert_close(merge_states(x, s)[0][[0, -1]], merge_states(ends, s[[0, -1]])[0], 5e-3)
    assert_close(merge_state(x, s, d_output, s)[0][-1], (ends[-1] + d_output[-1]) / 2, 5e-3)
    del x, d_output, level, q
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(64, 8192, 256), (256, 4096, 100)])
def test_decoding_with_the_card_full(shape):
    rows, prefix, suffix = shape
    layouts = [Layout([rows], [prefix], page_size=16), Layout([1] * rows, [suffix] * rows, page_size=16)]
    cascade = Cascade(layouts, heads=32, kv_heads=8, size=128, dtype=torch.bfloat16)
    results = cascade.solve(backend="triton")
    cascade.tensors = {name: x.double() for name, x in cascade.tensors.items()}
    assert_matches(results, cascade.solve(backend="torch"), torch.bfloat16)


def test_a_small_step_costs_a_launch_for_each_level_and_one_merge():
    """Its time is all launches, so this bounds it against attention without sharing."""
    cascade = Cascade([Layout([2], [128], page_size=16), Layout([1, 1], [32, 32], page_size=16)], dtype=torch.bfloat16)
    cascade.call(**cascade.tensors)
    torch.use_deterministic_algorithms(False)  # it fills each new buffer
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        cascade.call(**cascade.tensors)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert sorted(launched) == ["attention_kernel", "attention_kernel", "merge_stack_kernel"]


@pytest.mark.parametrize("replayed", [False, True])
def test_a_slow_level_that_quick_ones_overlap(replayed):
    layouts = [Layout([2], [100_000]), Layout([2], [3]), Layout([1, 1], [1, 2])]
    cascade, graph = Cascade(layouts, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    torch.use_deterministic_algorithms(False)
    cascade.call(**cascade.tensors)
    with torch.cuda.graph(graph):
        captured, _ = cascade.call(**cascade.tensors)
    for _ in range(5):
        cascade.tensors["q"].normal_()
        graph.replay()
        expected, _ = cascade.call(**{name: x.double() for name, x in cascade.tensors.items()})
        cascade.call(**cascade.tensors | {"q": -cascade.tensors["q"]})  # leaves other states in the memory to be used
        assert_close(captured if replayed else cascade.call(**cascade.tensors)[0], expected, 5e-3)


def test_graph_replay_follows_changed_boundaries():
    boundaries, tensors = table([0, 3, 70]), random_inputs(1, 70, 70, 2, 1, 24, 40)
    options = {"causal": True, "cu_seqlens_q": boundaries, "cu_seqlens_k": boundaries}

    def step():
        q = tensors["q"].detach().requires_grad_()
        output, _ = attention(**tensors | {"q": q}, **options)
        return output, *torch.autograd.grad(output.square().sum(), q)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        output, dq = step()
    boundaries[1] = 65
    graph.replay()
    assert_close(output, truth(tensors, **options)["output"], 1e-4)
    assert torch.equal(dq, step()[1])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_host_sync(device):
    cascade = windowed_cascade()
    for layout in cascade.layouts:
        layout.tables = {name: x.to(device) for name, x in layout.tables.items()}
    cascade.solve()
    with no_waiting_for_the_gpu():
        results = cascade.solve()
    assert_matches(results, cascade.truth(), torch.float32)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k", "page_table", "used_keys"])
def test_bad_tables_stay_inside_the_tensors(unchecked_tables, name):
    cascade = windowed_cascade()
    before = cascade.solve()
    for layout in cascade.layouts:
        if (good := layout.tables.get(name)) is not None:
            for bad in (good.flip(-1), -good - 5, good * 50 + 10**9, torch.randint_like(good, -(2**31), 2**31 - 1)):
                layout.tables[name] = bad
                cascade.solve()
            layout.tables[name] = good
    torch.cuda.synchronize()
    assert_matches(cascade.solve(), before, torch.float32)


@pytest.mark.parametrize("packed", [False, True])
def test_new_lengths_compile_nothing(monkeypatch, packed):
    import triton

    def run(time, heads=2):
        boundaries = table([0, time // 3, time]) if packed else None
        tensors = random_inputs(1, time, time, heads, heads, 64, dtype=torch.bfloat16)
        solve(tensors, causal=True, cu_seqlens_q=boundaries, cu_seqlens_k=boundaries)

    for time in (5, 70, 300, 600, 800, 1200, 2500, 9000):  # each tile, whole and split, and each tile of the merge
        run(time)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for time in [1, 2, 16, 64, 4096, *range(7, 9000, 199)]:
        run(time)
    assert compiled == []
    run(5, heads=7)
    assert compiled, "the hook must see a kernel that is new"


def test_float32_follows_the_tf32_setting(monkeypatch):
    tensors = random_inputs(1, 70, 70, 2, 1, 24, 40)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    expected = truth(tensors)
    for name, x in solve(tensors).items():
        assert 1e-5 < relative_error(x, expected[name]) < 5e-3, name
