"""The indexer, selector, attention and indexer loss of compressed sparse attention."""

import pytest
import torch

from fla_layers.ops import compressed_sparse_attention_indexer_loss as indexer_loss
from fla_layers.ops import compressed_sparse_attention_lightning_indexer as lightning_indexer
from fla_layers.ops import compressed_sparse_attention_select as select
from fla_layers.ops import compressed_sparse_attention_shared_mqa as shared_mqa
from fla_layers.ops import compressed_sparse_attention_topk_selector as topk_selector
from fla_layers.ops import heavily_compressed_attention
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.covering import covering
from tests.ops.sparse import oracle
from tests.ops.sparse.harness import (
    assert_matches,
    check,
    draw,
    flags,
    lists,
    on_list_backends,
    small_integers,
    solve,
    table,
)

PACKED = [0, 0, 7, 7, 8, 19]


def indexer_inputs(batch, time, heads, size, count, draw=draw):
    return {"q": draw(batch, time, heads, size), "keys": draw(batch, count, size), "weights": draw(batch, time, heads)}


def attention_inputs(batch, time, heads, size, count, slots):
    inputs = {"q": draw(batch, time, heads, size), "entries": draw(batch, count, size)}
    return inputs | {"indices": lists(batch, time, slots, below=count)}


def loss_inputs(batch, time, heads, block, slots=None, index_heads=3, scale=None, cu_seqlens=None):
    """With the lse of an attention that has a window and a sink, so that heads weigh unequally."""
    inputs = attention_inputs(batch, time, heads, 24, time // block, slots or 1)
    others = {"tokens": draw(batch, time, 24), "window": 2, "sink": 2 * draw(heads), "scale": scale}
    others |= {"block_size": block, "cu_seqlens": cu_seqlens}
    if slots is None:
        del inputs["indices"]
    lse = (oracle.hca if slots is None else oracle.shared_mqa)(**inputs, **others)[1].float()
    q, keys, weights = indexer_inputs(batch, time, index_heads, 10, time // block).values()
    return {"index_q": q, "index_keys": keys, "weights": weights, "lse": lse} | inputs


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 13, 3, 24, 4), {"block_size": 3}),
        ((2, 13, 3, 24, 4), {"block_size": 3, "see_own_block": False, "scale": -0.3}),
        ((1, 70, 1, 8, 70), {"block_size": 1}),
        ((1, 5, 40, 8, 37), {}),
        ((1, 6, 2, 256, 3), {"block_size": 2, "scale": 0.05}),
        ((2, 3, 2, 8, 0), {"block_size": 4}),
    ],
    ids=str,
)
def test_lightning_indexer(backend, shape, options):
    check(lightning_indexer, oracle.lightning_indexer, indexer_inputs(*shape), backend=backend, **options)


def test_packed_lightning_indexer(backend):
    inputs = indexer_inputs(1, 19, 3, 8, 9) | {"cu_seqlens": table(PACKED)}
    check(lightning_indexer, oracle.lightning_indexer, inputs, backend=backend, block_size=2)


def test_a_product_of_exactly_zero_passes_no_gradient(backend):
    check(lightning_indexer, oracle.lightning_indexer, indexer_inputs(1, 9, 3, 2, 9, small_integers), backend=backend)


@covering(3, top_k=[1, 3, 20], see_own_block=[False, True])
def test_selector_gives_ties_to_the_lower_index(backend, top_k, see_own_block):
    options = {"top_k": top_k, "block_size": 2, "see_own_block": see_own_block}
    results = check(
        topk_selector, oracle.topk_selector, {"scores": small_integers(1, 12, 6)}, backend=backend, **options
    )
    assert results["result 0"].dtype == torch.int32


@covering(4, top_k=[1, 5, 9, 12], dtype=[torch.float16, torch.float32])
def test_selector_orders_zeros_infinities_and_nan(backend, dtype, top_k):
    scores = table([[[-0.0, 0.0, -torch.inf, torch.inf, -0.0, torch.nan, -1, -torch.nan, -torch.inf, 1, 9]]], dtype)
    indices = topk_selector(scores, top_k, 1, positions=table([[9]]), backend=backend)
    assert indices.flatten().tolist() == [5, 7, 3, 9, 0, 1, 4, 6, 2, 8, -1, -1][:top_k]


def test_selector_tells_neighbouring_floats_apart(backend):
    bits = torch.randperm(40).to(DEVICE, torch.int32) + table([[0x3F800000], [-0x40800000], [0x00800000]])
    inputs = {"scores": bits.view(torch.float32)[None], "positions": table([[39] * 3])}
    check(topk_selector, oracle.topk_selector, inputs, backend=backend, top_k=7, block_size=1)


@pytest.mark.parametrize(("scores", "top_k"), [(draw, 6), (small_integers, 6), (small_integers, 2100)])
def test_selector_on_rows_of_several_tiles(backend, scores, top_k):
    inputs = {"scores": scores(1, 3, 4500), "positions": table([[4499, 2048, 10**12]], torch.int64)}
    check(topk_selector, oracle.topk_selector, inputs, backend=backend, top_k=top_k, block_size=1)


@pytest.mark.parametrize("count", [0, 5])
def test_selector_copies_entries(backend, count):
    inputs = {"scores": draw(2, 4, count), "entries": draw(2, count, 6)}
    inputs["positions"] = table([[0, 3, 7, 50], [9, -1, 2, -9]])
    check(topk_selector, oracle.topk_selector, inputs, backend=backend, top_k=3, block_size=2)


@pytest.mark.parametrize(
    ("batch", "time", "block", "top_k", "see_own_block"),
    [(2, 9, 2, 3, False), (1, 36, 1, 34, True), (1, 3, 4, 2, True)],
)
def test_fused_selection_equals_the_stages(backend, batch, time, block, top_k, see_own_block):
    inputs = indexer_inputs(batch, time, 2, 3, time // block, small_integers)
    options = {"block_size": block, "see_own_block": see_own_block, "backend": backend}
    fused = check(select, oracle.csa_select, inputs, top_k=top_k, **options)["result 0"]
    scores = lightning_indexer(**inputs, **options)
    assert torch.equal(fused, topk_selector(scores, top_k, **options | {"backend": "torch"}))


def test_packed_selection(backend):
    inputs = indexer_inputs(1, 19, 2, 3, 9, small_integers) | {"cu_seqlens": table(PACKED)}
    check(select, oracle.csa_select, inputs, backend=backend, top_k=3, block_size=2)


@on_list_backends(
    "shape",
    [(2, 4, 3, 24, 5, 4), (1, 3, 3, 8, 40, 70), (1, 2, 40, 8, 5, 4), (1, 2, 2, 512, 5, 4), (1, 3, 2, 136, 5, 4)],
)
def test_shared_mqa_with_duplicates_and_indices_out_of_range(list_backend, shape):
    check(shared_mqa, oracle.shared_mqa, attention_inputs(*shape), backend=list_backend)


def test_shared_mqa_with_window_sink_and_mask(list_backend):
    inputs = attention_inputs(2, 5, 3, 8, 6, 4) | {"valid": flags(2, 5, 4), "tokens": draw(2, 5, 8), "sink": draw(3)}
    check(shared_mqa, oracle.shared_mqa, inputs, backend=list_backend, window=2, scale=0.7)


def test_shared_mqa_skips_what_is_not_listed(list_backend):
    inputs = attention_inputs(1, 3, 2, 8, 4, 4)
    inputs["indices"] = table([[[1, 2, 1, -1], [-1, 4, 2**32 + 1, -(2**63)], [2, 2**63 - 1, 2**32, 1]]], torch.int64)
    truth = solve(oracle.shared_mqa, inputs)
    inputs["entries"][:, [0, 3]] = torch.nan
    assert_matches(solve(shared_mqa, inputs, backend=list_backend), truth, torch.float32)


@pytest.mark.parametrize(("count", "slots"), [(0, 3), (3, 0)])
@pytest.mark.parametrize("window", [None, 2])
def test_shared_mqa_without_entries_or_slots(backend, count, slots, window):
    inputs = attention_inputs(1, 4, 2, 8, count, slots) | ({"tokens": draw(1, 4, 8)} if window else {})
    check(shared_mqa, oracle.shared_mqa, inputs, backend=backend, window=window)


def test_packed_shared_mqa(list_backend):
    inputs = attention_inputs(1, 12, 2, 8, 6, 6) | {"cu_seqlens": table([0, 0, 5, 5, 12]), "tokens": draw(1, 12, 8)}
    check(shared_mqa, oracle.shared_mqa, inputs, backend=list_backend, block_size=2, window=3)


def test_shared_mqa_on_each_tokens_own_copies(list_backend):
    inputs = {"q": draw(2, 3, 3, 8), "entries": draw(2, 3, 5, 8), "valid": flags(2, 3, 5), "sink": draw(3)}
    check(shared_mqa, oracle.shared_mqa, inputs, backend=list_backend)


def test_copies_from_the_selector_equal_its_indices():
    def chain(q, scores, entries, copy):
        indices, copies = topk_selector(scores, 3, 2, entries=entries)
        return shared_mqa(q, copies, valid=indices >= 0) if copy else shared_mqa(q, entries, indices)

    inputs = {"q": draw(2, 20, 3, 8), "scores": draw(2, 20, 10), "entries": draw(2, 10, 8)}
    assert_matches(solve(chain, inputs, copy=True), solve(chain, inputs, copy=False), torch.float32)


def test_selecting_everything_is_heavily_compressed_attention(backend):
    indices = select(**indexer_inputs(1, 9, 2, 8, 4), top_k=5, block_size=2, backend=backend)
    inputs = {"q": draw(1, 9, 3, 8), "entries": draw(1, 4, 8), "sink": draw(3)}
    dense = solve(heavily_compressed_attention, inputs, block_size=2, backend=backend)
    assert_matches(solve(shared_mqa, inputs, indices=indices, backend=backend), dense, torch.float32)


@pytest.mark.parametrize(("batch", "time", "heads", "slots", "index_heads"), [(2, 5, 3, 6, 3), (1, 4, 40, 70, 35)])
def test_sparse_loss(list_backend, batch, time, heads, slots, index_heads):
    inputs = loss_inputs(batch, time, heads, 1, slots, index_heads, scale=0.3)
    check(indexer_loss, oracle.csa_loss, inputs, backend=list_backend, block_size=1, index_scale=0.1, scale=0.3)


@pytest.mark.parametrize(
    ("batch", "time", "block", "see_own_block"), [(2, 9, 2, False), (1, 36, 1, True), (1, 3, 4, True)]
)
def test_warm_up_loss(backend, batch, time, block, see_own_block):
    options = {"block_size": block, "see_own_block": see_own_block, "index_scale": 0.2}
    check(indexer_loss, oracle.csa_loss, loss_inputs(batch, time, 2, block, index_heads=2), backend=backend, **options)


@pytest.mark.parametrize("slots", [None, 8])
def test_packed_and_masked_loss(backend, slots):
    boundaries = table([0, 0, 5, 5, 13])
    inputs = loss_inputs(1, 13, 2, 2, slots, cu_seqlens=boundaries) | {"mask": flags(1, 13), "cu_seqlens": boundaries}
    check(indexer_loss, oracle.csa_loss, inputs, backend=backend, block_size=2, index_scale=0.2)


def test_loss_over_no_token_is_zero(backend):
    inputs = loss_inputs(1, 6, 2, 2) | {"mask": table([[False] * 6], torch.bool)}
    assert not any(x.any() for x in solve(indexer_loss, inputs, block_size=2, backend=backend).values())


def test_loss_trains_only_the_indexer(backend):
    inputs = {name: x.requires_grad_() for name, x in loss_inputs(1, 6, 2, 2).items()}
    loss = indexer_loss(**inputs, block_size=2, backend=backend)
    loss.backward()
    assert [name for name, x in inputs.items() if x.grad is not None] == ["index_q", "index_keys", "weights"]
    with torch.no_grad():
        assert torch.equal(indexer_loss(**inputs, block_size=2, backend=backend), loss)


@pytest.mark.parametrize("name", ["index_q", "index_keys", "weights"])
def test_loss_trains_any_one_input(name):
    inputs = loss_inputs(1, 8, 2, 2)
    expected = solve(oracle.csa_loss, inputs, block_size=2)[f"gradient of {name}"]
    results = solve(indexer_loss, {name: inputs.pop(name)}, **inputs, block_size=2)
    assert_close(results[f"gradient of {name}"], expected, TOLERANCE[torch.float32])
