from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers import GenerationConfig, MaxLengthCriteria, StoppingCriteriaList

from fla_layers import shared_prefix_generate
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.layers import GatedLinearAttention, RecurrentCache
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.generation import cache_growth
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.shared_prefix.support import (
    MODELS,
    SHAPES_OF_TREES,
    STEM,
    assert_same_as_generate,
    both_kinds,
    counting_tokens,
    distinct_prefixes,
    left_padded,
    llama_style,
    ours,
    random_rows,
)

pytestmark = pytest.mark.usefixtures("every_prefix_a_level")


@pytest.mark.parametrize("name", MODELS)
def test_random_trees_give_the_same_tokens_and_logits(name):
    model = MODELS[name]()
    for seed in range(4):
        assert_same_as_generate(model, *left_padded(random_rows(seed)))


@both_kinds
@pytest.mark.parametrize("rows", SHAPES_OF_TREES)
def test_each_token_of_the_tree_is_computed_once(name, rows):
    model = MODELS[name]()
    with counting_tokens(model.get_input_embeddings()) as embedded, counting_tokens(model.lm_head) as scored:
        assert_same_as_generate(model, *left_padded(rows))
    assert embedded[:4] == [len(distinct_prefixes(rows)), *[len(rows)] * 3]
    assert scored[0] == len(set(map(tuple, rows)))


@both_kinds
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "temperature": 1.5, "repetition_penalty": 1.3},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 9},
        {"num_beams": 2, "do_sample": True},
    ],
    ids=["sampling", "several samples", "beams", "sampled beams"],
)
def test_ways_of_decoding_share_the_prompt(name, options):
    model, rows = MODELS[name](), random_rows(1, count=4)
    with counting_tokens(model.get_input_embeddings()) as embedded:
        actual, expected = assert_same_as_generate(model, *left_padded(rows), output_scores=True, **options)
    assert embedded[0] == len(distinct_prefixes(rows))
    scores = (torch.stack(output.scores).nan_to_num(torch.nan, neginf=0) for output in (actual, expected))
    assert_close(*scores, TOLERANCE[torch.float32])


@both_kinds
def test_rows_end_at_their_own_time(name):
    model, batch = MODELS[name](), left_padded(random_rows(2, count=3))
    new = model.generate(batch[0], attention_mask=batch[1], max_new_tokens=5, suppress_tokens=[0])[:, -5:]
    ends = [int(new[0, 0]), int(new[1, 2]), int(new[2, 4])]
    actual, _ = assert_same_as_generate(model, *batch, max_new_tokens=10**9, eos_token_id=ends, suppress_tokens=[0])
    assert actual.sequences[0, -1] == 0 and len(actual.logits) <= 5
    assert actual[CACHE_NAME].nbytes < 10**6


@both_kinds
def test_room_for_new_tokens_is_made_in_steps(monkeypatch, name):
    monkeypatch.setattr(cache_growth, "FIRST_RESERVATION", 2)
    assert_same_as_generate(MODELS[name](), *left_padded(random_rows(3)), max_new_tokens=12)


@both_kinds
def test_padding_may_lie_between_tokens_or_be_inferred(name):
    input_ids = torch.tensor([[1, 2, 3, 0, 0, 4], [0, 1, 2, 3, 5, 6], [1, 0, 2, 0, 3, 5]], device=DEVICE)
    assert_same_as_generate(MODELS[name](), input_ids, input_ids != 0)
    assert_same_as_generate(MODELS[name](), input_ids, None)


@both_kinds
@pytest.mark.parametrize("options", [{}, {"max_length": 12}, {"generation_config": GenerationConfig(max_new_tokens=1)}])
@pytest.mark.filterwarnings("ignore:.*max_length")
def test_plain_output_and_streamer(name, options):
    class Recorder(list):
        def put(self, value):
            self.append(value.tolist())

        def end(self):
            self.append("end")

    model, (input_ids, mask) = MODELS[name](), left_padded([STEM, STEM[:5]])
    streamed, expected = Recorder(), Recorder()
    output = shared_prefix_generate(model, input_ids, mask, streamer=streamed, **options)
    assert torch.equal(output, model.generate(input_ids, attention_mask=mask, streamer=expected, **options))
    assert streamed == expected


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8},
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_depends_on_the_length_sees_the_same_lengths(rope):
    rope = rope | {"rope_theta": 100.0} | ({"original_max_position_embeddings": 10} if "long_factor" in rope else {})
    model = llama_style(rope_parameters=rope, max_position_embeddings=20 if "long_factor" in rope else 10)
    assert_same_as_generate(model, *left_padded([STEM, STEM[:3], STEM[::-1]]), max_new_tokens=6)


@both_kinds
def test_a_wrapped_model_in_training_with_an_adapter(name):
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.base_model = inner

        def generate(self, **kwargs):
            return self.base_model.generate(**kwargs)

    model = MODELS[name]().train()
    model.gradient_checkpointing_enable()
    attention = next(module for module in model.modules() if hasattr(module, "q_proj"))
    attention.q_proj = nn.Sequential(attention.q_proj, nn.Tanh())
    input_ids, mask = left_padded(random_rows(4))
    output = shared_prefix_generate(Wrapper(model), input_ids, mask, max_new_tokens=4)
    assert torch.equal(output, model.eval().generate(input_ids, attention_mask=mask, max_new_tokens=4))


def test_our_cache_can_be_continued_by_generate():
    model, (input_ids, mask) = MODELS["hybrid"](), left_padded(random_rows(5))
    first = shared_prefix_generate(model, input_ids, mask, max_new_tokens=3, return_dict_in_generate=True)
    longer = {"attention_mask": nn.functional.pad(mask, (0, 3), value=1), CACHE_NAME: first[CACHE_NAME]}
    output = model.generate(first.sequences, max_new_tokens=3, **longer)
    assert torch.equal(output, model.generate(input_ids, attention_mask=mask, max_new_tokens=6))


def test_the_cache_of_a_llama_model_tells_its_size_and_nothing_else():
    model, (input_ids, mask) = llama_style(), left_padded([[*STEM * 10, last] for last in range(1, 9)])
    first = shared_prefix_generate(model, input_ids, mask, max_new_tokens=3, return_dict_in_generate=True)
    cache = first[CACHE_NAME]
    assert (cache.batch_size, cache.get_seq_length()) == (8, 93)
    assert cache.nbytes == (90 + 8 * 3) * 2 * 2 * 32 * 4  # tokens, layers, key and value, floats, bytes
    for misuse in (
        lambda: model.generate(first.sequences, max_new_tokens=1, **{CACHE_NAME: cache}),
        lambda: model(first.sequences[:, -1:], **{CACHE_NAME: cache}),
        lambda: cache.crop(-1),
    ):
        with pytest.raises(ValueError, match="cannot be continued"):
            misuse()


@both_kinds
@pytest.mark.parametrize("fails_in_call", [None, 1, 2])
def test_the_model_is_left_as_found(name, fails_in_call):
    def state():
        attributes = [{key: repr(value) for key, value in vars(module).items()} for module in model.modules()]
        return attributes, dict(vars(model.config)), model.generation_config.to_dict()

    def fail(*_):
        calls.append(None)
        if len(calls) == fails_in_call:
            raise KeyboardInterrupt

    model, batch, calls = MODELS[name](), left_padded(random_rows(6)), []
    model.generate(batch[0], attention_mask=batch[1], max_new_tokens=2)
    model.model.layers[1].register_forward_pre_hook(fail)
    before = state()
    if fails_in_call:
        with pytest.raises(KeyboardInterrupt):
            shared_prefix_generate(model, *batch, max_new_tokens=3)
    assert_same_as_generate(model, *batch)
    assert state() == before


def test_another_thread_gets_its_own_result_or_an_error():
    input_ids, mask = left_padded(random_rows(7))

    def meanwhile(model, call):
        futures = []

        def processor(_, scores):
            with ThreadPoolExecutor() as pool:
                futures.append(pool.submit(call, model))
            return scores

        output = shared_prefix_generate(model, input_ids, mask, max_new_tokens=2, logits_processor=[processor])
        assert torch.equal(output, plain(model))
        return futures[0].result()

    def plain(model):
        return model.generate(input_ids, attention_mask=mask, max_new_tokens=2)

    def shared(model):
        return shared_prefix_generate(model, input_ids, mask, max_new_tokens=2)

    model = MODELS["hybrid"]()
    assert torch.equal(meanwhile(model, plain), meanwhile(model, shared))
    with pytest.raises(ValueError, match="another caller"):
        meanwhile(llama_style(), plain)
    with pytest.raises(RuntimeError, match="one call at a time"):
        meanwhile(llama_style(), shared)


@pytest.mark.parametrize("make", [ours, llama_style])
def test_options_of_the_decoding_loop(make):
    tokenizer = byte_tokenizer()
    model, batch = make(vocab_size=len(tokenizer)), left_padded(random_rows(0))
    letters = tokenizer.encode("ab", add_special_tokens=False)
    options = {"max_new_tokens": 9, "prefix_allowed_tokens_fn": lambda _, ids: [letters[len(ids) % 2]]}
    by_text, _ = assert_same_as_generate(model, *batch, stop_strings=["aba", "bab"], tokenizer=tokenizer, **options)
    by_length = StoppingCriteriaList([MaxLengthCriteria(batch[0].shape[1] + 2)])
    by_rule, _ = assert_same_as_generate(model, *batch, stopping_criteria=by_length, logits_to_keep=1, **options)
    assert (len(by_text.logits), len(by_rule.logits)) == (3, 2)


@pytest.mark.parametrize(
    "make", [MODELS["hybrid with window"], lambda: llama_style("mistral", sliding_window=5)], ids=["hybrid", "mistral"]
)
def test_a_window_bounds_the_cache(monkeypatch, make):
    monkeypatch.setattr(cache_growth, "FIRST_RESERVATION", 8)
    model, batch = make(), left_padded(random_rows(0, count=2))
    sizes = [assert_same_as_generate(model, *batch, max_new_tokens=count)[0][CACHE_NAME].nbytes for count in (33, 257)]
    bytes_per_step = 2 * 512  # of both rows; a cache may keep 64 tokens that its window has left
    assert sizes[1] - sizes[0] <= 64 * bytes_per_step


class OwnCache(RecurrentCache):
    pass


class WithOwnCache(GatedLinearAttention):
    cache_type = OwnCache


def test_a_mixer_gets_its_own_class_of_cache_after_the_tree_and_after_each_fork():
    model = ours()
    model.model.layers[0].attn.__class__ = WithOwnCache
    output, _ = assert_same_as_generate(model, *left_padded(random_rows(0)), num_beams=2)
    assert [type(layer) for layer in output[CACHE_NAME].detach().layers] == [OwnCache, RecurrentCache]
