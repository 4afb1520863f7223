import pytest
import torch
from transformers import DataCollatorWithFlattening

from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.support import (
    EXACT,
    LOSS,
    every_model,
    gradients,
    make_model,
    make_tokens,
    separate_loss,
    with_and_without_softmax,
)

LENGTHS = [5, 1, 1, 9]


def separate_logits(model, tokens, lengths):
    return torch.cat([model(document).logits for document in tokens.split(lengths, 1)], 1)


@pytest.mark.parametrize(
    "marks",
    [
        {},
        {"return_position_ids": False, "return_seq_idx": True},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
        {"return_seq_idx": True, "return_flash_attn_kwargs": True},
    ],
    ids=["position_ids", "seq_idx", "cu_seq_lens_q", "all"],
)
@every_model
def test_a_flattened_batch_equals_separate_runs(mixers, marks):
    model, tokens = make_model(mixers=mixers), make_tokens(1, sum(LENGTHS))
    batch = DataCollatorWithFlattening(**marks)([{"input_ids": part.tolist()} for part in tokens[0].split(LENGTHS)])
    output = model(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()})
    assert_close(output.logits, separate_logits(model, tokens, LENGTHS), EXACT)

    targets = sum(LENGTHS) - len(LENGTHS)
    loss = sum(model(part, labels=part, num_items_in_batch=targets).loss for part in tokens.split(LENGTHS, 1))
    assert_close(gradients(model, output.loss), gradients(model, loss), TOLERANCE[torch.float32])


@every_model
def test_cu_seqlens_equals_separate_runs(mixers):
    model, tokens = make_model(mixers=mixers), make_tokens(1, 16)
    logits = model(tokens, cu_seqlens=torch.tensor([0, 5, 6, 7, 16])).logits
    assert_close(logits, separate_logits(model, tokens, LENGTHS), EXACT)


@with_and_without_softmax
def test_boundaries_count_through_several_rows(mixers):
    model, tokens = make_model(mixers=mixers), make_tokens(2, 8)
    output = model(tokens, cu_seq_lens_q=torch.tensor([0, 5, 8, 9, 16, 16]), output_hidden_states=True)
    assert_close(output.logits, separate_logits(model, tokens.view(1, 16), [5, 3, 1, 7]).view(2, 8, -1), EXACT)
    assert [hidden.shape for hidden in output.hidden_states] == [(2, 8, 64)] * 3


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mixer", ["gla", "cascade"])
# test_forward.py compiles a packed GLA model
@pytest.mark.slow_if(lambda mixer, compiled: compiled and mixer == "gla")
def test_several_packed_rows_with_padding_and_positions_from_two(mixer, compiled):
    torch.compiler.reset()
    model, tokens = make_model(num_hidden_layers=1, mixers=[mixer]).train(), make_tokens(2, 7)
    positions = torch.tensor([[2, 3, 4, 2, 3, 0, 0], [0, 2, 2, 3, 4, 5, 6]], device=DEVICE)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    logits = run(tokens, positions > 0, positions).logits
    actual = torch.cat([logits[:1, :5], logits[1:, 1:]], 1)
    expected = separate_logits(model, tokens[positions > 0][None], [3, 2, 1, 5])
    assert_close(actual, expected, EXACT)
    assert_close(gradients(model, actual.square().sum()), gradients(model, expected.square().sum()), EXACT)


@pytest.mark.parametrize(
    "positions",
    [[0, 0, 0, 1, 0, 2, 3], [1, 1, 0, 1, 1, 2, 3], [0, 1, 2, 3, 4, 5, 6], [9, 10, 11, 12, 13, 14, 15]],
    ids=str,
)
def test_positions_of_padded_rows_mark_no_documents(positions):
    model, tokens = make_model(), make_tokens(2, 7)
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1]] * 2, device=DEVICE)
    logits = model(tokens, mask, torch.tensor([positions], device=DEVICE), use_cache=True).logits
    assert_close(logits, model(tokens, mask).logits, EXACT)


@pytest.mark.parametrize(
    ("name", "marks"), [("position_ids", [[0, 1, 0, 1]]), ("seq_idx", [[0, 0, 1, 1]]), ("cu_seqlens", [0, 2, 4])]
)
@with_and_without_softmax
def test_packing_with_a_cache_is_refused(mixers, name, marks):
    model, marks = make_model(mixers=mixers), torch.tensor(marks, device=DEVICE)
    for call in ({"use_cache": True}, {"cache": model.new_cache()}):
        with pytest.raises(ValueError, match="packed documents came with a cache"):
            model(make_tokens(1, 4), **{name: marks}, **call)


@pytest.mark.parametrize("return_logits", [True, False])
@pytest.mark.parametrize("mark", ["position_ids", "seq_idx", "cu_seqlens", "cu_seq_lens_q"])
def test_no_document_is_scored_on_the_next_ones_first_token(mark, return_logits):
    model, tokens, lengths = make_model(), make_tokens(2, 8), [5, 3, 1, 7]
    marks = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths]).view(2, 8),
        "seq_idx": torch.arange(4).repeat_interleave(torch.tensor(lengths)).view(2, 8),
    }.get(mark, torch.tensor([0, 5, 8, 9, 16]))
    labels = tokens.clone()
    loss = model(tokens, labels=labels, return_logits=return_logits, **{mark: marks.to(DEVICE)}).loss
    expected = separate_loss(model, tokens.flatten().split(lengths))
    assert_close(loss, expected, LOSS)
    assert_close(gradients(model, loss), gradients(model, expected), LOSS)
    assert torch.equal(labels, tokens)


def test_a_count_of_labels_loses_the_first_tokens_too_or_is_refused():
    model, tokens = make_model(), make_tokens(1, 12)
    call = {"labels": tokens, "position_ids": torch.arange(4, device=DEVICE).repeat(1, 3)}
    expected = separate_loss(model, tokens.view(3, 4))
    for count in (12, torch.tensor(11), 9):  # as Trainer's releases count, and the right one
        assert_close(model(tokens, **call, num_items_in_batch=count).loss, expected, LOSS)
    assert_close(model(tokens, **call, num_items_in_batch=1).loss, 9 * expected, LOSS)
    with pytest.raises(ValueError, match="expected -100 there"):
        model(tokens, **call, num_items_in_batch=22)
    call["labels"] = tokens.masked_fill(call["position_ids"] == 0, -100)
    assert_close(model(tokens, **call, num_items_in_batch=18).loss, expected / 2, LOSS)


def test_positions_that_jump_forward_are_refused():
    model, tokens = make_model(), make_tokens(1, 6)
    positions = torch.tensor([[0, 1, 2, 8, 9, 10]], device=DEVICE)
    with pytest.raises(ValueError, match="position_ids jump forward"):
        model(tokens, position_ids=positions)
    marked = model(tokens, position_ids=positions, seq_idx=(positions > 2).long()).logits
    assert_close(marked, separate_logits(model, tokens, [3, 3]), EXACT)
