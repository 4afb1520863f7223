"""A model's cache knows what it has read, and is never continued half advanced or advanced twice."""

import random
from copy import copy, deepcopy
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from fla_layers import shared_prefix_generate, shared_prefix_logprobs
from fla_layers.models import transcript
from fla_layers.models.shared_prefix import tree
from tests.helpers import assert_close
from tests.models.support import EXACT, HYBRID, LOSS, gradients, make_model, make_tokens
from tests.models.test_second_turn import TURN, tokens_skipped, turn
from tests.models.test_sparse_mixers import MIXERS

EVERY_CACHE = {"mixers": ["gla", "cascade", MIXERS["msa"]], "num_hidden_layers": 3}


def by_shared_prefixes(model, tokens):
    return shared_prefix_generate(model, tokens, **TURN | {"max_new_tokens": 1})["past_key_values"]


def in_pieces(model, tokens):
    cache = model.model(tokens[:, :2])["past_key_values"]
    model(inputs_embeds=model.model.embeddings(tokens[:, 2:4]), cache=cache)
    return model(tokens[:, 4:], cache=copy(cache))["past_key_values"]


READERS = {
    "forward": lambda model, tokens: model(tokens)["past_key_values"],
    "embeddings": lambda model, tokens: model(inputs_embeds=model.model.embeddings(tokens))["past_key_values"],
    "generate": lambda model, tokens: turn(model, tokens, max_new_tokens=1)["past_key_values"],
    "shared prefixes": by_shared_prefixes,
    "in pieces": in_pieces,
}


@pytest.mark.parametrize("changed", [None, 0, 3, 5])
@pytest.mark.parametrize("reader", READERS)
def test_generate_continues_only_the_text_that_was_read(reader, changed):
    model, text = make_model(), make_tokens(2, 9)
    cache = READERS[reader](model, text[:, :6])
    if changed is not None:
        text[1, changed] = text[1, changed] % 49 + 1  # in place, so a cache that kept a view would agree
    assert tokens_skipped(model, text, cache) == (6 if changed is None else 0)


@pytest.mark.parametrize("reader", ["forward", "embeddings"])
@pytest.mark.parametrize("changed", [False, True])
def test_a_text_of_embeddings_is_compared_too(reader, changed, logged):
    model, text = make_model(), make_tokens(2, 9)
    cache, embeddings = READERS[reader](model, text[:, :6]), model.model.embeddings(text).detach()
    embeddings[1, 2, 7] += 0.5 * changed
    actual, expected = (model.generate(inputs_embeds=embeddings, **TURN, **given) for given in ({"cache": cache}, {}))
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), 1e-6)
    assert ("other tokens" in logged()) == changed


def test_padding_in_other_places_is_noticed():
    model, text = make_model(), make_tokens(1, 9)
    mask, moved = (torch.arange(9, device=text.device)[None] != place for place in (1, 2))
    cache = model(text[:, :6], mask[:, :6])["past_key_values"]
    with pytest.raises(ValueError, match="attention_mask differs"):
        model(text[:, 6:], moved, cache=cache)
    assert tokens_skipped(model, text, cache.detach(), attention_mask=moved) == 0
    text[0, 1] = 0
    assert tokens_skipped(model, text, cache, attention_mask=mask) == 6


@pytest.mark.parametrize("seed", range(10))
def test_a_long_transcript_is_of_bounded_size_and_notices_any_change(monkeypatch, seed):
    monkeypatch.setattr(transcript, "KEPT_TOKENS", 4)
    draw, read = random.Random(seed), transcript.Transcript.empty(3, torch.device("cpu"))
    text, mask, end = torch.randint(3, (3, 80)), torch.rand(3, 80) < 0.8, 0
    while end < 70:
        start, end = end, end + draw.randint(1, 10)
        read = read.after(text[:, start:end], mask[:, start:end], rollback=2)
        dropped, rows = draw.randint(0, 1), torch.tensor(draw.sample(range(3), 3))
        read, end, text, mask = read.without(dropped).fork(rows), end - dropped, text[rows], mask[rows]
        assert read.latest.shape[1] <= 8
    assert read.has_mask(mask) and read.common_length(text, mask, None) == end
    for t in range(end):
        row, other_text, other_mask = draw.randrange(3), text.clone(), mask.clone()
        other_text[row, t], other_mask[row, t] = text[row, t] + 1, ~mask[row, t]
        assert (read.common_length(other_text, mask, None) <= t) == mask[row, t]
        assert not read.has_mask(other_mask)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("where", ["model.layers.0.mlp", "model.layers.1", "model.norm", "lm_head"])
def test_after_a_failed_call_the_cache_is_refused_until_reset(where, with_gradients):
    model, text = make_model(mixers=HYBRID), make_tokens(2, 9)
    with torch.set_grad_enabled(with_gradients):
        cache = model(text[:, :4])["past_key_values"]
        with model.get_submodule(where).register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(text[:, 4:7], cache=cache)
        for derived in (cache, cache.fork([1, 0]), cache.detach()):
            with pytest.raises(ValueError, match=r"a call failed .* Call reset"):
                model(text[:, 4:7], cache=derived)
        assert tokens_skipped(model, text, cache.detach()) == 0
        cache.reset()
        assert_close(model(text, cache=cache).logits, model(text).logits, EXACT)


def test_bad_arguments_leave_the_cache_whole():
    model, text = make_model(mixers=HYBRID), make_tokens(2, 9)
    cache, new = model(text[:, :4])["past_key_values"], text[:, 4:]
    calls = {"input_ids": new[:1], "labels": text, "attention_mask": new + 1, "position_ids": new * 0}
    for name, value in (calls | {"cache_position": torch.arange(2, 7)}).items():
        with pytest.raises(ValueError, match="expected"):
            model(**{"input_ids": new, name: value}, cache=cache)
    assert_close(model(new, cache=cache, cache_position=torch.arange(4, 9)).logits, model(text).logits[:, 4:], EXACT)


def wrapped(parts, implementation=CheckpointImpl.NO_REENTRANT):
    torch.manual_seed(0)
    model, wrap = make_model(**EVERY_CACHE), partial(checkpoint_wrapper, checkpoint_impl=implementation)
    for index, block in enumerate(model.model.layers):
        if "mixers" in parts:
            block.attn = wrap(block.attn)
        if "blocks" in parts:
            model.model.layers[index] = wrap(block)
    return model


@pytest.mark.parametrize("parts", ["blocks", "mixers", "blocks and mixers"])
def test_wrapped_parts_carry_a_cache_with_its_gradients(monkeypatch, parts):
    text, results = make_tokens(2, 14), []
    monkeypatch.setattr(tree, "MIN_SAVED_TOKENS", 1)
    text[1, :5] = text[0, :5]
    for model in (wrapped(""), wrapped(parts)):
        cache = model.new_cache()
        loss = sum(model(piece, cache=cache).logits.square().mean() for piece in text[:, :11].split([6, 1, 4], 1))
        loss.backward(retain_graph=True)
        plain = (
            gradients(model, model(text, labels=text).loss),
            gradients(model, shared_prefix_logprobs(model, text).sum()),
        )
        results.append([gradients(model, loss), *plain, model(text[:, 11:], cache=cache).logits])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, EXACT)


def test_reentrant_wrappers_work_in_evaluation_mode_and_refuse_a_carried_cache():
    plain, model, text = wrapped(""), wrapped("blocks", CheckpointImpl.REENTRANT), make_tokens(2, 14)
    output = model(text)
    output.logits.square().mean().backward()
    actual = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert_close(actual, gradients(plain, plain(text).logits.square().mean()), LOSS)
    with pytest.raises(ValueError, match="reentrant checkpointing came with a cache"):
        model(text, cache=output["past_key_values"])


@pytest.mark.parametrize("compiled", ["model", "blocks"])
@pytest.mark.slow_if(lambda compiled: compiled == "blocks")
def test_wrappers_and_the_compiler_together_carry_a_cache(compiled):
    plain, text, results = make_model(num_hidden_layers=1), make_tokens(2, 9), []
    model = deepcopy(plain)
    model.model.layers[0] = checkpoint_wrapper(block := model.model.layers[0])
    torch.compiler.reset()
    (model if compiled == "model" else block).compile(backend="eager")
    for each in (plain, model):
        cache = each(text[:, :5])["past_key_values"]
        results.append(gradients(each, each(text[:, 5:], cache=cache).logits.square().mean()))
    assert_close(*results, EXACT)


def test_a_block_under_no_grad_is_no_checkpoint_and_a_frozen_model_keeps_its_reserved_memory():
    model, text = make_model(mixers=HYBRID), make_tokens(2, 9)
    model.model.layers[0].forward = torch.no_grad()(model.model.layers[0].forward)
    cache = model(text[:, :7])["past_key_values"]
    assert_close(model(text[:, 7:8], cache=cache).logits, model(text).logits[:, 7:8], EXACT)
    cache = cache.detach()
    cache.reserve(500)
    reserved = cache.nbytes
    model.requires_grad_(False)(text[:, 8:], cache=cache)
    assert cache.nbytes == reserved


def test_a_checkpoint_around_the_model_refuses_a_cache_from_outside():
    model, text = make_model(), make_tokens(2, 5)
    logits = checkpoint(model, text, cache=model.new_cache(), use_reentrant=False).logits
    with pytest.raises(RuntimeError, match="activation checkpointing runs a call again"):
        logits.sum().backward()
    logits = checkpoint(model, text, use_reentrant=False).logits
    assert_close(gradients(model, logits.sum()), gradients(model, model(text).logits.sum()), EXACT)
