"""Every tiling that ships, those of smaller cards too: a compiler can get any one of them wrong."""

import pytest
import torch

from fla_layers import ops
from fla_layers.runtime import gpu
from tests.ops.attention.test_tilings import SMALL_CARD
from tests.ops.sparse import oracle
from tests.ops.sparse.cases import Shape, cases, group_lse
from tests.ops.sparse.harness import check, draw, sixteenths, small_integers

every_tiling = pytest.mark.parametrize(
    ("dtype", "small_card", "size"),
    [
        *((torch.float32, False, size) for size in (64, 128, 256, 512)),
        *((torch.bfloat16, False, size) for size in (64, 128, 256, 512)),
        *((torch.bfloat16, True, size) for size in (128, 256, 512)),
    ],
)
# The ops with values of their own, and the indexers, stop at 256 channels.
OVER_BANDS = {"hca": 512, "csa_warm_up": 512, "clip": 256, "msa_select": 256, "msa_warm_up": 256}
OVER_KEYS = {"shared_mqa": 512, "csa_loss": 512, "gqa_positions": 256}
OVER_BLOCKS = {"gqa_blocks": 256, "msa_loss": 256}


@pytest.fixture(autouse=True)
def with_atomics(fresh_buffers_hold_nan, monkeypatch):
    """As outside deterministic mode, but fresh buffers still hold NaN."""
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)


@pytest.fixture
def chosen_card(monkeypatch, small_card):
    if small_card:
        monkeypatch.setattr(gpu, "_query", lambda _: SMALL_CARD)


def check_all(most_sizes, dtype, size, **sizes):
    drawn = cases(Shape(batch=1, size=size, value_size=min(size, 256), dilation=1, **sizes))
    for name in ("csa_loss", "csa_warm_up"):
        inputs, options = drawn[name].inputs, drawn[name].options
        # Exact products, since among millions a rounded one would fall on the other side of the ReLU.
        inputs.update({key: sixteenths(*inputs[key].shape) for key in ("index_q", "index_keys")})
        options["index_scale"] = inputs["index_q"].shape[2:].numel() ** -0.5
    for name, most in most_sizes.items():
        if size <= most:
            drawn[name].check("triton", dtype)


@pytest.mark.gpu
@every_tiling
@pytest.mark.parametrize("group", [1, 64])
def test_bands(chosen_card, dtype, size, group):
    """Always several heads: a lone sink's gradient is one sum, which may cancel to nearly nothing."""
    names, kv_heads = (OVER_BANDS, 1) if group > 1 else ({"clip": 256, "hca": 512}, 8)
    check_all(names, dtype, size, time=330, kv_heads=kv_heads, group=group, block=2, top_k=9, window=261)


@pytest.mark.gpu
@every_tiling
@pytest.mark.parametrize("group", [12, 64])
def test_lists_of_keys(chosen_card, dtype, size, group):
    check_all(OVER_KEYS, dtype, size, time=300, group=group, block=2, top_k=144, window=5)


@pytest.mark.gpu
@every_tiling
@pytest.mark.parametrize(("group", "block"), [(16, 128), (40, 24)])
def test_lists_of_blocks(chosen_card, dtype, size, group, block):
    check_all(OVER_BLOCKS, dtype, min(size, 256), time=400, kv_heads=2, group=group, block=block, top_k=4)


@pytest.mark.parametrize("size", [128, 512])
def test_the_production_tiles_in_float16(size):
    """Few enough tokens for the interpreter."""
    check_all(OVER_BANDS, torch.float16, size, time=70, group=2, block=1, top_k=2, window=67)
    check_all(OVER_KEYS, torch.float16, size, time=4, group=70, block=1, top_k=70, window=2)


def test_keys_that_are_their_own_values_as_on_an_amd_card(monkeypatch):
    monkeypatch.setattr(gpu, "_query", lambda _: gpu.GpuInfo(304, 64 * 1024, nvidia=False))
    check_all({"hca": 64}, torch.float16, 64, time=20, group=2, block=2, top_k=2, window=7)


@pytest.mark.parametrize("small_card", [True])
def test_a_small_card_refuses_wide_heads_in_float32(chosen_card):
    with pytest.raises(ValueError, match="160 KiB of shared memory, and this GPU has 99"):
        cases(Shape(size=257))["hca"].solve("triton")


@pytest.mark.parametrize("width", [700, 4500])
def test_rows_of_scores(width):
    inputs = {"scores": small_integers(1, 5, width) + torch.randn(width).to(small_integers(1)).round(decimals=1)}
    inputs["positions"] = torch.tensor([[0, 99, width // 2, width - 2, width]]).to(inputs["scores"].device)
    options = {"backend": "triton", "top_k": 100, "block_size": 1}
    check(ops.compressed_sparse_attention_topk_selector, oracle.topk_selector, inputs, **options)


@pytest.mark.parametrize("width", [700, 2100])
def test_rows_of_the_loss(width):
    attention = {"q": draw(1, 5, 2, 8), "k": draw(1, width, 1, 8)}
    inputs = {"index_q": draw(1, 5, 1, 8), "index_keys": draw(1, width, 8), "lse": group_lse(**attention)}
    check(ops.minimax_sparse_attention_indexer_loss, oracle.msa_loss, inputs | attention, backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [4, 128])
def test_stages_without_products(dtype, block):
    names = dict.fromkeys(["hca_compress", "csa_compress", "block_max", "positions"], 512)
    check_all(names, dtype, 300, time=300, block=block)
