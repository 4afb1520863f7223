"""Shared prefixes on transformers' families, against each row alone in float64."""

import gc
import pickle
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText

from fla_layers import PrefixCache, patch, shared_prefix_generate, shared_prefix_logprobs, unpatch
from fla_layers.models.compat import enable_checkpointing
from fla_layers.models.shared_prefix import CannotSharePrefixes, tree
from tests.integrations.support import (
    MODELS,
    ONE_OF_EACH_RECURRENCE,
    QWEN,
    UNUSUAL,
    Oracle,
    assert_same,
    assert_same_gradients,
    randomised,
    stock_model,
)
from tests.models.graphs import count_replays, real_on_a_gpu
from tests.models.shared_prefix.support import counting_tokens, distinct_prefixes, left_padded

STEM = [*range(3, 14)]
ROWS = [[*STEM, 20, 21, 22], [*STEM, 20, 23], [30, 31], STEM, [*STEM[:2], 40, 41, 42, 43, 44]]
BATCH = left_padded(ROWS)
STEPS = dict(
    max_new_tokens=3, eos_token_id=None, do_sample=False, return_dict_in_generate=True, output_logits=True,
    suppress_tokens=[0],
)  # fmt: skip

QUICK = {*ONE_OF_EACH_RECURRENCE, *UNUSUAL, "gemma2", "qwen3_next", "olmo_hybrid", "falcon_h1", "nemotron_h", "zamba2"}
FAMILIES = [(name, patched) for name in MODELS for patched in (False, True)] + [(name, False) for name in UNUSUAL]
is_rare = lambda name, patched: name not in QUICK or (patched and name not in ONE_OF_EACH_RECURRENCE)  # noqa: E731
every_family = pytest.mark.parametrize(
    ("name", "patched"), [pytest.param(*case, marks=[pytest.mark.slow] * is_rare(*case)) for case in FAMILIES]
)


@pytest.fixture(autouse=True)
def short_levels(monkeypatch):
    monkeypatch.setattr(tree, "MIN_SAVED_TOKENS", 3)


def model_and_oracle(name, patched=False):
    model = stock_model(name)
    oracle = Oracle(model)
    return patch(model) if patched else model, oracle


def logprobs_of_each_row(oracle, rows=ROWS):
    width, found = max(map(len, rows)), []
    for row in rows:
        ids = left_padded([row])[0]
        scores = oracle(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
        found.append(torch.nn.functional.pad(scores, (width - len(row), 0)))
    return torch.stack(found)


def assert_same_logprobs_and_gradients(model, oracle):
    actual, expected = shared_prefix_logprobs(model, *BATCH), logprobs_of_each_row(oracle)
    assert_same(actual, expected, "logprobs")
    upstream = torch.randn_like(actual)
    for result in (actual, expected):
        (result * upstream).sum().backward()
    assert_same_gradients(model, oracle)


@torch.no_grad()
def assert_generates_as_each_row(model, oracle, rows=ROWS, **options):
    """Returns the rows with their new tokens."""
    output = shared_prefix_generate(model, *left_padded(rows), **STEPS | options)
    logits = torch.stack(output.logits, 1)
    longer = [row + new for row, new in zip(rows, output.sequences[:, -logits.shape[1] :].tolist(), strict=True)]
    for row, actual in zip(longer, logits, strict=True):
        assert_same(actual, oracle(actual.new_tensor([row[:-1]]).long()).logits[0, -len(actual) :])
    return longer


@every_family
def test_logprobs_and_their_gradients_pass_through_the_forked_states(name, patched):
    model, oracle = model_and_oracle(name, patched)
    with counting_tokens(model.get_input_embeddings()) as counts:
        assert_same_logprobs_and_gradients(model, oracle)
    assert counts == [len(distinct_prefixes(ROWS))]


@every_family
def test_generation_reads_each_token_once_within_a_call_and_across_calls(name, patched):
    (model, oracle), cache = model_and_oracle(name, patched), PrefixCache()
    with counting_tokens(model.get_input_embeddings()) as counts:
        assert_generates_as_each_row(model, oracle, max_new_tokens=2)
        longer = assert_generates_as_each_row(model, oracle, prefix_cache=cache, max_new_tokens=2)
        rows = [[*longer[0], 5, 6], [50, 51, 52], [*longer[2], 7]]
        assert_generates_as_each_row(model, oracle, rows, prefix_cache=cache, max_new_tokens=2)
    assert counts == [len(distinct_prefixes(ROWS)), 5] * 2 + [3 + 3 + 2, 3]


@pytest.mark.parametrize("patched", [False, True])
def test_beams_and_samples_equal_those_of_generate(patched):
    model, _ = model_and_oracle("qwen3_5_text", patched)
    for options in (dict(num_beams=2), dict(do_sample=True, num_return_sequences=2)):
        results = []
        for generate in (model.generate, lambda *args, **kwargs: shared_prefix_generate(model, *args, **kwargs)):
            torch.manual_seed(0)
            results.append(generate(BATCH[0], attention_mask=BATCH[1], **STEPS | options).sequences.tolist())
        assert results[0] == results[1]


@pytest.mark.parametrize(
    ("name", "patched"),
    [
        pytest.param(*case, marks=real_on_a_gpu)
        for case in [("qwen3_5_text", False), ("qwen3_5_text", True), ("mamba2", True), ("gemma2", False)]
    ],
)
def test_steps_are_replayed(monkeypatch, name, patched):
    replays, cache = count_replays(monkeypatch), PrefixCache()
    model, oracle = model_and_oracle(name, patched)
    options = dict(cuda_graph=True, prefix_cache=cache, max_new_tokens=4)
    longer = assert_generates_as_each_row(model, oracle, ROWS[:3], **options)
    assert_generates_as_each_row(model, oracle, longer, **options)
    assert len(replays) == 2 + 3 and cache.hit_tokens == sum(len(row) - 1 for row in longer)


@pytest.mark.parametrize(("patched", "reentrant"), [(False, False), (False, True), (True, False)])
def test_checkpointed_layers_run_on_the_tree_again_and_among_plain_calls(patched, reentrant):
    model, oracle = model_and_oracle("qwen3_5_text", patched)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    plain = left_padded(ROWS[:1])[0]
    first, second = shared_prefix_logprobs(model, *BATCH), shared_prefix_logprobs(model, *left_padded(ROWS[1:3]))
    (first.sum() + model(plain, labels=plain).loss).backward()
    del first
    second.sum().backward()
    loss = oracle(plain, labels=plain).loss
    (loss + logprobs_of_each_row(oracle).sum() + logprobs_of_each_row(oracle, ROWS[1:3]).sum()).backward()
    assert_same_gradients(model, oracle)


def test_a_hybrid_that_is_not_patched_is_left_as_found():
    model, _ = model_and_oracle("qwen3_5_text")
    enable_checkpointing(model.train())
    mixer = model.model.layers[0].linear_attn
    before = set(vars(mixer))
    logprobs = shared_prefix_logprobs(model, *BATCH)
    shared_prefix_generate(model.eval(), *BATCH, max_new_tokens=1)
    logprobs.sum().backward()
    del logprobs
    gc.collect()
    assert set(vars(mixer)) == before and b"fla_layers" not in pickle.dumps(mixer)


@pytest.mark.parametrize("patched", [False, True])
def test_unpatch_before_the_backward_pass_is_noticed(patched):
    model, _ = model_and_oracle("qwen3_5_text", patched)
    model.train().gradient_checkpointing_enable({"use_reentrant": True})
    loss = shared_prefix_logprobs(model, *BATCH).sum()
    unpatch(model)
    with pytest.raises(RuntimeError, match="was unpatched after"):
        loss.backward()


def test_an_adapter_on_a_recurrent_layer_learns():
    config = LoraConfig(target_modules=["in_proj_qkv", "out_proj", "q_proj"], init_lora_weights=False)
    model = get_peft_model(stock_model("qwen3_5_text"), config)
    assert_same_logprobs_and_gradients(model, Oracle(model))


@pytest.mark.parametrize("patched", [False, True])
def test_the_multimodal_qwen_shares_its_text(patched):
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=2)
    config = AutoConfig.for_model("qwen3_5", text_config=deepcopy(QWEN), vision_config=vision)
    model = randomised(AutoModelForImageTextToText.from_config(config))
    oracle, cache = Oracle(model), PrefixCache()
    model = patch(model) if patched else model
    assert_same_logprobs_and_gradients(model, oracle)
    longer = assert_generates_as_each_row(model, oracle, prefix_cache=cache)
    kinds = torch.zeros_like(left_padded(longer)[0])  # as its processor gives them for text
    assert_generates_as_each_row(model, oracle, longer, prefix_cache=cache, mm_token_type_ids=kinds)
    assert cache.hits == len(ROWS)


def replace_forward(mixer):
    mixer.forward = lambda hidden_states, **_: hidden_states


def subclass(mixer):
    class Doubled(type(mixer)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    mixer.__class__ = Doubled


def drop_keywords(mixer):
    mixer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"hidden_states": kwargs["hidden_states"]}), with_kwargs=True
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [(replace_forward, "has been replaced"), (subclass, "not the one expected"), (drop_keywords, "only 0 of its 1")],
)
def test_a_recurrent_layer_that_does_something_else_is_refused(change, words):
    model = stock_model("qwen3_5_text")
    shared_prefix_logprobs(model, *BATCH)
    change(model.model.layers[0].linear_attn)
    for share in (shared_prefix_logprobs, lambda *batch: shared_prefix_generate(*batch, max_new_tokens=1)):
        with pytest.raises(CannotSharePrefixes, match=words):
            share(model, *BATCH)
