"""attention against the whole score matrix in float64."""

import random
from itertools import accumulate

import pytest
import torch

from fla_layers.ops import attention
from fla_layers.ops.attention import blocks
from tests.helpers import DEVICE, assert_close
from tests.ops.attention.harness import assert_matches, assert_same_bits, check, random_inputs, solve, table, truth

MASKS = [{}, {"causal": True}, {"causal": True, "window": 40}]
# For numbers of queries and keys. A GPU takes every mask.
INTERPRETED_MASKS = {(1, 2): [0, 2], (65, 65): [1], (3, 130): [0, 2], (130, 3): [1], (64, 129): [2]}


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "backend"),
    [
        pytest.param(*lengths, mask, backend, marks=[] if backend == "torch" or mask in masks else pytest.mark.gpu)
        for lengths, masks in INTERPRETED_MASKS.items()
        for mask in range(len(MASKS))
        for backend in ("torch", "triton")
    ],
)
def test_lengths(queries, keys, mask, backend):
    check(random_inputs(2, queries, keys, 2, 1, 24, 40), backend, **MASKS[mask])


@pytest.mark.parametrize(("heads", "kv_heads", "sink"), [(3, 3, False), (3, 3, True), (6, 2, True), (40, 1, True)])
def test_grouped_heads_and_sinks(backend, heads, kv_heads, sink):
    check(random_inputs(1, 13, 70, heads, kv_heads, 24, 40, sink=sink), backend, causal=True)


@pytest.mark.parametrize("size", [1, 32, 72, 96, 136, 256])
def test_head_sizes(backend, size):
    check(random_inputs(1, 33, 70, 2, 1, size, dtype=torch.float16), backend, causal=True)


@pytest.mark.parametrize(
    ("size", "value_size", "dtype"), [(512, 512, torch.float16), (512, 300, torch.float32), (192, 128, torch.float32)]
)
def test_wide_heads(backend, size, value_size, dtype):
    check(random_inputs(1, 9, 35, 2, 1, size, value_size, dtype), backend, causal=True)


@pytest.mark.parametrize(("softcap", "scale"), [(1.5, None), (5, -0.3), (50.0, None), (30.0, 8.0), (1e6, None)])
def test_soft_caps(backend, softcap, scale):
    """From scores that saturate the cap to those that hardly feel it."""
    tensors = random_inputs(1, 20, 90, 2, 1, 24, 40, sink=True)
    check(tensors, backend, causal=True, softcap=softcap, scale=scale)


def test_a_cap_takes_scores_of_any_size(backend):
    check(random_inputs(1, 5, 9, 2, 1, 24, 40), backend, softcap=30.0, scale=1e30)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_dtypes_that_the_interpreter_lacks(dtype, mask):
    tensors = random_inputs(2, 300, 310, 4, 2, 24, 40, dtype, sink=True)
    check(tensors | {"sink": tensors["sink"].double()}, "auto", **mask)


@pytest.mark.parametrize("window", [1, 2, 32, 33, 140, 10**12])
def test_windows(backend, window):
    check(random_inputs(1, 200, 210, 1, 1, 24, 40, sink=True), backend, causal=True, window=window)


@pytest.mark.parametrize("scale", [0, -0.3, 3.0])
def test_scales(backend, scale):
    check(random_inputs(1, 40, 70, 2, 1, 24, 40), backend, causal=True, scale=scale)


def test_scores_far_from_zero(backend):
    """Keys that pad a tile score 0, far above every true score here."""
    tensors = random_inputs(1, 70, 70, 2, 1, 24, 40)
    tensors["q"][..., 0], tensors["k"][..., 0] = 32.0, -16.0
    results, expected = solve(tensors, backend=backend), truth(tensors)
    assert expected["lse"].max() < -95
    assert_matches(results, expected, torch.float32)


@pytest.mark.parametrize("seed", range(8))
def test_random_packing(backend, seed):
    generator = random.Random(seed)
    count = generator.randint(1, 5)
    boundaries = [
        list(accumulate([0, 2] + [generator.choice([0, 1, 5, 32, 33, 70]) for _ in range(count)])) for _ in "qk"
    ]
    tensors = random_inputs(1, boundaries[0][-1], boundaries[1][-1], 2, 1, 24, 40, sink=seed % 2 == 1)
    tables = [table(x, torch.int64 if seed % 2 else torch.int32) for x in boundaries]
    check(tensors, backend, cu_seqlens_q=tables[0], cu_seqlens_k=tables[1], **MASKS[seed % 3])


def test_other_boundaries_of_the_same_layout(backend):
    for queries, keys in [(3, 70), (60, 2)]:
        boundaries = {"cu_seqlens_q": table([0, queries, 70]), "cu_seqlens_k": table([0, keys, 75])}
        check(random_inputs(1, 70, 75, 1, 1, 24), backend, causal=True, **boundaries)


def test_more_sequences_than_one_search_step(backend):
    lengths = [3 * (index % 37 == 0) for index in range(260)]
    boundaries = table([0, *accumulate(lengths)])
    tensors = random_inputs(1, sum(lengths), sum(lengths), 1, 1, 24, 40)
    check(tensors, backend, causal=True, cu_seqlens_q=boundaries, cu_seqlens_k=boundaries)


def test_nan_stays_in_its_sequence(backend):
    boundaries = table([0, 5, 9, 20])
    options = {"causal": True, "cu_seqlens_q": boundaries, "cu_seqlens_k": boundaries, "backend": backend}
    tensors = random_inputs(1, 20, 20, 2, 1, 24, 40)
    clean = solve(tensors, **options)
    for x in tensors.values():
        x[:, 5:9] = torch.nan
    others = [*range(5), *range(9, 20)]
    for name, x in solve(tensors, **options).items():
        assert torch.equal(x[:, others], clean[name][:, others]), name
        assert x[:, 5:9].isnan().all(), name


def test_a_sink_of_minus_infinity_is_none(backend):
    tensors = random_inputs(1, 9, 5, 2, 1, 24, 40)
    results = solve(tensors | {"sink": torch.full((2,), -torch.inf, device=DEVICE)}, causal=True, backend=backend)
    assert results.pop("dsink").tolist() == [0, 0]
    assert_matches(results, truth(tensors, causal=True), torch.float32)


@pytest.mark.parametrize("which", [0, 1])
def test_a_loss_on_one_result(backend, which):
    tensors = random_inputs(1, 9, 12, 2, 1, 24, 40, sink=True)
    gradients = []
    for unused_weight in (None, 0):
        leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
        results = attention(**leaves, backend=backend)
        (results[which].sum() + (0 if unused_weight is None else 0 * results[1 - which].sum())).backward()
        gradients.append([x.grad for x in leaves.values()])
    for alone, joint in zip(*gradients, strict=True):
        assert_close(alone, joint, 1e-6)


def test_any_strides(backend):
    tensors = random_inputs(2, 20, 33, 4, 2, 24, 40)
    expected = solve(tensors, causal=True, backend=backend)
    for rearrange in (
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[..., :3], x], -1)[..., 3:],
    ):
        results = solve({name: rearrange(x) for name, x in tensors.items()}, causal=True, backend=backend)
        assert_matches(results, expected, torch.float32)


@pytest.mark.parametrize(
    "shape",
    [(0, 4, 4, 2, 1, 8, 8), (1, 0, 4, 2, 1, 8, 8), (1, 4, 0, 2, 1, 8, 8), (1, 4, 4, 0, 0, 8, 8), (1, 4, 4, 0, 2, 8, 8)],
)
def test_empty_input(backend, shape):
    tensors = random_inputs(*shape)
    results = solve(tensors, causal=True, backend=backend)
    assert results["output"].shape == tensors["q"].shape
    assert (results.pop("lse") == -torch.inf).all()
    assert not any(x.any() for x in results.values())


def test_the_same_input_gives_the_same_bits(backend):
    tensors = random_inputs(1, 3, 600, 2, 1, 24, 40)
    assert_same_bits(solve(tensors, backend=backend), solve(tensors, backend=backend))


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_small_blocks_of_the_pytorch_path(monkeypatch, mask):
    monkeypatch.setattr(blocks, "choose_limits", lambda _: blocks.Limits(2**13, queries=7, copied=2**13, padding=2**12))
    boundaries = {"cu_seqlens_q": table([0, 30, 55, 56, 66, 150]), "cu_seqlens_k": table([0, 900, 930, 955, 975, 1650])}
    check(random_inputs(1, 150, 1650, 4, 2, 24, 40, torch.float64), "torch", **mask, **boundaries)


@pytest.mark.parametrize("mask", MASKS[:2], ids=str)
def test_the_pytorch_path_never_holds_the_score_matrix(mask):
    tensors = {name: x.cpu().requires_grad_() for name, x in random_inputs(1, 4096, 4096, 2, 1, 4).items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        attention(**tensors, **mask, backend="torch")[0].sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 2**20 < largest <= 4096 * 4096 * 2 * 4 / 16
