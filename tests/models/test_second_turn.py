"""`generate` with a given cache equals `generate` without one, and reads no token twice unless it says so."""

import pytest
import torch

from tests.helpers import assert_close
from tests.models.support import every_model, left_padded, make_model, make_tokens, with_and_without_softmax

TURN = {"max_new_tokens": 4, "suppress_tokens": [0], "return_dict_in_generate": True, "output_logits": True}
BEAMS = {"num_beams": 3}
LOOKUP = {"prompt_lookup_num_tokens": 3}
ONLY_WITH_A_CACHE = ("prompt_lookup_num_tokens", "prefill_chunk_size", "assistant_model")


def turn(model, tokens, **options):
    torch.manual_seed(1)
    return model.generate(tokens, **{"attention_mask": (tokens != 0).long()} | TURN | options)


def with_reply(output):
    return torch.cat([output.sequences, make_tokens(len(output.sequences), 3)], 1)


def tokens_skipped(model, tokens, cache, name="cache", **options):
    """Checks a turn against one without a cache, and returns how many tokens it took from `cache`."""
    uncached = {option: value for option, value in options.items() if option not in ONLY_WITH_A_CACHE}
    expected, held = turn(model, tokens, use_cache=False, **uncached), []
    with model.register_forward_pre_hook(lambda *_: held.append(cache.get_seq_length())):
        output = turn(model, tokens, **{name: cache}, **options)
    assert torch.equal(output.sequences, expected.sequences)
    assert_close(torch.stack(output.logits), torch.stack(expected.logits), 1e-6)
    assert cache.get_seq_length() == output.sequences.shape[1] - 1
    return held[0]


@pytest.mark.parametrize(("name", "padded"), [("cache", False), ("past_key_values", True)])
@every_model
def test_the_returned_cache_continues(mixers, name, padded, logged):
    model = make_model(mixers=mixers)
    first = turn(model, left_padded(2, 7)["input_ids"] if padded else make_tokens(2, 7))
    assert tokens_skipped(model, with_reply(first), first["past_key_values"], name) == 10
    assert "whole text again" not in logged()


@pytest.mark.parametrize(
    ("batch_size", "first_turn", "second_turn"),
    [
        (2, {}, BEAMS),
        (2, {}, {"do_sample": True, "num_return_sequences": 2}),
        (2, {"prefill_chunk_size": 2}, {"prefill_chunk_size": 3}),
        (1, {}, LOOKUP),
        (1, LOOKUP, LOOKUP),
        (1, LOOKUP, BEAMS),
    ],
    ids=str,
)
@with_and_without_softmax
def test_every_way_of_decoding_starts_from_a_cache(mixers, batch_size, first_turn, second_turn):
    model = make_model(mixers=mixers)
    first = turn(model, left_padded(batch_size, 7)["input_ids"], **first_turn)
    assert tokens_skipped(model, with_reply(first), first["past_key_values"], **second_turn) == 10


@with_and_without_softmax
def test_an_assistant_joins_in_the_second_turn(mixers):
    model = make_model(mixers=mixers)
    first = turn(model, make_tokens(1, 7))
    assert tokens_skipped(model, with_reply(first), first["past_key_values"], assistant_model=make_model()) == 10


@with_and_without_softmax
def test_one_cached_row_starts_a_whole_batch(mixers):
    model, start = make_model(mixers=mixers), make_tokens(1, 6)
    tokens = torch.cat([start.expand(3, -1), make_tokens(3, 2)], 1)
    assert tokens_skipped(model, tokens, model(start)["past_key_values"]) == 6


@pytest.mark.parametrize("second_turn", [{}, BEAMS], ids=str)
@with_and_without_softmax
def test_after_beam_search_the_text_is_read_again(mixers, second_turn, logged):
    model = make_model(mixers=mixers)
    first = turn(model, make_tokens(2, 7), **BEAMS)
    assert tokens_skipped(model, with_reply(first), first["past_key_values"], **second_turn) == 0
    assert "running beams" in logged()


@pytest.mark.parametrize(("padding", "skipped"), [("hidden", 0), ("moved left", 0), ("kept as text", 10)])
@with_and_without_softmax
def test_a_batch_in_which_a_row_ended_early(mixers, padding, skipped, logged):
    model, prompt = make_model(mixers=mixers), make_tokens(2, 7)
    ends_first_row = [lambda *_, **__: torch.tensor([True, False], device=prompt.device)]
    first = turn(model, prompt, eos_token_id=0, stopping_criteria=ends_first_row)
    tokens = with_reply(first)
    assert (tokens == 0).sum(1).tolist() == [3, 0]
    if padding == "moved left":
        tokens = tokens.gather(1, (tokens != 0).long().argsort(stable=True))
    options = {"attention_mask": torch.ones_like(tokens)} if padding == "kept as text" else {}
    assert tokens_skipped(model, tokens, first["past_key_values"], **options) == skipped
    assert ("attention_mask differs" in logged()) == (skipped == 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tokens: tokens.flip(0), "other tokens"),
        (lambda tokens: torch.cat([tokens[:, :9], tokens[:, 9:] % 49 + 1], 1), "other tokens"),
        (lambda tokens: tokens[:1], "2 rows, not 1"),
    ],
    ids=["rows swapped", "last cached token edited", "row left out"],
)
def test_a_changed_text_is_read_again(change, reason, logged):
    model = make_model()
    first = turn(model, make_tokens(2, 7))
    assert tokens_skipped(model, change(with_reply(first)), first["past_key_values"]) == 0
    assert reason in logged()


def test_assisted_decoding_reads_the_text_again_for_its_hidden_states(logged):
    model = make_model()
    first = turn(model, make_tokens(1, 7))
    assert tokens_skipped(model, with_reply(first), first["past_key_values"], output_hidden_states=True, **LOOKUP) == 0
    assert "hidden states" in logged()


def test_the_noted_text_follows_forks_and_drops():
    model = make_model()
    first = turn(model, make_tokens(2, 7), cache=model.new_cache(rollback=2))
    cache = first["past_key_values"].fork([1, 0, 1])
    cache.drop(2)
    tokens = torch.cat([first.sequences[[1, 0, 1], :8], make_tokens(3, 4)], 1)
    model(tokens[:, 8:10], cache=cache)
    assert tokens_skipped(model, tokens, cache) == 10


@pytest.mark.parametrize("padded", [False, True])
def test_new_tokens_alone_continue_a_cache_or_are_refused(padded):
    model = make_model()
    first = turn(model, left_padded(2, 7)["input_ids"] if padded else make_tokens(2, 7))
    tokens, cache = with_reply(first), first["past_key_values"]
    mask = (tokens != 0).long()
    with pytest.raises(ValueError, match=r"attention_mask differs.*Pass the whole text"):
        turn(model, tokens[:, 10:], attention_mask=mask * (tokens != tokens[1, 0]), cache=cache)
    second = turn(model, tokens[:, 10:], attention_mask=mask, cache=cache)
    assert torch.equal(second.sequences, turn(model, tokens, use_cache=False).sequences[:, 10:])
