"""A call that is like an earlier one skips the checks and the plan. One that differs in anything must not."""

import gc
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from fla_layers.ops import KVLevel, cascade_attention
from fla_layers.ops.attention import AttentionLevel, tables
from fla_layers.runtime import checks as runtime_checks
from fla_layers.runtime import op
from tests.helpers import DEVICE, TOLERANCE, assert_close, no_waiting_for_the_gpu
from tests.ops.attention.harness import draw, table
from tests.ops.cascade.harness import Cascade, Layout

gpu = pytest.mark.gpu


@pytest.fixture
def checks(monkeypatch):
    """Counts the plans that are made. The interpreter's tables pass for tables on a GPU."""
    if DEVICE == "cpu":
        is_ready = tables.is_ready

        def without_tables(inputs, device):
            return is_ready(inputs._replace(levels=[AttentionLevel(*level[:2]) for level in inputs.levels]), device)

        monkeypatch.setattr(tables, "is_ready", without_tables)
    monkeypatch.setattr(op, "check_backend", spy := mock.Mock(wraps=op.check_backend))
    return spy


def step(rows=2, dtype=torch.float16, index_dtype=torch.int32, change=lambda x: x, change_q=lambda x: x, **fields):
    """New values and shuffled pages each time. `fields` replace those of the last level."""
    pool, pages = draw(2 + rows, 2, 16, 1, 32, dtype=dtype), torch.randperm(2 + rows, device=DEVICE).to(index_dtype)
    steps = torch.arange(rows + 1, device=DEVICE, dtype=index_dtype)
    k, v = change(pool[:, 0]), change(pool[:, 1])
    shared = KVLevel(k, v, table([0, rows]), table([0, 30]), page_table=pages[:2].clone()[None])
    own = KVLevel(k, v, steps, 9 * steps, page_table=pages[2:].clone()[:, None])
    fields = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in fields.items()}
    return change_q(draw(rows, 2, 32, dtype=dtype)), [shared, own._replace(**fields)]


def shifted(x):
    """The same shape and strides, at an address that is no multiple of 16."""
    return x.new_empty(2 * x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)


def transposed(x):
    return x.mT.contiguous().mT


def spaced(x):
    return torch.stack([x, x], -1)[..., 0]


def run(q, levels, **options):
    return cascade_attention(q, levels, **{"backend": "triton"} | options)


def assert_right(results, q, levels, **options):
    """Against the float64 PyTorch path, which other tests hold to the oracle."""
    wide = [level._replace(k=level.k.double(), v=level.v.double()) for level in levels]
    for x, true_x in zip(results, run(q.double(), wide, **options, backend="torch"), strict=True):
        assert_close(x, true_x, TOLERANCE[results[0].dtype])


# What differs from the plain step, and the options.
CHANGES = {
    "rows": ({"rows": 3}, {}),
    "strides": ({"change": torch.Tensor.contiguous}, {}),
    "scale": ({}, {"scale": 0.3}),
    "transposed q": ({"change_q": transposed}, {}),
    "spaced keys": ({"change": spaced}, {}),
    "window": ({}, {"window": 20}),
}
GPU_CHANGES = {
    "shifted keys": ({"change": shifted}, {}),
    "shifted q": ({"change_q": shifted}, {}),
    "dtype": ({"dtype": torch.bfloat16}, {}),
    "index dtype": ({"index_dtype": torch.int64}, {}),
    "causal": ({"causal": True, "cu_seqlens_q": torch.tensor([0, 2, 2], dtype=torch.int32)}, {}),
    "used keys": ({"used_keys": torch.tensor([4, 7])}, {}),
}


@pytest.mark.parametrize("name", [*CHANGES, *(pytest.param(name, marks=gpu) for name in GPU_CHANGES)])
def test_repeats_equal_the_first_call_while_layouts_alternate(checks, name):
    forms = [({}, {}), (CHANGES | GPU_CHANGES)[name]]
    for changes, options in forms:
        run(*step(**changes), **options)
    steps = [(*step(**changes), options) for changes, options in forms]
    repeats = [run(q, levels, **options) for q, levels, options in steps]
    assert checks.call_count == 2
    op.forget_plans()
    for (q, levels, options), results in zip(steps, repeats, strict=True):
        assert all(map(torch.equal, results, run(q, levels, **options)))
        assert_right(results, q, levels, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_other_values_in_tables_of_the_same_layout(backend, device):
    """They change the window's table, and how many keys the backward pass copies out of the pages."""
    for shared, queries, own in [([9, 2], [1, 3], [2, 9]), ([4, 12], [3, 1], [10, 1])]:
        layouts = [Layout(queries, shared, page_size=4), Layout(queries, own, True, spare=1)]
        for layout in layouts:
            layout.tables = {name: x.to(device) for name, x in layout.tables.items()}
        Cascade(layouts, heads=2, kv_heads=1, window=6).check(backend)


def test_a_level_without_pages_and_with_one_state(checks):
    for _ in range(2):
        q, level = draw(3, 2, 32), KVLevel(draw(20, 1, 32), draw(20, 1, 24), table([0, 3]), table([0, 20]))
        checks.reset_mock()
        results = run(q, [level], window=7)
    assert not checks.called
    assert_right(results, q, [level], window=7)


def test_arguments_that_only_equal_good_ones_are_refused(checks):
    q, levels = step(causal=True)
    own, options = levels[1], {"scale": 1, "window": 1}
    run(q, [own], **options)
    for level, wrong, message in [
        (own._replace(causal=1), {}, "causal is 1, expected True or False"),
        (tuple(own), {}, "must be a KVLevel"),
        (own, {"scale": True}, "scale must be a number"),
        (own, {"scale": [1]}, "scale must be a number"),
        (own, {"window": 1.0}, "window must be an integer"),
    ]:
        with pytest.raises(TypeError, match=message):
            run(q, [level], **options | wrong)


def test_tables_on_the_cpu_are_checked_each_time():
    q, levels = step()
    levels[0] = levels[0]._replace(cu_seqlens_q=torch.tensor([0, 2]))
    run(q, levels)
    levels[0].cu_seqlens_q[1] = 1
    with pytest.raises(ValueError, match="cu_seqlens_q runs from 0 to 1"):
        run(q, levels)
    levels[0].cu_seqlens_q[1] = 2
    assert_right(run(q, levels), q, levels)  # the level's other tables are on the GPU, which must outlive the error


def test_gradients_after_a_call_without(checks):
    cascade = Cascade([Layout([2], [20]), Layout([1, 1], [3, 9])], heads=2, kv_heads=1)
    cascade.call(backend="triton", **cascade.tensors)
    cascade.check("triton")


@pytest.mark.parametrize("q_dtype", [torch.float16, torch.float32])
def test_autocast_is_followed_each_time(checks, q_dtype):
    q, levels = step(dtype=torch.float32)
    for cast in (False, True, True):
        with torch.autocast(DEVICE, torch.float16) if cast else nullcontext():
            results = run(q.to(q_dtype) if cast else q, levels)
        assert results[0].dtype == (torch.float16 if cast else torch.float32)
        assert_right(results, q, levels)


def test_little_is_remembered_and_no_tensor(checks, monkeypatch):
    monkeypatch.setattr(runtime_checks, "MOST_REMEMBERED", 2)
    q, (_, level) = step()
    for scale in (0.1, 0.2, 0.3):
        run(q.requires_grad_(), [level], scale=scale)[0].sum().backward()
        assert 1 <= max(map(len, op._all_plans)) <= 2
    references = [weakref.ref(x) for x in (q, *level) if isinstance(x, torch.Tensor)]
    del q, level, _
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


@gpu
def test_the_tf32_setting_is_followed(monkeypatch):
    q, levels = step(dtype=torch.float32)
    exact = [run(q, levels) for _ in range(2)][1]
    assert_right(exact, q, levels)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert not torch.equal(run(q, levels)[0], exact[0])


@gpu
def test_a_repeat_is_captured_on_the_current_stream(checks):
    q, levels = step()
    run(q, levels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(q, levels)
    q.normal_()
    levels[1].cu_seqlens_k[1] = 4
    graph.replay()
    with no_waiting_for_the_gpu():
        eager = run(q, levels)
    assert checks.call_count == 1
    assert all(map(torch.equal, results, eager))
    assert_right(results, q, levels)
