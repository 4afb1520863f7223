"""`generate` with its steps replayed as a CUDA graph."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from fla_layers import FLAForCausalLM, shared_prefix_generate
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.generation import cache_growth, replay
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.graphs import count_replays, real_on_a_gpu
from tests.models.support import (
    ALL_SPARSE,
    ALL_STEPPED,
    HYBRID,
    SOFTMAX,
    SPARSE_MIXERS,
    left_padded,
    make_model,
    make_tokens,
)

pytestmark = real_on_a_gpu
CLOSE = TOLERANCE[torch.float32]
# Between them, these two have each kind of store.
INDEXED = {"mixers": [SPARSE_MIXERS["csa"], SPARSE_MIXERS["msa"]]}
with_keys = pytest.mark.parametrize("kind", [{"mixers": HYBRID}, INDEXED], ids=["hybrid", "sparse"])


class Subclass(FLAForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        return super().forward(input_ids, attention_mask, **kwargs)


@pytest.fixture
def replays(monkeypatch):
    return count_replays(monkeypatch)


def make(**options):
    return make_model(torch.float32, eos_token_id=None, **options)


def generate(model, **options):
    torch.manual_seed(1)
    return model.generate(**{"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True} | options)


def assert_same_as_without_graph(model, tolerance=CLOSE, **options):
    actual, expected = generate(model, **options), generate(model, **options | {"cuda_graph": False})
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), tolerance, "logits")
    return actual


def assert_matches_one_pass(model, output):
    """Token 0 is padding."""
    steps, sequences = len(output.logits), output.sequences
    with torch.no_grad():
        expected = model(sequences[:, :-1], sequences[:, :-1] != 0, use_cache=False).logits[:, -steps:]
    assert_close(torch.stack(output.logits, 1), expected, CLOSE, "logits")


@pytest.mark.parametrize(
    ("options", "graphs"),
    [
        pytest.param({}, 1, id="gla"),
        pytest.param({"share_conv_kernel": True}, 1, id="shared convolution"),
        pytest.param({"mixers": HYBRID}, 2, id="hybrid"),
        pytest.param({"mixers": SOFTMAX}, 2, id="softmax"),
        pytest.param(ALL_STEPPED, 2, id="stepped"),
        pytest.param(ALL_SPARSE, 2, id="sparse"),
        pytest.param({"mixers": ["gla", {"type": "neighborhood", "kernel_size": 3}]}, 1, id="full window"),
    ],
)
def test_two_turns_of_a_padded_batch_match_one_pass(monkeypatch, replays, options, graphs):
    monkeypatch.setattr(cache_growth, "FIRST_RESERVATION", 8)
    model = make(**options)
    first = generate(model, **left_padded(2, 7), max_new_tokens=17, suppress_tokens=[0])
    assert (len(replays), len(set(replays))) == (15, graphs), "only the first reservation has a warm-up"
    assert_matches_one_pass(model, first)

    cache, text = first[CACHE_NAME], torch.cat([first.sequences, make_tokens(2, 2)], 1)
    assert cache.seen_tokens == 23
    with model.model.embeddings.register_forward_pre_hook(lambda _, ids: replays.append(ids[0].shape[1])):
        generate(model, input_ids=text, attention_mask=text != 0, cache=cache.detach(), max_new_tokens=1)
    assert replays[-1] == 3, "only the new tokens are read"
    second = generate(model, input_ids=text, attention_mask=text != 0, cache=cache, suppress_tokens=[0])
    assert_matches_one_pass(model, second)
    assert len(set(replays[-7:])) == 1


@with_keys
def test_a_cache_that_stopped_early_is_continued_by_a_graph(replays, kind):
    model, options = make(**kind), {"cuda_graph": True, "suppress_tokens": [0]}
    enough = [lambda ids, _: torch.full((1,), ids.shape[1] >= 9, device=DEVICE)]
    first = generate(model, input_ids=make_tokens(1, 5), max_new_tokens=50, stopping_criteria=enough, **options)
    second = generate(model, input_ids=first.sequences, cache=first[CACHE_NAME], max_new_tokens=5, **options)
    assert_matches_one_pass(model, second)
    assert len(replays) == 2 + 4


@with_keys
@pytest.mark.parametrize("keeps_cache", [False, True])
def test_a_step_starts_before_the_end_is_known_only_if_nobody_gets_the_cache(replays, kind, keeps_cache):
    model, enough = make(**kind), [lambda ids, _: torch.full((2,), ids.shape[1] >= 12, device=DEVICE)]
    options = left_padded(2, 7) | {"do_sample": True, "stopping_criteria": enough}
    expected = generate(model, **options, cuda_graph=False).sequences
    cache = model.new_cache() if keeps_cache else None
    assert torch.equal(generate(model, **options, cache=cache, return_dict_in_generate=False), expected)
    assert len(replays) == (3 if keeps_cache else 4)


@pytest.mark.parametrize("case", ["sampling", "embeddings", "ids on the CPU", "lora", "prompt tuning"])
@pytest.mark.filterwarnings("ignore:You are calling .generate", "ignore:Position ids")
def test_same_as_without_a_graph(replays, case):
    model, options = make(mixers=HYBRID), left_padded(2, 7)
    if case == "sampling":
        options |= {"do_sample": True, "num_return_sequences": 2}
    elif case == "embeddings":
        options["inputs_embeds"] = model.model.embeddings(options.pop("input_ids")).detach()
    elif case == "ids on the CPU":
        options = {name: x.cpu() for name, x in options.items()}
    elif case == "lora":
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).eval()
    else:
        tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, num_attention_heads=4)
        model = get_peft_model(model, tuning).eval()
    assert_same_as_without_graph(model, **options)
    assert len(replays) == 8


def test_sparse_mixers_with_adapters_under_inference_mode(replays):
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(make(**INDEXED), lora).eval()
    with torch.inference_mode():
        assert_same_as_without_graph(model, **left_padded(2, 7), do_sample=True, cuda_graph=True)
    assert len(replays) == 8


def test_sparse_mixers_replay_the_uneven_rows_of_shared_prefixes(replays):
    model, batch = make(**ALL_SPARSE), left_padded(3, 9)
    batch["input_ids"][2, :6] = batch["input_ids"][1, :6]
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, "suppress_tokens": [0]}
    assert_matches_one_pass(model, shared_prefix_generate(model, **batch, **options, cuda_graph=True))
    assert len(replays) >= 6


def test_the_returned_sparse_cache_serves_beams_and_a_rollback(replays):
    model = make(**INDEXED)
    first = generate(model, **left_padded(2, 7), suppress_tokens=[0], cuda_graph=True)
    cache, text = first[CACHE_NAME], first.sequences
    beams = {"input_ids": text, "attention_mask": text != 0, "num_beams": 2, "max_new_tokens": 3}
    assert torch.equal(model.generate(**beams, cache=cache.detach()), model.generate(**beams))
    cache.activate_past_recording()
    with torch.no_grad():
        model(make_tokens(2, 5), cache=cache)
        cache.drop(5)
        assert_close(model(text[:, -1:], cache=cache).logits, model(text, text != 0).logits[:, -1:], CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("mixer", [mixer["type"] for mixer in SPARSE_MIXERS.values()])
def test_sparse_mixers_at_their_defaults_through_three_reservations(replays, mixer):
    model = make(mixers=["gla", mixer], initializer_range=0.05)
    output = generate(model, **left_padded(3, 20), max_new_tokens=530, suppress_tokens=[0], cuda_graph=True)
    assert (len(replays), len(set(replays))) == (528, 2 if mixer == "neighborhood" else 3)
    assert_matches_one_pass(model, output)


def test_under_autocast_and_inference_mode_and_then_without(replays):
    model, batch = make(), left_padded(2, 7)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        assert_same_as_without_graph(model, TOLERANCE[torch.bfloat16], **batch)
        assert torch.is_autocast_cache_enabled()
    assert_same_as_without_graph(model, **batch)
    assert len(replays) == 16


@with_keys
def test_a_fork_made_midway_and_the_cache_both_stay_right(replays, kind):
    model, forks = make(**kind), []
    cache = model.new_cache()

    def fork(ids, scores):
        if ids.shape[1] == 9:
            forks.append(cache.fork([0, 1]))
        return scores

    options = {"suppress_tokens": [0], "cuda_graph": True}
    first = generate(model, input_ids=make_tokens(2, 5), cache=cache, logits_processor=[fork], **options)
    assert len(set(replays)) == 2
    for continued in (cache, *forks):
        assert_matches_one_pass(model, generate(model, input_ids=first.sequences, cache=continued, **options))


@with_keys
def test_a_reservation_made_midway_gets_a_graph_of_its_own(replays, kind):
    model = make(**kind)
    cache = model.new_cache()

    def reserve(ids, scores):
        if ids.shape[1] == 9:
            cache.reserve(50)
        return scores

    options = {"logits_processor": [reserve], "suppress_tokens": [0], "cuda_graph": True}
    assert_matches_one_pass(model, generate(model, input_ids=make_tokens(2, 5), cache=cache, **options))
    assert len(set(replays)) == 2


def test_a_call_within_a_call_has_its_own_graph(replays):
    model, inner = make(), []

    def nested(ids, scores):
        if ids.shape[1] == 9:
            inner.append(generate(model, input_ids=ids, suppress_tokens=[0]))
        return scores

    outer = generate(model, input_ids=make_tokens(2, 5), logits_processor=[nested], suppress_tokens=[0])
    assert (len(replays), len(set(replays))) == (16, 2)
    for output in (outer, *inner):
        assert_matches_one_pass(model, output)


def test_nothing_is_captured_for_few_steps(replays):
    model, tokens = make(), make_tokens(1, 5)
    generate(model, input_ids=tokens, max_new_tokens=replay.MIN_STEPS)
    assert replays == []


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
def test_adapters_that_are_switched_midway_take_effect(replays, targets):
    lora = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = get_peft_model(make(mixers=HYBRID), lora).eval()
    model.add_adapter("other", lora)

    def switch(ids, scores):
        if ids.shape[1] in (5, 9):
            model.set_adapter("default" if ids.shape[1] == 5 else "other")
        return scores

    model.set_adapter("other")
    assert_same_as_without_graph(model.eval(), input_ids=make_tokens(2, 5), logits_processor=[switch])
    assert (len(replays), len(set(replays))) == (7, 2)


def test_a_module_that_differs_from_step_to_step_is_not_replayed(replays):
    class Counting(type(make().model.norm)):
        def forward(self, x):
            self.steps = 1 if x.shape[1] > 1 else self.steps + 1
            return super().forward(x) * self.steps

    model, tokens = make(), make_tokens(2, 5)
    model.model.norm.__class__ = Counting
    assert_same_as_without_graph(model, input_ids=tokens)
    with pytest.raises(ValueError, match="cuda_graph is True, but a module changes its attributes"):
        generate(model, input_ids=tokens, cuda_graph=True)
    assert replays == []


@pytest.mark.parametrize(
    ("obstacle", "arrange"),
    [
        ("training mode", lambda model: model.train() and {}),
        ("the model has a hook", lambda model: model.register_forward_hook(lambda *_: None) and {}),
        ("model.norm has a hook", lambda model: model.model.norm.register_forward_hook(lambda *_: None) and {}),
        ("Subclass overrides forward", lambda model: setattr(model, "__class__", Subclass) or {}),
        ("has no static_step", lambda model: setattr(model.model.layers[0].attn, "static_step", False) or {}),
        ("only greedy search and sampling", lambda model: {"num_beams": 2}),
        ("assisted decoding", lambda model: {"prompt_lookup_num_tokens": 2}),
        ("no FLACache", lambda model: {"use_cache": False}),
        ("rollback", lambda model: {"cache": model.new_cache(rollback=2)}),
        ("output_hidden_states", lambda model: {"output_hidden_states": True}),
        ("got return_indexer_loss", lambda model: {"return_indexer_loss": True}),
    ],
)
def test_obstacles_are_named_and_by_default_nothing_is_replayed(replays, obstacle, arrange):
    model = make(num_hidden_layers=1)
    options = {"input_ids": make_tokens(1, 5), **arrange(model)}
    with pytest.raises(ValueError, match=f"cuda_graph is True, but .*{obstacle}"):
        generate(model, cuda_graph=True, **options)
    assert generate(model, **options).sequences.shape == (1, 15)
    assert replays == []


@pytest.mark.gpu
def test_repeated_calls_take_no_more_memory(replays):
    model, tokens, reserved = make(mixers=HYBRID), make_tokens(2, 5), []
    for _ in range(6):
        generate(model, input_ids=tokens)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2] and len(set(replays)) == 6
    torch.cuda.empty_cache()
    assert_same_as_without_graph(model, input_ids=tokens)


@pytest.mark.gpu
@with_keys
def test_the_pytorch_path_of_attention_waits_and_so_is_not_captured(replays, kind):
    model, tokens = make(**kind, backend="torch"), make_tokens(2, 5)
    assert_same_as_without_graph(model, input_ids=tokens)
    with pytest.raises(ValueError, match="waits for the GPU"):
        generate(model, input_ids=tokens, cuda_graph=True)
    assert replays == []
