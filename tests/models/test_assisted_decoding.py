from copy import deepcopy

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.helpers import DEVICE, relative_error
from tests.models.support import (
    VOCAB_SIZE,
    every_model,
    greedy_by_full_passes,
    left_padded,
    make_model,
    make_tokens,
    with_and_without_softmax,
)


def make_llama():
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.eos_token_id = None
    return LlamaForCausalLM(config).to(DEVICE, torch.float64).eval()


def guessing(assistant, tokens):
    assistant.generation_config.update(num_assistant_tokens=tokens, assistant_confidence_threshold=0.0)
    return assistant


@torch.no_grad()
def slightly_off(model):
    assistant = deepcopy(model)
    assistant.lm_head.weight.add_(0.1 * torch.randn(assistant.lm_head.weight.shape).to(DEVICE))
    return guessing(assistant, 4)


def letter_tokenizer(*merges):
    letters = [chr(ord("A") + index) for index in range(VOCAB_SIZE)] + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(letters)}, list(merges)))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("chunk_size", [None, 2])
@every_model
def test_right_guesses_are_kept_and_wrong_ones_taken_back(mixers, chunk_size):
    model, batch, calls = make_model(mixers=mixers), left_padded(1, 9), []
    expected, assistant = greedy_by_full_passes(model, batch["input_ids"][:, 4:], 12), slightly_off(model)
    model.register_forward_hook(lambda *_: calls.append(1))
    output = model.generate(**batch, max_new_tokens=12, assistant_model=assistant, prefill_chunk_size=chunk_size)
    assert torch.equal(output[:, 4:], expected)
    assert 3 < len(calls) < 12


@every_model
def test_prompt_lookup(mixers):
    model, prompt = make_model(mixers=mixers), make_tokens(1, 5).repeat(1, 3)
    output = model.generate(prompt, max_new_tokens=6, prompt_lookup_num_tokens=3)
    assert torch.equal(output, greedy_by_full_passes(model, prompt, 6))


@with_and_without_softmax
def test_assisting_and_being_assisted_by_llama(mixers):
    ours, llama, prompt = make_model(mixers=mixers), make_llama(), make_tokens(1, 6)
    for model, assistant in ((ours, llama), (llama, ours)):
        output = model.generate(prompt, max_new_tokens=6, assistant_model=guessing(assistant, 3))
        assert torch.equal(output, greedy_by_full_passes(model, prompt, 6))


@with_and_without_softmax
def test_an_assistant_with_another_tokenizer(mixers):
    merges = [(first, second) for first in "BCDEFGHIJK" for second in "BCDEFGHIJK"]
    model, prompt = make_model(mixers=mixers, pad_token_id=None), make_tokens(1, 14) % 10 + 1
    assistant = guessing(make_model(mixers=mixers, vocab_size=VOCAB_SIZE + len(merges), pad_token_id=None), 3)
    tokenizers = {"tokenizer": letter_tokenizer(), "assistant_tokenizer": letter_tokenizer(*merges)}
    options = {"max_new_tokens": 12, "suppress_tokens": [0, *range(11, VOCAB_SIZE)]}
    errors, guess = [], assistant.generate

    def checked_guess(**call):
        guesses = guess(**call, output_logits=True)
        errors.append(relative_error(guesses.logits[0], assistant(call["input_ids"]).logits[:, -1]))
        return guesses

    assistant.generate = checked_guess
    output = model.generate(prompt, assistant_model=assistant, **tokenizers, **options)
    assert torch.equal(output, model.generate(prompt, use_cache=False, **options))
    assert len(errors) > 3 and max(errors) < 1e-6


@pytest.mark.parametrize("guesser", ["assistant", "prompt lookup"])
def test_any_number_of_guesses_can_be_taken_back(guesser):
    model, prompt = make_model(num_hidden_layers=1), make_tokens(1, 80).repeat(1, 2)
    options = {
        "assistant": {"assistant_model": guessing(make_model(num_hidden_layers=1), 70)},
        "prompt lookup": {"prompt_lookup_num_tokens": 70},
    }[guesser]
    stop_early = [lambda tokens, scores, **_: torch.tensor([tokens.shape[1] > 161], device=DEVICE)]
    output = model.generate(prompt, max_new_tokens=100, stopping_criteria=stop_early, **options)
    assert torch.equal(output, greedy_by_full_passes(model, prompt, output.shape[1] - 160))


def test_embeddings_are_refused():
    model = make_model()
    embeddings = model.get_input_embeddings()(make_tokens(1, 4))
    with pytest.raises(ValueError, match="assisted decoding got embeddings"):
        model.generate(inputs_embeds=embeddings, max_new_tokens=3, assistant_model=make_model())
