import pytest
import torch

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import TOLERANCE, assert_close
from tests.layers.support import bytes_held
from tests.models.support import (
    EXACT,
    HYBRID,
    every_model,
    gradients,
    greedy_by_full_passes,
    left_padded,
    make_model,
    make_tokens,
    with_and_without_softmax,
)


@pytest.mark.parametrize("use_short_conv", [False, True])
@every_model
def test_greedy_equals_full_passes(mixers, use_short_conv):
    model, prompt = make_model(use_short_conv=use_short_conv, mixers=mixers), make_tokens(2, 6)
    assert torch.equal(model.generate(prompt, max_new_tokens=8), greedy_by_full_passes(model, prompt, 8))


@with_and_without_softmax
def test_decoding_on_triton_gives_the_logits_of_one_pass(mixers):
    model = make_model(torch.float32, backend="triton", mixers=mixers)
    output = model.generate(make_tokens(1, 6), max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    model.set_backend("torch")
    assert_close(torch.stack(output.logits, 1), model(output.sequences).logits[:, 5:-1], TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3, "num_return_sequences": 3}],
    ids=["sampled", "beams"],
)
@every_model
def test_the_cache_changes_no_token(mixers, options):
    model, batch, results = make_model(mixers=mixers), left_padded(2, 7), []
    for use_cache in (True, False):
        torch.manual_seed(1)
        results.append(model.generate(**batch, max_new_tokens=8, use_cache=use_cache, **options))
    assert torch.equal(*results)
    assert not torch.equal(results[0][0], results[0][1])


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 3}], ids=str)
@every_model
def test_a_padded_row_continues_like_the_row_alone(mixers, batch_size, options):
    model, batch = make_model(mixers=mixers), left_padded(batch_size, 9)
    padded = model.generate(**batch, max_new_tokens=6, **options)
    alone = model.generate(batch["input_ids"][:1, 4:], max_new_tokens=6, num_beams=options.get("num_beams", 1))
    assert torch.equal(padded[:1, 4:], alone)


@pytest.mark.parametrize("chunk_size", [None, 1, 4, 100])
@with_and_without_softmax
def test_prefill_in_chunks_from_ids_and_from_embeddings(mixers, chunk_size):
    model, batch, lengths = make_model(mixers=mixers), left_padded(2, 9), []
    expected = model.generate(**batch, max_new_tokens=3, use_cache=False)
    model.model.layers[0].register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
    options = {"attention_mask": batch["attention_mask"], "max_new_tokens": 3, "prefill_chunk_size": chunk_size}
    assert torch.equal(model.generate(batch["input_ids"], **options), expected)
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    assert torch.equal(model.generate(inputs_embeds=embeddings, **options), expected[:, 9:])
    assert lengths == 2 * [*map(len, torch.arange(9).split(chunk_size or 9)), 1, 1]


def test_work_and_memory_per_token_do_not_grow_with_the_context():
    model, mixed, scored, sizes = make_model(torch.float32), [], [], set()
    model.model.layers[0].attn.register_forward_pre_hook(
        lambda _, x: mixed.append([y.shape[1] for y in x[:2] if y is not None])
    )
    model.lm_head.register_forward_pre_hook(lambda _, x: scored.append(x[0].shape[1]))
    for time in (8, 400):
        output = model.generate(**left_padded(2, time), max_new_tokens=3, return_dict_in_generate=True)
        sizes.add(sum(bytes_held(layer) for layer in output["past_key_values"].layers))
    assert mixed == [[8, 8], [1], [1], [400, 400], [1], [1]]  # a step has nothing to mask
    assert scored == [1] * 6
    assert len(sizes) == 1


@every_model
def test_the_cache_forks_drops_and_resets(mixers):
    model, tokens, rows = make_model(mixers=mixers), make_tokens(2, 10), [1, 1, 0]
    expected, cache = model(tokens).logits, model.new_cache(rollback=3)
    model(tokens[:, :8], cache=cache)
    model(torch.cat([tokens[:, 8:9], make_tokens(2, 3)], 1), past_key_values=cache)
    cache.drop(3)
    assert cache.get_seq_length() == 9
    whole_mask = torch.ones_like(tokens[rows])
    assert_close(model(tokens[rows, 9:], whole_mask, cache=cache.fork(rows)).logits, expected[rows, 9:], EXACT)
    cache.batch_repeat_interleave(2)
    assert_close(model(tokens[[0, 0, 1, 1], 9:], cache=cache.detach()).logits, expected[[0, 0, 1, 1], 9:], EXACT)
    cache.reset()
    assert_close(model(tokens, cache=cache).logits, expected, EXACT)
    assert cache.get_seq_length() == 10


@pytest.mark.parametrize("rollback", [0, 3])
@pytest.mark.parametrize("steps", [1, 3])
@every_model
def test_a_cache_from_inference_mode_continues_with_gradients(mixers, rollback, steps):
    model, tokens, results = make_model(mixers=mixers), make_tokens(2, 7 + steps), []
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            cache = model.new_cache(rollback)
            model(tokens[:, :6], tokens[:, :6] % 4 != 0, cache=cache)
            cache = cache.fork([1, 0])
            model(tokens[:, 6:7], cache=cache)
        results.append(gradients(model, model(tokens[:, 7:], cache=cache).logits.square().sum()))
    assert_close(*results, EXACT)


@every_model
def test_dropped_padding_is_no_longer_counted(mixers):
    model, tokens = make_model(mixers=mixers), make_tokens(2, 9)
    mask, cache = torch.ones_like(tokens), model.new_cache(rollback=4)
    mask[0, 1] = mask[1, 5:7] = mask[0, 4] = 0
    model(tokens[:, :7], mask[:, :7], cache=cache)
    model(tokens[:, 7:8], cache=cache)
    cache.batch_select_indices([1, 0])
    cache.drop(2)
    assert cache.transcript.has_mask(mask.flip(0)) and cache.seen_tokens == 6
    cache.drop(1)
    mask[:, 5:] = 1
    assert cache.transcript.has_mask(mask.flip(0)) and not cache.transcript.has_mask(mask)
    call = {"input_ids": tokens.flip(0), "attention_mask": mask.flip(0), "max_new_tokens": 3}
    assert torch.equal(model.generate(**call, cache=cache), model.generate(**call, use_cache=False))


@torch.no_grad()
def test_forks_of_a_hybrid_store_the_prompts_keys_once():
    model, key_bytes = make_model(mixers=HYBRID), 2 * 64 * 8
    cache = model(make_tokens(1, 100))["past_key_values"]
    state_bytes = bytes_held(cache.layers[0])
    cache = cache.fork([0] * 8)
    assert cache.nbytes == 8 * state_bytes + 100 * key_bytes
    cache.reserve(3)
    for _ in range(3):
        model(make_tokens(8, 1), cache=cache)
        assert cache.nbytes == 8 * state_bytes + (100 + 8 * 3) * key_bytes


def test_generate_refuses_what_it_would_get_wrong():
    model, prompt = make_model(), make_tokens(1, 6)
    cache = model(prompt)["past_key_values"]
    for tokens in (prompt, prompt[:, :4]):
        with pytest.raises(ValueError, match="does not continue the cache"):
            model.generate(tokens, max_new_tokens=2, past_key_values=cache)
    with pytest.raises(ValueError, match="attention_mask has 9 columns, expected 2, or 8"):
        model.generate(prompt[:, :2], attention_mask=torch.ones_like(make_tokens(1, 9)), cache=cache, max_new_tokens=2)
    with pytest.raises(ValueError, match="prefill_chunk_size is 0"):
        model.generate(prompt, max_new_tokens=2, prefill_chunk_size=0)
    with pytest.raises(ValueError, match="use_cache is False"):
        model.generate(make_tokens(1, 8), max_new_tokens=2, past_key_values=cache, use_cache=False)
    with pytest.raises(ValueError, match="cache_implementation is 'static'"):
        model.generate(prompt, max_new_tokens=2, cache_implementation="static")


def test_stop_strings():
    tokenizer = byte_tokenizer()
    model, letters = make_model(vocab_size=len(tokenizer)), tokenizer.encode("abcd", add_special_tokens=False)
    options = {"max_new_tokens": 4, "prefix_allowed_tokens_fn": lambda _, ids: [letters[len(ids) - 2]]}
    output = model.generate(make_tokens(1, 2), stop_strings="bc", tokenizer=tokenizer, **options)
    assert tokenizer.decode(output[0, 2:]) == "abc"
