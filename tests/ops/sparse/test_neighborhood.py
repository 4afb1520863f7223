"""Neighborhood attention against the whole score matrix in float64."""

import pytest
import torch
from torch.nn import functional as F

from fla_layers.ops import neighborhood_attention
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.covering import covering
from tests.ops.sparse import oracle
from tests.ops.sparse.harness import check, draw, solve, table


def random_inputs(batch, time, heads=1, kv_heads=1, size=24, value_size=10):
    rows = batch, time
    return {"q": draw(*rows, heads, size), "k": draw(*rows, kv_heads, size), "v": draw(*rows, kv_heads, value_size)}


def check_neighborhood(inputs, backend, dtype=torch.float32, **options):
    check(neighborhood_attention, oracle.neighborhood, inputs, dtype, backend, **options)


@pytest.mark.parametrize(
    ("mode", "kernel_size", "dilation", "rows"),
    [
        ("clip", 3, 1, "110000 111000 011100 001110 000111 000011"),
        ("clip", 2, 1, "110000 111000 011100 001110 000111 000011"),
        ("shift", 3, 1, "111000 111000 011100 001110 000111 000111"),
        ("shift", 2, 1, "110000 110000 011000 001100 000110 000011"),
        ("shift", 2, 2, "101000 010100 101000 010100 001010 000101"),
        ("causal", 2, 2, "100000 010000 101000 010100 001010 000101"),
    ],
)
def test_neighbours_worked_out_by_hand(backend, mode, kernel_size, dilation, rows):
    names = torch.eye(6, device=DEVICE)[None, :, None]
    weights = neighborhood_attention(0 * names, names, names, kernel_size, dilation, mode=mode, backend=backend)
    assert " ".join("".join(str(int(x > 0)) for x in row) for row in weights[0, :, 0].tolist()) == rows


@covering(14, kernel_size=[2, 3, 8, 33, 64, 131, 10**12], mode=["clip", "shift", "causal"])
def test_kernel_sizes_and_dilations(mode, kernel_size):
    for dilation in (1, 2, 7, 100):
        options = {"kernel_size": kernel_size, "dilation": dilation, "mode": mode}
        check_neighborhood(random_inputs(2, 130, 2), "torch", torch.float64, **options)


@covering(6, sizes=[(100, 7, 1), (100, 68, 1), (71, 4, 2), (35, 10**12, 3)], mode=["clip", "shift", "causal"])
def test_bands_across_tiles(backend, mode, sizes):
    time, kernel_size, dilation = sizes
    check_neighborhood(random_inputs(1, time), backend, kernel_size=kernel_size, dilation=dilation, mode=mode)


@pytest.mark.parametrize(("mode", "heads", "kv_heads"), [("clip", 2, 2), ("shift", 6, 2), ("causal", 40, 1)])
def test_grouped_heads(backend, mode, heads, kv_heads):
    check_neighborhood(random_inputs(2, 200 // heads // 3 + 3, heads, kv_heads), backend, kernel_size=3, mode=mode)


@pytest.mark.parametrize(("size", "value_size"), [(1, 40), (72, 1), (256, 136)])
def test_head_sizes(backend, size, value_size):
    check_neighborhood(random_inputs(1, 35, 1, 1, size, value_size), backend, kernel_size=5)


@pytest.mark.parametrize("scale", [0, -0.3, 3.0])
def test_scales(backend, scale):
    check_neighborhood(random_inputs(1, 20), backend, kernel_size=5, scale=scale)


@covering(3, sizes=[(1, 1), (5, 6), (4, 2**20)], mode=["clip", "shift", "causal"])
def test_a_token_without_neighbours_gets_its_own_value(backend, mode, sizes):
    kernel_size, dilation = sizes
    inputs = random_inputs(1, 5)
    results = solve(
        neighborhood_attention, inputs, kernel_size=kernel_size, dilation=dilation, mode=mode, backend=backend
    )
    copied = solve(lambda q, k, v: 1 * v, inputs)
    for name, x in results.items():
        # The true gradients of q and k are zero, against which no error is relative.
        torch.testing.assert_close(x, copied[name], rtol=0, atol=1e-5)


@covering(4, mode=["clip", "shift", "causal"], sizes=[(6, 1), (3, 2)])
def test_packed_sequences_some_empty(backend, mode, sizes):
    kernel_size, dilation = sizes
    inputs = random_inputs(1, 45) | {"cu_seqlens": table([0, 0, 5, 5, 6, 45, 45])}
    check_neighborhood(inputs, backend, kernel_size=kernel_size, dilation=dilation, mode=mode)


@pytest.mark.parametrize(("kernel_size", "dilation"), [(7, 1), (4, 3)])
def test_equals_masked_scaled_dot_product_attention(backend, kernel_size, dilation):
    inputs, distance = random_inputs(1, 40, 2), torch.arange(40, device=DEVICE)
    distance = (distance[:, None] - distance).abs()
    mask = (distance <= kernel_size // 2 * dilation) & (distance % dilation == 0)
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs.values()), mask, enable_gqa=True)
    output = neighborhood_attention(**inputs, kernel_size=kernel_size, dilation=dilation, backend=backend)
    assert_close(output, expected.transpose(1, 2), TOLERANCE[torch.float32])


@pytest.mark.parametrize(("mode", "dilation"), [("clip", 1), ("shift", 1), ("causal", 2)])
def test_work_grows_linearly_with_the_length(accesses, mode, dilation):
    counts = []
    for tiles in (2, 3, 4):
        accesses.clear()
        inputs = random_inputs(1, 32 * tiles * dilation)
        solve(neighborhood_attention, inputs, kernel_size=5, dilation=dilation, mode=mode, backend="triton")
        counts.append(len(accesses))
    assert 0 < counts[2] - counts[1] == counts[1] - counts[0]
