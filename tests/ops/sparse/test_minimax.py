"""The stages of MiniMax sparse attention, and its indexer loss."""

import pytest
import torch

from fla_layers.ops import attention
from fla_layers.ops import minimax_sparse_attention_block_max as block_max
from fla_layers.ops import minimax_sparse_attention_gathered_gqa as gathered_gqa
from fla_layers.ops import minimax_sparse_attention_indexer_loss as indexer_loss
from fla_layers.ops import minimax_sparse_attention_select as select
from fla_layers.ops import minimax_sparse_attention_select_topk_blocks as select_topk_blocks
from fla_layers.ops import minimax_sparse_attention_selected_token_positions as token_positions
from tests.helpers import TOLERANCE, assert_close, relative_error
from tests.ops.sparse import oracle
from tests.ops.sparse.cases import group_lse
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


def indexer_inputs(batch, time, keys, groups, size=3, draw=small_integers):
    return {"index_q": draw(batch, time, groups, size), "index_keys": draw(batch, keys, size)}


def attention_inputs(batch, time, keys, heads, kv_heads, size=24, value_size=10):
    stored = batch, keys, kv_heads
    return {"q": draw(batch, time, heads, size), "k": draw(*stored, size), "v": draw(*stored, value_size)}


def block_lists(batch, time, groups, top_k, keys, block):
    """The first slot is always a real block, so that few slots still make a test."""
    blocks = lists(batch, time, groups, top_k, below=-(-keys // block))
    blocks[..., 0] %= -(-keys // block)
    return blocks


def loss_inputs(batch, time, keys, heads, groups, block=1, top_k=None, **options):
    q, k, _ = attention_inputs(batch, time, keys, heads, groups).values()
    inputs = {"q": q, "k": k} | ({"blocks": block_lists(batch, time, groups, top_k, keys, block)} if top_k else {})
    lse = group_lse(**inputs, block_size=block, **options).float()
    return indexer_inputs(batch, time, keys, groups, 10, draw) | inputs | {"lse": lse}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("time", "keys", "block"), [(7, 7, 1), (11, 11, 3), (5, 50, 24), (3, 300, 140), (6, 4, 40)])
def test_block_max_and_its_gradient_among_ties(backend, time, keys, block, causal):
    inputs = {"scores": (3 * draw(2, time, 2, keys)).round()}
    check(block_max, oracle.block_max, inputs, backend=backend, block_size=block, causal=causal)


def test_block_max_at_given_positions(backend):
    inputs = {"scores": draw(2, 3, 2, 10), "positions": table([[0, 4, 9], [-1, 50, 3]])}
    check(block_max, oracle.block_max, inputs, backend=backend, block_size=4)


def test_block_max_keeps_nan_and_infinities_in_their_blocks(backend):
    inf, nan = torch.inf, torch.nan
    scores = table([[[[1, nan, -inf, -inf, inf, 2, -3, nan]]]], torch.float32)
    peaks = block_max(scores, 2, positions=table([[6]]), backend=backend)
    torch.testing.assert_close(peaks.flatten(), table([nan, -inf, inf, -3], torch.float32), equal_nan=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "top_k"), [(6, 1), (6, 3), (6, 9), (1, 2), (0, 2)])
def test_top_blocks(backend, count, top_k, causal):
    inputs = {"block_scores": small_integers(2, 3, 2, count), "local_block": table([[0, 2, 5], [-4, 4, 70]])}
    check(select_topk_blocks, oracle.select_topk_blocks, inputs, backend=backend, top_k=top_k, causal=causal)


@pytest.mark.parametrize(("causal", "expected"), [(True, [2, 1, 0, -1]), (False, [2, 1, 4, 3])])
def test_the_local_block_comes_first_whatever_its_score(backend, causal, expected):
    scores = table([[[[0, 5, -9, 3, 5]]]], torch.float32)
    assert select_topk_blocks(scores, 4, table([[2]]), causal=causal, backend=backend).flatten().tolist() == expected


@pytest.mark.parametrize(("block", "length"), [(1, 6), (3, 20), (70, 150), (4, 0)])
@pytest.mark.parametrize("positions", [None, [[0, 2, 4, 8, 500], [-1, 1, 3, 70, 19]]], ids=["last", "given"])
def test_token_positions(backend, block, length, positions):
    inputs = {"blocks": lists(2, 5, 2, 3, below=length // block + 1)}
    options = {"block_size": block, "length": length, "positions": table(positions)}
    results = check(token_positions, oracle.token_positions, inputs, backend=backend, **options)
    assert [x.dtype for x in results.values()] == [torch.int32, torch.bool]


def test_huge_blocks_do_not_wrap_into_range(backend):
    inputs = {"blocks": table([[[[2**30, 2**32, 2**62, -(2**63), 1]]]], torch.int64)}
    check(token_positions, oracle.token_positions, inputs, backend=backend, block_size=4, length=9)


@pytest.mark.parametrize(
    ("batch", "time", "keys", "groups", "block", "top_k"),
    [
        (2, 7, 7, 1, 2, 3), (1, 3, 70, 3, 1, 40), (1, 4, 66, 2, 16, 3), (1, 4, 98, 2, 24, 3), (1, 3, 211, 1, 70, 3),
        (1, 5, 5, 2, 2, 1), (1, 5, 5, 2, 8, 2),
    ],
)  # fmt: skip
def test_fused_selection_equals_the_stages(backend, batch, time, keys, groups, block, top_k):
    inputs = indexer_inputs(batch, time, keys, groups)
    fused = check(select, oracle.msa_select, inputs, backend=backend, top_k=top_k, block_size=block)["result 0"]
    peaks = block_max(torch.einsum("btgd,bsd->btgs", *inputs.values()), block, backend=backend)
    local = table([list(range(keys - time, keys))] * batch) // block
    assert torch.equal(fused, select_topk_blocks(peaks, top_k, local, backend="torch"))


def test_selection_across_tiles_of_queries(backend):
    check(select, oracle.msa_select, indexer_inputs(1, 40, 40, 1, 24, draw), backend=backend, top_k=3, block_size=12)


def test_packed_selection(backend):
    inputs = indexer_inputs(1, 19, 19, 1) | {"cu_seqlens": table([0, 0, 7, 7, 8, 19])}
    check(select, oracle.msa_select, inputs, backend=backend, top_k=3, block_size=2)


@on_list_backends(
    ("shape", "slots"),
    [((2, 2, 9, 6, 2), 5), ((1, 3, 50, 1, 1), 70), ((1, 3, 2, 40, 1), 8), ((1, 2, 9, 2, 1, 136, 256), 8)],
    ids=str,
)
def test_attention_to_positions(list_backend, shape, slots):
    batch, time, keys, _, kv_heads = shape[:5]
    selected = lists(batch, time, kv_heads, slots, below=keys)
    inputs = attention_inputs(*shape) | {"selected": selected, "valid": flags(*selected.shape)}
    check(gathered_gqa, oracle.gathered_gqa, inputs, backend=list_backend)


@on_list_backends(("time", "keys", "block", "top_k"), [(4, 4, 1, 5), (3, 40, 3, 12), (3, 31, 15, 3)])
def test_attention_to_small_blocks(list_backend, time, keys, block, top_k):
    inputs = attention_inputs(1, time, keys, 6, 2) | {"selected": block_lists(1, time, 2, top_k, keys, block)}
    check(gathered_gqa, oracle.gathered_gqa, inputs, backend=list_backend, block_size=block, scale=0.3)


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((2, 2, 33, 6, 2), 16), ((1, 20, 20, 3, 1), 16), ((1, 4, 50, 2, 2), 24), ((1, 4, 130, 3, 1), 64),
        ((1, 3, 141, 40, 1), 70), ((1, 3, 20, 2, 1, 256, 136), 16), ((1, 3, 3, 2, 1), 128),
    ],
    ids=str,
)  # fmt: skip
def test_attention_to_large_blocks(backend, shape, block):
    batch, time, keys, _, kv_heads = shape[:5]
    inputs = attention_inputs(*shape) | {"selected": block_lists(batch, time, kv_heads, 3, keys, block)}
    check(gathered_gqa, oracle.gathered_gqa, inputs, backend=backend, block_size=block)


@on_list_backends(("block", "longest"), [(None, 6), (2, 6), (16, 18)])
def test_packed_attention(list_backend, block, longest):
    time = 3 + longest
    inputs = attention_inputs(1, time, time, 2, 1) | {"cu_seqlens": table([0, 0, 3, 3, time])}
    inputs["selected"] = block_lists(1, time, 1, 3, longest, block or 1)
    check(gathered_gqa, oracle.gathered_gqa, inputs, backend=list_backend, block_size=block)


@pytest.mark.parametrize(("time", "keys", "block", "top_k"), [(40, 40, 20, 2), (2, 700, 1, 600)])
def test_blocks_with_many_readers_and_lists_with_many_slots(backend, time, keys, block, top_k):
    inputs = attention_inputs(1, time, keys, 9, 1) | {"selected": block_lists(1, time, 1, top_k, keys, block)}
    check(gathered_gqa, oracle.gathered_gqa, inputs, backend=backend, block_size=block)


@pytest.mark.parametrize("block", [2, 16])
def test_blocks_that_are_not_listed_are_never_read(list_backend, block):
    inputs = attention_inputs(1, 2, 3 * block, 2, 1)
    inputs["selected"] = table([[[[1, -1, 2**32]], [[2**62, 1, 3]]]], torch.int64)
    truth = solve(oracle.gathered_gqa, inputs, block_size=block)
    for name in "kv":
        inputs[name][:, :block] = inputs[name][:, -block:] = torch.nan
    assert_matches(solve(gathered_gqa, inputs, block_size=block, backend=list_backend), truth, torch.float32)


@pytest.mark.parametrize("block", [3, 16])
def test_expanded_positions_equal_their_blocks(backend, block):
    keys = 3 * block + 2
    blocks = select(**indexer_inputs(1, 3, keys, 1), top_k=3, block_size=block, backend=backend)
    positions, valid = token_positions(blocks, block, keys, backend=backend)
    inputs = attention_inputs(1, 3, keys, 3, 1)
    staged = solve(gathered_gqa, inputs, selected=positions, valid=valid, backend=backend)
    assert_matches(
        staged, solve(gathered_gqa, inputs, selected=blocks, block_size=block, backend=backend), torch.float32
    )


def test_equals_causal_attention_until_blocks_are_left_out(backend):
    blocks = select(**indexer_inputs(1, 10, 10, 1), top_k=3, block_size=3, backend=backend)
    inputs = attention_inputs(1, 10, 10, 3, 1)
    sparse = gathered_gqa(**inputs, selected=blocks, block_size=3, backend=backend)
    for x, dense in zip(sparse, attention(**inputs, causal=True, backend="torch"), strict=True):
        assert_close(x[:, :9], dense[:, :9], TOLERANCE[torch.float32])
        assert relative_error(x[:, 9], dense[:, 9]) > 1e-2


@on_list_backends(
    ("shape", "block", "top_k"),
    [((2, 2, 9, 6, 2), 2, 4), ((1, 3, 50, 40, 1), 24, 3), ((1, 2, 141, 2, 2), 70, 2)],
    ids=str,
)
def test_sparse_loss(list_backend, shape, block, top_k):
    inputs = loss_inputs(*shape, block, top_k, scale=0.3)
    check(indexer_loss, oracle.msa_loss, inputs, backend=list_backend, block_size=block, scale=0.3, index_scale=0.5)


@pytest.mark.parametrize("shape", [(2, 5, 5, 6, 2), (1, 36, 36, 1, 1), (1, 3, 70, 2, 2)], ids=str)
def test_warm_up_loss(backend, shape):
    check(indexer_loss, oracle.msa_loss, loss_inputs(*shape), backend=backend)


@pytest.mark.parametrize(("block", "top_k"), [(1, None), (2, 5), (16, 2)])
def test_packed_and_masked_loss(backend, block, top_k):
    boundaries = table([0, 0, 3, 3, 9])
    inputs = loss_inputs(1, 9, 9, 2, 1, block, top_k, cu_seqlens=boundaries) | {"mask": flags(1, 9)}
    check(indexer_loss, oracle.msa_loss, inputs, backend=backend, block_size=block, cu_seqlens=boundaries)


def test_an_indexer_that_predicts_the_attention_has_no_loss(backend):
    q, k, _ = attention_inputs(1, 9, 9, 1, 1).values()
    lse = attention(q, k, k, causal=True, backend="torch")[1]
    assert abs(indexer_loss(q, k[:, :, 0], q, k, lse, backend=backend)) < 1e-6


def test_loss_trains_only_the_indexer(backend):
    inputs = {name: x.requires_grad_() for name, x in loss_inputs(1, 6, 6, 2, 1).items()}
    loss = indexer_loss(**inputs, backend=backend)
    loss.backward()
    assert [name for name, x in inputs.items() if x.grad is not None] == ["index_q", "index_keys"]
    with torch.no_grad():
        assert torch.equal(indexer_loss(**inputs, backend=backend), loss)
