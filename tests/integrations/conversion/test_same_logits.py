"""With softmax mixers, against transformers' own models in float64."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from fla_layers import FLAForCausalLM, convert_model, patch, shared_prefix_generate
from fla_layers.models.shared_prefix import tree
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.integrations.conversion.support import EXACT, LLAMA3, YARN, oracle_of, smollm2_and_text, source_model
from tests.integrations.support import tokens
from tests.models.graphs import count_replays
from tests.models.shared_prefix.support import assert_same_as_plain_batch, left_padded, random_rows


def scaled(rope, **changes):
    return {"rope_parameters": rope | changes, "max_position_embeddings": 128, "head_dim": 16}


# The support's Mistral, Qwen and SmolLM3 models have windows.
SOURCES = {
    "llama": {},
    "llama-3": scaled(LLAMA3) | {"tie_word_embeddings": True},
    "llama-linear": scaled({"rope_type": "linear", "rope_theta": 1e3, "factor": 3.0}) | {"attention_bias": True},
    "llama-yarn": scaled(YARN, beta_fast=3, beta_slow=0.5, truncate=False, mscale=2.0, mscale_all_dim=0.5),
    "mistral": {"num_key_value_heads": 1, "hidden_act": "swish"},
    "ministral": {},
    "qwen2": scaled(YARN, attention_factor=0.8),
    "qwen3": scaled(YARN) | {"rms_norm_eps": 0.1},
    "smollm3": {"no_rope_layers": [1, 0]},
}
OUR_NAMES = {
    "embed_tokens": "embeddings",
    "self_attn": "attn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "mlp_norm",
}


def make_source(name, dtype=torch.float64):
    return source_model(name.partition("-")[0], dtype, **SOURCES[name])


@pytest.mark.parametrize("name", SOURCES)
def test_logits_and_gradients_are_the_sources(name):
    source, input_ids = make_source(name), tokens(2, 50)
    model, oracle = convert_model(source, mixers=["cascade"]), oracle_of(source)
    logits, expected = model(input_ids).logits, oracle(input_ids).logits
    assert type(model) is FLAForCausalLM
    assert_close(logits, expected, EXACT)
    cotangent = torch.randn_like(logits)
    torch.autograd.backward([logits, expected], [cotangent, cotangent])
    ours = dict(model.named_parameters())
    for path, weight in oracle.model.named_parameters():
        assert_close(ours.pop(".".join(OUR_NAMES.get(x, x) for x in path.split("."))).grad, weight.grad, EXACT, path)
    assert not ours


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("qwen3", {"type": "neighborhood", "num_kv_heads": 4}),
        ("qwen2", {"type": "cascade", "num_kv_heads": None, "o_bias": True}),
    ],
)
@torch.no_grad()
def test_equivalent_entries_give_the_same_logits(name, entry):
    source, input_ids = make_source(name), tokens(2, 50)
    assert_close(convert_model(source, [entry])(input_ids).logits, oracle_of(source)(input_ids).logits, EXACT)


@torch.no_grad()
def test_an_entrys_options_replace_the_sources():
    model, input_ids = convert_model(make_source("mistral"), [{"type": "cascade", "window": 9}]), tokens(1, 20)
    wider = source_model("mistral", **SOURCES["mistral"], sliding_window=9)
    assert_close(model(input_ids).logits, oracle_of(wider)(input_ids).logits, EXACT)


@pytest.mark.parametrize("name", ["llama-3", "qwen3"])
@pytest.mark.slow_if(lambda name: name == "llama-3")
def test_replayed_steps_and_shared_prefixes_generate_the_sources_tokens(name, monkeypatch):
    monkeypatch.setattr(tree, "MIN_SAVED_TOKENS", 1)
    source, replays = make_source(name, torch.float32), count_replays(monkeypatch)
    model, (input_ids, mask) = convert_model(source), left_padded(random_rows(0, count=4, longest_piece=20))
    options = dict(attention_mask=mask, max_new_tokens=10, min_new_tokens=10, output_logits=True)
    options["return_dict_in_generate"] = True
    expected = oracle_of(source).generate(input_ids, **options)
    for output in (model.generate(input_ids, **options), shared_prefix_generate(model, input_ids, **options)):
        assert output.sequences.tolist() == expected.sequences.tolist()
        assert_close(torch.stack(output.logits), torch.stack(expected.logits), TOLERANCE[torch.float32])
    assert replays


def test_blocks_on_a_tree_share_only_rotations_of_the_same_scaling(monkeypatch):
    monkeypatch.setattr(tree, "MIN_SAVED_TOKENS", 1)
    model = convert_model(make_source("qwen3", torch.float32), ["cascade", {"type": "cascade", "rope_scaling": None}])
    assert_same_as_plain_batch(model, *left_padded(random_rows(0, count=4)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama-3", "qwen3"], ids=["tied", "untied"])
@torch.no_grad()
def test_the_result_is_a_copy_with_the_sources_settings(name, dtype):
    source = make_source(name).to(dtype).train()
    source.generation_config.update(do_sample=True, top_k=7, eos_token_id=[2, 5], cache_implementation="static")
    before = {name: x.clone() for name, x in source.state_dict().items()}, source.config.to_dict()
    model = convert_model(source, ["gated_delta", "cascade"])
    assert {(x.dtype, x.device, x.requires_grad) for x in model.parameters()} == {(dtype, source.device, True)}
    assert model.training and model.config.dtype == dtype
    assert (model.lm_head.weight is model.model.embeddings.weight) == (name == "llama-3")
    assert [getattr(model.config, f"{x}_token_id") for x in ("pad", "bos", "eos")] == [0, 1, 2]
    assert model.config.n_ctx == source.config.max_position_embeddings
    assert model.generation_config.top_k == 7 and model.generation_config.cache_implementation is None

    model.generation_config.eos_token_id.append(9)
    for weight in model.parameters():
        weight.fill_(torch.nan)
    torch.testing.assert_close(source.state_dict(), before[0], rtol=0, atol=0)
    assert source.config.to_dict() == before[1]
    assert (source.generation_config.eos_token_id, source.generation_config.cache_implementation) == ([2, 5], "static")


@torch.no_grad()
def test_the_weights_decide_what_is_tied(tmp_path):
    source, input_ids = make_source("llama-3"), tokens(1, 9)
    source.lm_head.weight = torch.nn.Parameter(torch.randn_like(source.lm_head.weight))
    convert_model(source).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert_close(loaded(input_ids).logits, oracle_of(source)(input_ids).logits, EXACT)
    assert len(loaded.config.mixers) == 1


def test_initialising_spares_the_converted_weights():
    model = convert_model(make_source("qwen3"), ["mamba2", "cascade"])
    before = {name: x.clone() for name, x in model.state_dict().items()}
    model.init_weights()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@torch.no_grad()
def test_a_patched_and_used_source_converts_and_stays_patched():
    source, input_ids = make_source("qwen3", torch.float32), tokens(1, 20)
    expected = oracle_of(source)(input_ids).logits
    patch(source)(input_ids, output_hidden_states=True)  # which leaves hooks, as checkpointing does
    source.gradient_checkpointing_enable()
    source.enable_input_require_grads()
    assert_close(convert_model(source)(input_ids).logits, expected, TOLERANCE[torch.float32])
    assert "forward" in vars(source)


@pytest.mark.hub
@torch.no_grad()
def test_smollm2_keeps_its_logits():
    source, input_ids = smollm2_and_text()
    assert_close(convert_model(source)(input_ids).logits, source(input_ids).logits, TOLERANCE[torch.float32])
