"""Packed documents and padded rows, against transformers' own code on each document alone."""

from itertools import accumulate

import pytest
import torch
from transformers import DataCollatorWithFlattening

from fla_layers import patch
from fla_layers.models.compat import CACHE_NAME
from tests.helpers import DEVICE
from tests.integrations.support import (
    MODELS,
    ONE_OF_EACH_RECURRENCE,
    assert_same,
    assert_same_gradients,
    both,
    cache_of,
    stock_model,
    tokens,
    with_cache,
)

LENGTHS = [9, 1, 2, 7, 5]  # two rows of 12, or one
SOME = [*ONE_OF_EACH_RECURRENCE, "falcon_h1-options", "mistral"]


def marks_of(kind, rows, lengths=LENGTHS):
    edges = [0, *accumulate(lengths)]
    marks = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths]).view(rows, -1),
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).view(rows, -1).int(),
        "cu_seq_lens_q": torch.tensor([0, *edges[:2], *edges[1:], edges[-1], edges[-1]], dtype=torch.int32),
    }
    return {name: x.to(DEVICE) for name, x in marks.items() if kind in (name, "all")}


@pytest.mark.parametrize("name", [name for name in MODELS if "-" not in name])
def test_packed_documents_have_the_logits_and_gradients_of_separate_runs(name):
    (model, oracle), ids = both(name), tokens(1, 16)
    ours = model(ids, labels=ids, **marks_of("position_ids", 1, [9, 7]))
    theirs = [oracle(document, labels=document, num_items_in_batch=14) for document in ids.split([9, 7], 1)]
    assert_same(ours.logits, torch.cat([output.logits for output in theirs], 1))
    (ours.loss + sum(output.loss for output in theirs)).backward()
    assert_same_gradients(model, oracle)


@pytest.mark.parametrize("name", SOME)
def test_every_kind_of_marks(name):
    (model, oracle), ids = both(name), tokens(1, 24)
    alone = [oracle(document, labels=document, num_items_in_batch=19) for document in ids.split(LENGTHS, 1)]
    logits, loss = torch.cat([output.logits for output in alone], 1), sum(output.loss for output in alone)
    for kind in ("position_ids", "seq_idx", "cu_seq_lens_q", "all"):
        for rows in (1, 2):
            batch, marks = ids.view(rows, -1), marks_of(kind, rows)
            assert_same(model(batch, **marks).logits.view(logits.shape), logits, f"{kind} in {rows} rows")
            assert_same(model(batch, labels=batch, return_logits=False, **marks).loss, loss, f"loss with {kind}")


def test_transformers_collator_with_positions_that_start_later():
    (model, oracle), documents = both("qwen3_5_text"), [tokens(5), tokens(3)]
    batch = DataCollatorWithFlattening()([{"input_ids": x.tolist()} for x in documents])
    batch = {name: x.to(DEVICE) for name, x in batch.items()}
    batch["position_ids"] += 2
    assert_same(model(**batch).logits[:, 5:], oracle(documents[1][None]).logits)


MASKS = {
    "left": [[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8],
    "right": [[1, 1, 1, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]],
    "gaps": [[0, 1, 1, 0, 0, 1, 1, 0], [1, 0, 1, 1, 1, 1, 0, 1]],
}


@pytest.mark.parametrize("name", [*ONE_OF_EACH_RECURRENCE, "granitemoehybrid-options", "falcon_h1-options"])
def test_padded_rows_equal_unpadded_ones_and_so_does_what_follows(name):
    (model, oracle), ids = both(name), tokens(2, 11)
    for side, rows in MASKS.items():
        mask = torch.tensor([[*row, 1, 1, 1] for row in rows], device=DEVICE)
        positions, real = (mask.cumsum(1) - 1).clamp_min(0), mask.bool()
        expected = torch.cat([oracle(row[keep][None]).logits[0] for row, keep in zip(ids, real, strict=True)])
        whole = model(ids, attention_mask=mask, position_ids=positions, use_cache=False)
        assert_same(whole.logits[real], expected, side)

        parts, cache = [], {}
        for start, end in ((0, 6), (6, 7), (7, 9), (9, 10), (10, 11)):
            inputs = dict(attention_mask=mask[:, :end], position_ids=positions[:, start:end], use_cache=True)
            output = model(ids[:, start:end], **inputs, **cache)
            parts, cache = [*parts, output.logits], with_cache(model, cache_of(output))
        assert_same(torch.cat(parts, 1)[real], expected, f"{side} with a cache")


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1-options", "gemma2"])
def test_packed_rows_with_padding(name):
    (model, oracle), ids = both(name), tokens(2, 10)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1, 1, 1, 0, 0]], device=DEVICE)
    positions = torch.tensor([[0, 0, 0, 1, 2, 3, 4, 5, 6, 0], [0, 1, 0, 2, 0, 1, 2, 3, 0, 0]], device=DEVICE)
    logits = model(ids, attention_mask=mask, position_ids=positions).logits[mask.bool()]
    documents = ids[mask.bool()].split([7, 1, 3, 4])
    assert_same(logits, torch.cat([oracle(document[None]).logits[0] for document in documents]))


def test_packed_attention_with_a_soft_cap_keeps_no_scores():
    (model, oracle), ids, shapes = both("gemma2"), tokens(1, 23), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape[-2:]) or x, lambda x: x):
        logits = model(ids, **marks_of("all", 1, [16, 7])).logits
    expected = torch.cat([oracle(document).logits for document in ids.split([16, 7], 1)], 1)
    (logits.square().sum() + expected.square().sum()).backward()
    assert_same(logits, expected)
    assert_same_gradients(model, oracle)
    assert (23, 23) not in shapes


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_gradients_flow_through_a_cache(name):
    (model, oracle), ids = both(name), tokens(2, 9)
    first = model(ids[:, :5], use_cache=True)
    second = model(ids[:, 5:], **with_cache(model, cache_of(first)))
    (second.logits.square().sum() + oracle(ids).logits[:, 5:].square().sum()).backward()
    assert_same_gradients(model, oracle)


def test_a_mask_for_each_query_serves_attention_and_positions_serve_the_recurrence():
    (model, oracle), ids, marks = both("qwen3_5_text"), tokens(1, 7), marks_of("all", 1, [3, 4])
    mask = (marks["seq_idx"][0, :, None] == marks["seq_idx"][0]).tril()[None, None]
    logits = model(ids, attention_mask=mask, position_ids=marks["position_ids"]).logits
    assert_same(logits[:, 3:], oracle(ids[:, 3:]).logits)
    for others in ({}, {"position_ids": torch.arange(7, device=DEVICE)[None]}):
        with pytest.raises(ValueError, match="attention_mask has 4 axes"):
            model(ids, attention_mask=mask, **others)
    with pytest.raises(ValueError, match="attention_mask has 4 axes"):
        model(ids, attention_mask={"full_attention": torch.ones_like(mask).tril(), "linear_attention": None}, **marks)
    assert_same(model(ids, attention_mask=torch.ones_like(mask).tril()).logits, oracle(ids).logits)


def test_a_llama_style_model_follows_the_callers_masks_and_positions():
    (model, oracle), ids = both("qwen3"), tokens(1, 5)
    tree = torch.ones(1, 1, 5, 5, dtype=torch.bool, device=DEVICE).tril()
    tree[..., 3:, 2] = False
    branches, jumps = torch.tensor([[[0, 1, 2, 2, 3]], [[0, 1, 7, 8, 20]]], device=DEVICE)
    by_type = {"full_attention": tree, "sliding_attention": tree}
    for mask, positions in ((tree, branches), (by_type, branches), (torch.ones_like(ids), jumps)):
        ours, theirs = (run(ids, attention_mask=mask, position_ids=positions, labels=ids) for run in (model, oracle))
        assert_same(ours.logits, theirs.logits)
        assert_same(ours.loss, theirs.loss, "loss")


def test_packed_documents_with_attention_weights_and_dropout():
    model, ids = patch(stock_model("qwen3_5_text", attention_dropout=0.5)), tokens(1, 7)
    model.set_attn_implementation("eager")
    marks = marks_of("seq_idx", 1, [3, 4])
    (weights,) = model(ids, output_attentions=True, **marks).attentions
    assert (weights[..., 3:, :3] == 0).all() and (weights[..., 6, 3:] > 0).all()
    assert not torch.equal(*(model.train()(ids, **marks).logits for _ in range(2)))


def test_a_mixer_called_by_itself_reads_its_own_marks():
    model, oracle = both("qwen3_5_text")
    x = torch.randn(1, 7, 32).to(DEVICE)
    ours = model.model.layers[0].linear_attn(x, **marks_of("cu_seq_lens_q", 1, [3, 4]))
    assert_same(ours[:, 3:], oracle.model.model.layers[0].linear_attn(x[:, 3:].double()))


def test_marks_that_cannot_be_honoured_are_refused():
    model, ids = patch(stock_model("qwen3_5_text")), tokens(1, 7)
    for kind in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        for asks in ({"use_cache": True}, {CACHE_NAME: cache_of(model(ids))}):
            with pytest.raises(ValueError, match="a row holds several documents"):
                model(ids, **asks, **marks_of(kind, 1, [3, 4]))
    with pytest.raises(ValueError, match="cu_seq_lens_q runs from 0 to 6"):
        model(ids, **marks_of("cu_seq_lens_q", 1, [3, 3]))
    with pytest.raises(ValueError, match="position_ids step back to several values"):
        model(ids, position_ids=torch.arange(7, device=DEVICE)[None] // 2)
    with pytest.raises(ValueError, match="position_ids jump forward"):
        model(ids, position_ids=2 * torch.arange(7, device=DEVICE)[None])


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="dynamic", factor=2.0),
        dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[3.0] * 4, original_max_position_embeddings=6),
    ],
    ids=["dynamic", "longrope"],
)
def test_a_document_that_would_change_the_others_rotary_frequencies_is_refused(rope):
    model, oracle = both("llama", max_position_embeddings=6, rope_parameters=rope | {"rope_theta": 1e4})
    ids = tokens(1, 10)
    assert_same(model(ids, **marks_of("position_ids", 1, [6, 4])).logits[:, 6:], oracle(ids[:, 6:]).logits)
    with pytest.raises(ValueError, match="reaches beyond position 6"):
        model(ids, **marks_of("seq_idx", 1, [7, 3]))
    assert_same(model(ids, **marks_of("cu_seq_lens_q", 1, [10])).logits, oracle(ids).logits)
