"""`generate` on a patched model: replayed steps, and all that transformers' own loop offers."""

import inspect
from copy import deepcopy
from types import MethodType

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from transformers import LogitsProcessor, StoppingCriteria

from fla_layers import patch, shared_prefix_generate, shared_prefix_logprobs
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.generation import cache_growth
from tests.helpers import DEVICE
from tests.integrations.support import (
    ONE_OF_EACH_RECURRENCE,
    assert_same,
    both,
    cache_of,
    stock_model,
    tokens,
    with_cache,
)
from tests.models.graphs import count_replays, real_on_a_gpu

pytestmark = real_on_a_gpu
DETAILS = dict(return_dict_in_generate=True, output_logits=True, do_sample=False)


@pytest.fixture
def replays(monkeypatch):
    return count_replays(monkeypatch)


def exactly(count):
    return dict(max_new_tokens=count, min_new_tokens=count, **DETAILS)


def left_padded():
    return dict(
        input_ids=tokens(3, 5), attention_mask=torch.tensor([[0, 0, 1, 1, 1], [1] * 5, [0] * 4 + [1]]).to(DEVICE)
    )


def assert_follows(oracle, output, mask):
    """Each step's logits are those of the whole unpadded text."""
    count = len(output.logits)
    for row, padding, logits in zip(output.sequences, (mask == 0).sum(1), torch.stack(output.logits, 1), strict=True):
        assert_same(logits, oracle(row[None, padding:-1]).logits[0, -count:])


@pytest.mark.parametrize("name", [*ONE_OF_EACH_RECURRENCE, "falcon_h1-options", "zamba2", "nemotron_h", "llama"])
def test_steps_are_replayed_and_leave_a_cache_that_can_be_continued(name, replays):
    (model, oracle), inputs = both(name), left_padded()
    model.set_experts_implementation("batched_mm") if name in ("kimi_linear", "nemotron_h") else None
    first = model.generate(**inputs, **exactly(9))
    assert len(replays) == 7
    assert_follows(oracle, first, inputs["attention_mask"])

    ids = torch.cat([first.sequences, tokens(3, 2)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    positions = (mask.cumsum(1) - 1)[:, -3:]
    later = model(ids[:, -3:], attention_mask=mask, position_ids=positions, **with_cache(model, cache_of(first)))
    assert_same(later.logits[0], oracle(ids[:1, 2:]).logits[0, -3:])


def test_a_second_turn_and_a_cache_that_grows(replays, monkeypatch):
    monkeypatch.setattr(cache_growth, "FIRST_RESERVATION", 3)
    (model, oracle), inputs = both("qwen3_5_text"), left_padded()
    first = model.generate(**inputs, **exactly(8), cuda_graph=True, prefill_chunk_size=2)
    assert len(set(replays)) > 1
    ids = torch.cat([first.sequences, tokens(3, 2)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    second = model.generate(ids, attention_mask=mask, **exactly(3), cuda_graph=True, **{CACHE_NAME: cache_of(first)})
    assert_follows(oracle, second, mask)


def test_sampling_draws_the_same_tokens_with_and_without_a_graph(replays):
    model, inputs, results = patch(stock_model("granitemoehybrid")), left_padded(), []
    for cuda_graph in (True, False):
        torch.manual_seed(1)
        results.append(
            model.generate(**inputs, do_sample=True, num_return_sequences=2, max_new_tokens=5, cuda_graph=cuda_graph)
        )
    assert replays and torch.equal(*results)


def test_a_failure_leaves_the_cache_whole(replays):
    class Failing(StoppingCriteria):
        def __call__(self, ids, scores, **_):
            seen.append(ids)
            assert cache[CACHE_NAME].get_seq_length() == ids.shape[1] - 1
            if len(seen) == 4:
                raise KeyboardInterrupt
            return torch.zeros(1, dtype=torch.bool, device=DEVICE)

    (model, oracle), ids, seen = both("qwen3_5_text"), tokens(1, 4), []
    with torch.no_grad():
        cache = {CACHE_NAME: cache_of(model(ids[:, :2]))}
    with pytest.raises(KeyboardInterrupt):
        model.generate(ids, **exactly(20), stopping_criteria=[Failing()], **cache)
    assert replays
    assert_same(model(seen[-1][:, -1:], **cache).logits, oracle(seen[-1]).logits[:, -1:])


def test_a_logits_processor_may_call_the_model(replays):
    class Peeking(LogitsProcessor):
        def __call__(self, ids, scores):
            assert_same(model(ids).logits[:, -1], scores)
            return scores

    model = patch(stock_model("qwen3_5_text"))
    model.generate(tokens(1, 3), max_new_tokens=4, eos_token_id=None, logits_processor=[Peeking()], cuda_graph=True)
    assert replays


OBSTACLES = {
    "only greedy search and sampling": dict(num_beams=2),
    "generate got output_hidden_states": dict(output_hidden_states=True),
    "other tokens than left padding": dict(attention_mask=torch.tensor([[1, 0, 1]], device=DEVICE)),
    "there is no DynamicCache": dict(cache_implementation="static", disable_compile=True),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_other_calls_run_without_a_graph(obstacle, replays):
    stock, ids, options = stock_model("llama"), tokens(1, 3), exactly(9) | OBSTACLES[obstacle]
    model = patch(deepcopy(stock))
    assert torch.equal(model.generate(ids, **options).sequences, stock.generate(ids, **options).sequences)
    with pytest.raises(ValueError, match=f"cuda_graph is True, but .*{obstacle}"):
        model.generate(ids, **options, cuda_graph=True)
    assert not replays


def test_hooks_sliding_windows_and_changing_rope_rule_a_graph_out(replays):
    model, ids = patch(stock_model("qwen3_5_text")), tokens(1, 3)
    model.model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"model\.norm has a hook"):
        model.generate(ids, **exactly(9), cuda_graph=True)
    with pytest.raises(ValueError, match="the cache has a DynamicSlidingWindowLayer"):
        patch(stock_model("mistral")).generate(ids, **exactly(9), cuda_graph=True)
    model = patch(stock_model("llama", rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)))
    with pytest.raises(ValueError, match="rotary frequencies change"):
        model.generate(ids, **exactly(9), cuda_graph=True)


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
@pytest.mark.parametrize(
    "options",
    [dict(num_beams=3), dict(use_cache=False), dict(cache_implementation="static", disable_compile=True)],
    ids=["beams", "no cache", "static cache"],
)
def test_other_ways_to_decode(name, options):
    (model, oracle), inputs = both(name), left_padded()
    ours, theirs = (x.generate(**inputs, **exactly(4), **options) for x in (model, oracle))
    assert torch.equal(ours.sequences, theirs.sequences)


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_assisted_decoding_takes_tokens_back(name):
    model, ids = patch(stock_model(name)), tokens(1, 3).repeat(1, 3)
    options = dict(max_new_tokens=8, min_new_tokens=8, prompt_lookup_num_tokens=3)
    if CACHE_NAME != "cache":  # these releases cannot take a recurrent state back
        with pytest.raises(ValueError, match="stateful"):
            model.generate(ids, **options)
        return
    assert torch.equal(model.generate(ids, **options), model.generate(ids, **exactly(8)).sequences)


def test_a_patched_llama_still_shares_prefixes(replays):
    (model, oracle), ids = both("llama"), torch.cat([tokens(1, 6).expand(3, -1), tokens(3, 2)], 1)
    output = shared_prefix_generate(model, ids, **exactly(9))
    assert replays
    assert_follows(oracle, output, torch.ones_like(ids))
    expected = oracle(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    assert_same(shared_prefix_logprobs(model, ids)[:, -7:], expected)
    assert model(ids, labels=ids, return_logits=False).logits is None


@pytest.mark.parametrize("name", ["forward", "prepare_inputs_for_generation"])
@pytest.mark.parametrize("on_class", [True, False])
def test_code_of_the_users_own_runs_in_every_step(name, on_class, replays):
    stock, ids = stock_model("llama"), tokens(1, 3)
    model, method = deepcopy(stock), getattr(type(stock), name)

    def doubling(self, *args, position_ids=None, **kwargs):
        return method(self, *args, position_ids=position_ids + position_ids // 4, **kwargs)

    doubling.__signature__ = inspect.signature(method)
    for changed in (stock, model if on_class else patch(model)):
        if on_class:
            changed.__class__ = type("Own", (type(changed),), {name: doubling})
        else:
            setattr(changed, name, MethodType(doubling, changed))
    ours, theirs = (
        (patch(model) if on_class else model).generate(ids, **exactly(9)),
        stock.generate(ids, **exactly(9)),
    )
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert not replays


def test_steps_are_replayed_under_accelerates_mixed_precision(replays):
    model = patch(stock_model("qwen3_5_text"))
    model._original_forward = model.forward  # as `Accelerator.prepare` does, without its global state
    model.forward = MethodType(convert_outputs_to_fp32(model.forward.__func__), model)
    model.generate(tokens(1, 3), **exactly(9))
    assert replays


@pytest.mark.parametrize("heads_fit_the_kernel", [True, False])
def test_steps_with_soft_capped_scores_are_replayed(replays, heads_fit_the_kernel, monkeypatch):
    if not heads_fit_the_kernel:
        monkeypatch.setattr("fla_layers.integrations.patching.attention.MAX_HEAD_SIZE", 0)
    (model, oracle), inputs = both("gemma2", layer_types=["full_attention"] * 2), left_padded()
    assert_follows(oracle, model.generate(**inputs, **exactly(9)), inputs["attention_mask"])
    assert replays


def test_a_cache_without_keys_gives_the_same_length_with_and_without_a_graph(replays):
    class Noting(LogitsProcessor):
        def __call__(self, ids, scores):
            try:
                lengths.append(int(caches[-1].get_seq_length()))
            except ValueError:  # older releases count no tokens without keys
                lengths.append(None)
            return scores

    def prefill(*args, **kwargs):
        output = read_prompt(*args, **kwargs)
        caches.append(cache_of(output))
        return output

    model, ids, caches, lengths = patch(stock_model("mamba2")), tokens(1, 3), [], []
    read_prompt, model._prefill = model._prefill, prefill
    for cuda_graph in (True, False):
        model.generate(ids, **exactly(4), logits_processor=[Noting()], cuda_graph=cuda_graph)
    assert replays and lengths[:4] == lengths[4:]
