"""Every tiling that ships, those of smaller cards too: a compiler can get any one of them wrong."""

from itertools import product

import pytest
import torch

from fla_layers.runtime import gpu
from tests.helpers import TOLERANCE, assert_close
from tests.ops.attention.harness import assert_same_bits, check, random_inputs, solve
from tests.ops.cascade.harness import Cascade, Layout

SMALL_CARD = gpu.GpuInfo(multiprocessors=84, shared_memory=99 * 1024)
HALF, FLOAT = torch.float16, torch.float32
CARDS = [(FLOAT, False), *product([HALF, torch.bfloat16], [False, True])]


def every_tiling(names, forms, interpreted):
    """A GPU takes them all. The interpreter has no compiler to get them wrong, so it takes a covering selection."""
    cases = [(*card, *form) for card, form in product(CARDS, forms)]
    assert set(interpreted) <= set(cases)
    cases = [
        pytest.param(*case, marks=[] if case in interpreted else pytest.mark.gpu, id=name_of(*case)) for case in cases
    ]
    return pytest.mark.parametrize(("dtype", "small_card", *names), cases)


def name_of(dtype, small_card, *form):
    return "-".join(map(str, [dtype, "small" if small_card else "own", *form]))


@pytest.fixture
def chosen_card(monkeypatch, small_card):
    if small_card:
        monkeypatch.setattr(gpu, "_query", lambda _: SMALL_CARD)


def three_levels(page_size):
    """With 3 heads, each takes another tile of the forward pass."""
    groups = [([24], [290]), ([9, 15], [70, 130]), ([3, 5, 4, 4, 5, 3], [3, 70, 5, 20, 9, 4])]
    return [Layout(queries, keys, len(keys) > 2, page_size) for queries, keys in groups]


@every_tiling(["size"], [[64], [128], [256], [512]], [(FLOAT, False, 64), (HALF, False, 128), (HALF, True, 256)])
def test_causal(chosen_card, dtype, size):
    check(random_inputs(1, 140, 270, 1, 1, size, dtype=dtype), "triton", causal=True)


@every_tiling(
    ["size", "page_size"],
    [(64, 16), (128, 16), (256, 16), (512, 16), (40, None), (96, None), (136, None), (264, None)],
    [
        (FLOAT, False, 128, 16), (FLOAT, False, 136, None), (HALF, False, 64, 16), (HALF, False, 96, None),
        (HALF, False, 256, 16), (HALF, True, 128, 16), (HALF, True, 136, None), (FLOAT, False, 40, None),
    ],
)  # fmt: skip
def test_many_some_and_few_rows(chosen_card, dtype, size, page_size):
    Cascade(three_levels(page_size), heads=3, kv_heads=1, size=size, dtype=dtype).check("triton")


@every_tiling(["page_size"], [[None], [16]], [])
def test_narrow_values(chosen_card, dtype, page_size):
    Cascade(three_levels(page_size), heads=3, kv_heads=1, size=192, value_size=128, dtype=dtype).check("triton")


@every_tiling(["size", "value_size"], [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)], [])
def test_capped_with_a_sink(chosen_card, dtype, size, value_size):
    options = {"size": size, "value_size": value_size, "dtype": dtype, "sink": True, "softcap": 2.0}
    # A sink's gradient is one sum of terms of both signs. With only three, all may be too near zero to compare.
    kv_heads = 8 if dtype == torch.bfloat16 else 1
    Cascade(three_levels(None), heads=3 * kv_heads, kv_heads=kv_heads, **options).check("triton")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize(("kv_heads", "window"), [(8, None), (2, 700)])
def test_with_the_card_full(size, kv_heads, window):
    """Races need load. The float64 PyTorch path, checked against the oracle elsewhere, is lean enough here."""
    tensors = random_inputs(3, 3000, 3000, 8, kv_heads, size, dtype=torch.bfloat16)
    options = {"causal": True, "window": window}
    results = solve(tensors, **options, backend="triton")
    assert_same_bits(results, solve(tensors, **options, backend="triton"))
    truth = solve({name: x.double() for name, x in tensors.items()}, **options, backend="torch")
    for name, x in results.items():
        for piece, true_piece in zip(x.split(200, 1), truth[name].split(200, 1), strict=True):
            assert_close(piece, true_piece, TOLERANCE[torch.bfloat16], name)
