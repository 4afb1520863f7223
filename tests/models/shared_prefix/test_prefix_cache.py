import gc
import pickle
import random
import weakref
from contextlib import nullcontext
from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model

from fla_layers import PrefixCache, shared_prefix_generate
from fla_layers.layers import LevelCache, RecurrentCache
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.shared_prefix import CannotSharePrefixes, pasts, resumption, tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.shared_prefix.support import MODELS, both_kinds, counting_tokens, left_padded, llama_style, ours
from tests.models.support import VOCAB_SIZE
from tests.models.test_sparse_mixers import ALL as SPARSE

STEPS = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True, "suppress_tokens": [0]}
KINDS = MODELS | {"sparse": lambda: ours(**SPARSE)}


def text(seed, length):
    return random.Random(seed).choices(range(1, VOCAB_SIZE), k=length)


SYSTEM = text(0, 20)


@torch.no_grad()
def ask(model, cache, *rows, **options):
    """The rows with their answers, and how many tokens of the prompts were read. Checks each against a full pass."""
    with counting_tokens(model.get_input_embeddings()) as counts:
        output = shared_prefix_generate(model, *left_padded(rows), prefix_cache=cache, **STEPS | options)
    logits = torch.stack(output.logits, 1)
    new = output.sequences[:, -logits.shape[1] :].tolist()
    answers = [[token for token in tokens if token] for tokens in new]
    for row, answer, actual in zip(rows, answers, logits, strict=True):
        expected = model(input_ids=left_padded([row + answer[:-1]])[0], use_cache=False).logits[0, len(row) - 1 :]
        assert_close(actual[: len(answer)], expected, TOLERANCE[torch.float32], "logits")
    return [row + answer for row, answer in zip(rows, answers, strict=True)], counts[0]


def tokens_read(model, cache, *rows, **options):
    return ask(model, cache, *rows, **{"max_new_tokens": 1} | options)[1]


def held_bytes(cache):
    """By a walk of its own, and by storage: a view of something larger would show."""
    storages, tokens, nodes = {}, 0, [cache._tree._root]
    for node in nodes:
        nodes += node.children.values()
        tensors, tokens = list(node.keys), tokens + node.tokens.nbytes
        if node.snapshot:
            tensors += [node.snapshot.logits] if node.snapshot.logits is not None else []
            for layer in node.snapshot.caches:
                tensors += (
                    layer.state if hasattr(layer, "state") else [x for xs, _ in layer.stores.values() for x in xs]
                )
        storages |= {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    return tokens + sum(storages.values())


@pytest.mark.parametrize("name", ["gla with convolution", "hybrid with window", "mixed windows", "sparse"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_random_conversations_equal_full_passes_within_any_budget(monkeypatch, every_prefix_a_level, name, seed):
    for module in (resumption, tree):
        monkeypatch.setattr(module, "MIN_SAVED_BY_STATE", 2)
    monkeypatch.setattr(resumption, "TEMPLATE_TOKENS", 3)
    monkeypatch.setattr(pasts, "MIN_SAVED_TOKENS", 1 + seed % 2 * 20)
    model, draw, cache = KINDS[name](), random.Random(seed), PrefixCache(state_interval=7)
    texts = [SYSTEM]
    for call in range(5 if name == "sparse" and not seed else 9):
        rows = []
        for stem in draw.choices(texts, k=draw.randint(1, 3)):
            stem = stem[: draw.choice([len(stem), len(stem), len(stem) - 3, draw.randint(0, len(stem))])]
            rows.append(stem + text(draw.random(), draw.choice([0, 1, 9])) or [1])
        if call > 3:
            cache.max_bytes = int(cache.nbytes * draw.choice([0.5, 1, 4]))
        ends = draw.sample(range(1, VOCAB_SIZE), 10)
        texts += ask(model, cache, *rows, eos_token_id=ends, max_new_tokens=draw.choice([1, 4]))[0] + rows
        assert held_bytes(cache) == cache.nbytes <= cache.max_bytes
    assert cache.hits and cache.misses


@pytest.mark.parametrize("name", ["hybrid", "mistral with window"])
def test_a_chat_reads_each_turn_once_even_where_rows_end_early(name):
    model, cache = MODELS[name](), PrefixCache()
    rows = [SYSTEM + text(1, 4), SYSTEM + text(2, 6)]
    plain = model.generate(left_padded(rows[:1])[0], max_new_tokens=2, suppress_tokens=[0])
    chats, read = ask(model, cache, *rows, max_new_tokens=6, eos_token_id=int(plain[0, -1]))
    assert read == 30 and len(chats[0]) - len(rows[0]) < len(chats[1]) - len(rows[1])
    # The last token of an answer was never fed back.
    assert tokens_read(model, cache, *[chat + text(3, 5) for chat in chats], SYSTEM + text(4, 2)) == 6 + 6 + 2
    assert (cache.hits, cache.misses) == (3, 2)
    assert (cache.hit_tokens, cache.missed_tokens) == (sum(map(len, chats)) - 2 + 20, 50 + 14)


@both_kinds
def test_a_prompt_that_comes_again_is_not_read_again(name):
    model, cache = MODELS[name](), PrefixCache()
    ask(model, cache, SYSTEM, text(1, 5))
    assert ask(model, cache, SYSTEM)[1] == 1
    assert ask(model, cache, text(1, 5), [*SYSTEM, 7, 8, 9], SYSTEM)[1] <= 3 + 2


def test_states_are_kept_at_intervals_and_where_a_later_prompt_branches_off():
    model, cache, document = MODELS["hybrid"](), PrefixCache(state_interval=40), text(1, 100)
    assert tokens_read(model, cache, document) == 100
    assert tokens_read(model, cache, [*document[:70], VOCAB_SIZE - document[70]]) == 31
    assert tokens_read(model, cache, [*document[:70], 1 + document[70] % 7, 5]) == 2


def test_a_template_that_drops_the_end_of_a_prompt_costs_only_that_and_the_answer():
    model, cache, chats, reads = MODELS["hybrid"](), PrefixCache(), [SYSTEM * 2, SYSTEM * 2], []
    for turn in range(3):
        chats = [chat + text(10 + 2 * turn + row, 30 + row) for row, chat in enumerate(chats)]
        reads.append(ask(model, cache, *[[*chat, 7, 7, 7, 7] for chat in chats])[1])
        chats = [[*chat, 8, 9] for chat in chats]
    assert reads == [40 + 34 + 35, *[2 * (12 + 2) + 34 + 35] * 2]


def test_rows_that_have_ended_keep_no_states_beside_a_long_one():
    model, cache = MODELS["gla"](), PrefixCache(state_interval=4)
    with mock.patch.object(TreeWalk, "_keep", autospec=True, side_effect=TreeWalk._keep) as keep:
        tokens_read(model, cache, text(1, 16), [1, 2], [2, 3], [3, 4])
    states = [[cache.batch_size for cache in caches] for _, caches in keep.call_args.args[0]._kept]
    assert states == [[4, 4], [1, 1], [1, 1], [1, 1]]


def test_nested_hits_make_few_levels():
    model, cache, rows = (
        llama_style(),
        PrefixCache(),
        [text(1, 70 * depth) + text(depth + 1, 3) for depth in range(1, 9)],
    )
    tokens_read(model, cache, *rows)
    output = shared_prefix_generate(model, *left_padded(rows), prefix_cache=cache, **STEPS | {"max_new_tokens": 1})
    assert len(output[CACHE_NAME].layer_caches[0].levels) <= tree.MAX_SHARED_LEVELS + 2
    assert tokens_read(model, cache, *rows) == len(rows)


def test_states_at_intervals_go_before_the_end_of_a_chat():
    model, whole = MODELS["hybrid"](), PrefixCache()
    ask(model, whole, text(1, 60))
    cache = PrefixCache(whole.nbytes, state_interval=8)
    (chat,), _ = ask(model, cache, text(1, 60))
    assert tokens_read(model, cache, [*chat, 5]) == 2


def test_a_very_long_prompt_gets_a_bounded_number_of_states(monkeypatch):
    monkeypatch.setattr(resumption, "MAX_INTERVALS", 3)
    model, cache, document = MODELS["gla"](), PrefixCache(state_interval=4), text(1, 40)
    tokens_read(model, cache, document)
    assert [tokens_read(model, cache, document[:length]) for length in (15, 17, 33)] == [15, 1, 1]


@both_kinds
def test_the_least_recently_used_goes_first(name):
    model, cache = MODELS[name](), PrefixCache()
    first, second, third = ([token, *SYSTEM] for token in (1, 2, 3))
    tokens_read(model, cache, first)
    cache.max_bytes = 2 * cache.nbytes
    assert [tokens_read(model, cache, row) for row in (second, first, third, first, second)] == [21, 1, 21, 1, 21]


def test_a_long_chat_gives_up_its_old_states_before_its_keys():
    model, cache, chat = MODELS["hybrid"](), PrefixCache(), SYSTEM
    (chat,), _ = ask(model, cache, chat)
    cache.max_bytes = 2 * cache.nbytes
    for turn in range(4):
        (chat,), read = ask(model, cache, chat + text(turn, 2))
        assert read == 3


@both_kinds
def test_of_a_prompt_that_does_not_fit_the_start_is_kept(name):
    model, cache, document = MODELS[name](), PrefixCache(state_interval=10), text(1, 40)
    tokens_read(model, cache, document)
    cache = PrefixCache(int(cache.nbytes * 0.6), state_interval=10)
    assert [tokens_read(model, cache, document) for _ in range(2)] == [40, 10 if name == "hybrid" else 20]
    assert [tokens_read(model, PrefixCache(0), document)] == [40]


@both_kinds
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}])
def test_beams_and_samples_use_it_and_leave_their_prompt(name, options):
    model, cache = MODELS[name](), PrefixCache()
    tokens_read(model, cache, SYSTEM)
    rows, results = [SYSTEM + text(1, 4), text(2, 6)], []
    for given in (None, cache):
        torch.manual_seed(0)
        results.append(
            shared_prefix_generate(model, *left_padded(rows), prefix_cache=given, max_new_tokens=3, **options)
        )
    assert torch.equal(*results) and cache.hit_tokens == 40
    assert tokens_read(model, cache, *[[*row, 5] for row in rows]) <= 2


def test_the_returned_cache_goes_on_without_touching_it():
    model, cache = MODELS["hybrid with window"](), PrefixCache()
    tokens_read(model, cache, SYSTEM)
    with torch.inference_mode():
        output = shared_prefix_generate(model, *left_padded([[*SYSTEM, 4]]), prefix_cache=cache, **STEPS)
    chat = torch.cat([output.sequences, output.sequences[:, :3]], 1)
    continued = model.generate(chat, max_new_tokens=3, **{CACHE_NAME: output[CACHE_NAME]})
    assert torch.equal(continued, model.generate(chat, max_new_tokens=3))
    assert tokens_read(model, cache, chat[0].tolist()) == 4


def optimizer_step(model, **options):
    ids = left_padded([SYSTEM])[0]
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01, **options).step()


def base(model):
    return model.get_base_model()


def replace_forward(norm, factor):
    vars(norm).pop("forward", None)
    norm.forward = lambda x: type(norm).forward(norm, x) * factor + norm.steering


CHANGES = {
    "step": optimizer_step,
    "fused step": lambda model: optimizer_step(model, fused=True),
    "load_state_dict": lambda model: model.load_state_dict(model.state_dict()),
    "one weight through data": lambda model: model.get_input_embeddings().weight.data[SYSTEM[0], 0].neg_(),
    "a column through data": lambda model: model.get_input_embeddings().weight.data[:2, -1].neg_(),
    "set_adapter": lambda model: model.set_adapter("other"),
    "disable": lambda model: model.base_model.disable_adapter_layers(),
    "merge": lambda model: model.merge_adapter(),
    "scale": lambda model: base(model).model.layers[1].self_attn.v_proj.set_scale("default", 3),
    "numpy scale": lambda model: base(model).model.layers[1].self_attn.v_proj.scaling.update(default=np.float32(3)),
    "tensor attribute": lambda model: base(model).model.norm.steering.add_(1),
    "another forward": lambda model: replace_forward(base(model).model.norm, 3),
    "option": lambda model: setattr(base(model).model.layers[0].self_attn, "scaling", 1.0),
    "dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_starts_afresh_when_the_model_has_changed(change):
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model, cache = get_peft_model(llama_style(), config).eval(), PrefixCache()
    model.add_adapter("other", config)
    base(model).model.norm.steering = torch.zeros((), device=DEVICE)
    replace_forward(base(model).model.norm, 2)
    assert [tokens_read(model, cache, SYSTEM) for _ in range(2)] == [20, 1]
    CHANGES[change](model)
    assert [tokens_read(model, cache, SYSTEM) for _ in range(2)] == [20, 1]


def test_keys_of_another_precision_or_of_a_model_that_changed_midway_are_not_used():
    model, cache, batch = llama_style(), PrefixCache(), left_padded([SYSTEM])
    with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
        shared_prefix_generate(model, *batch, prefix_cache=cache, max_new_tokens=1)
    attention = model.model.layers[0].self_attn
    scale = attention.scaling

    def rescale(input_ids, scores):
        attention.scaling = 1.0
        return scores

    shared_prefix_generate(model, *batch, prefix_cache=cache, max_new_tokens=3, logits_processor=[rescale])
    attention.scaling = scale
    assert tokens_read(model, cache, SYSTEM) == 20 and cache.hits == 0


@pytest.mark.parametrize("hook", [lambda _, x, y: y * 2, lambda _, x, y: y.mul_(2) is None or None])
def test_a_hook_that_steers_the_model_is_refused(hook):
    model, cache = llama_style(), PrefixCache()
    tokens_read(model, cache, SYSTEM)
    with model.model.layers[0].mlp.register_forward_hook(hook), pytest.raises(CannotSharePrefixes, match="a hook on"):
        tokens_read(model, cache, SYSTEM)
    assert tokens_read(model, cache, SYSTEM) == 1


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_hook_on_all_modules_is_refused(kind):
    model, cache = llama_style(), PrefixCache()
    register = getattr(torch.nn.modules.module, f"register_module_{kind}")
    tokens_read(model, cache, SYSTEM)
    with register(lambda *_: None), pytest.raises(CannotSharePrefixes, match="on all modules"):
        tokens_read(model, cache, SYSTEM)
    assert tokens_read(model, cache, SYSTEM) == 1


def test_another_model_is_refused_until_it_is_cleared():
    model, cache = llama_style(), PrefixCache()
    tokens_read(model, cache, SYSTEM)
    with pytest.raises(ValueError, match="another model"):
        tokens_read(llama_style(), cache, SYSTEM)
    assert tokens_read(model, cache, SYSTEM) == 1
    alive, model = weakref.ref(model), None
    gc.collect()
    assert alive() is None
    cache.clear()
    assert cache.nbytes == cache.hits == 0 and tokens_read(ours(), cache, SYSTEM) == 20


@both_kinds
@pytest.mark.parametrize("place", ["prompt", "step", "saving"])
def test_a_call_that_fails_leaves_it_whole(monkeypatch, name, place):
    model, cache = MODELS[name](), PrefixCache(state_interval=4)
    (chat,), _ = ask(model, cache, SYSTEM)
    before, calls, read = repr(cache), [], LevelCache.read

    def fail(*args):
        calls.append(None)
        if len(calls) == {"prompt": 1, "step": 3, "saving": 3}[place]:
            raise KeyboardInterrupt
        return read(*args) if place == "saving" else None

    with (
        monkeypatch.context() as patches,
        nullcontext() if place == "saving" else model.model.norm.register_forward_hook(fail),
    ):
        if place == "saving":
            patches.setattr(LevelCache, "read", fail)
        with pytest.raises(KeyboardInterrupt):
            ask(model, cache, SYSTEM[:10] + text(1, 12), chat + text(2, 3))
    assert place == "saving" or repr(cache) == before
    assert held_bytes(cache) == cache.nbytes and tokens_read(model, cache, [*chat, 9]) == 2
    cache.max_bytes = 0
    tokens_read(model, cache, SYSTEM[:10] + text(1, 12))
    assert cache.nbytes == 0


def test_a_call_that_is_refused_while_the_model_is_changed_leaves_it_whole():
    model, cache = get_peft_model(llama_style(), LoraConfig(target_modules=["v_proj"])).eval(), PrefixCache()
    tokens_read(model, cache, SYSTEM)
    with model.disable_adapter(), pytest.raises(ValueError, match="right padding"):
        shared_prefix_generate(model, *(x.flip(1) for x in left_padded([[1, 2], [3]])), prefix_cache=cache)
    assert tokens_read(model, cache, SYSTEM) == 1
    assert repr(deepcopy(cache)) == repr(pickle.loads(pickle.dumps(cache))) == repr(PrefixCache())


def test_adapters_that_depend_on_the_text_and_offloaded_weights_are_refused():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], alora_invocation_tokens=[3])
    with pytest.raises(CannotSharePrefixes, match="alora_invocation_tokens"):
        tokens_read(get_peft_model(llama_style(), config), None, SYSTEM)
    with pytest.raises(CannotSharePrefixes, match="offloaded"):
        tokens_read(cpu_offload(llama_style(), DEVICE), PrefixCache(), SYSTEM)


def test_frequencies_that_follow_the_length_are_refused_where_they_would_change():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, cache = llama_style(rope_parameters=rope, max_position_embeddings=22), PrefixCache()
    ask(model, cache, SYSTEM)
    with pytest.raises(CannotSharePrefixes, match="beyond 22 tokens"):
        ask(model, cache, SYSTEM, max_new_tokens=4)


def test_a_mixers_own_cache_needs_joined():
    class Own(RecurrentCache):
        pass

    model = ours()
    mixer = model.model.layers[0].attn
    mixer.cache_type, mixer.runs_on_trees = Own, False
    with pytest.raises(CannotSharePrefixes, match="Own has no joined"):
        tokens_read(model, PrefixCache(), SYSTEM)
    Own.joined, cache = classmethod(RecurrentCache.joined.__func__), PrefixCache()
    assert [tokens_read(model, cache, SYSTEM), tokens_read(model, cache, [*SYSTEM, 1], [2, 3])] == [20, 3]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="max_bytes"):
        PrefixCache(-1)
    with pytest.raises(ValueError, match="state_interval"):
        PrefixCache(state_interval=0)
    with pytest.raises(TypeError, match="prefix_cache is a dict"):
        tokens_read(ours(), {}, SYSTEM)
