from types import SimpleNamespace

import pytest
import torch
from transformers import BartConfig, BartForConditionalGeneration, DynamicCache, GenerationConfig

from fla_layers import shared_prefix_generate
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.shared_prefix import CannotSharePrefixes
from tests.helpers import DEVICE
from tests.models.shared_prefix.support import left_padded, llama_style, ours

BATCH = left_padded([[1, 2, 3, 4, 5, 6], [1, 2, 3, 7]])
OPTIONS = {
    "use_cache": False,
    "cache_implementation": "static",
    "prefill_chunk_size": 2,
    "output_attentions": True,
    "output_hidden_states": True,
    "prompt_lookup_num_tokens": 2,
    "assistant_early_exit": 1,
    "guidance_scale": 2.0,
    "token_healing": True,
}


def assert_refused(model, words, batch=BATCH, **options):
    implementation = model.config._attn_implementation
    with pytest.raises(CannotSharePrefixes, match=words):
        shared_prefix_generate(model, *batch, max_new_tokens=4, **options)
    assert model.config._attn_implementation == implementation


@pytest.mark.parametrize("name", OPTIONS)
def test_options_are_refused_wherever_they_come_from(name):
    for model in (ours(), llama_style()):
        assert_refused(model, name, **{name: OPTIONS[name]})
        assert_refused(model, name, generation_config=GenerationConfig(**{name: OPTIONS[name]}))
        setattr(model.generation_config, name, OPTIONS[name])
        assert_refused(model, name)


def test_other_inputs_and_searches_are_refused():
    model = llama_style()
    inputs = {
        "assistant_model": model,
        "cache": DynamicCache(),
        "past_key_values": DynamicCache(),
        "inputs_embeds": torch.zeros(2, 6, 64),
        "position_ids": BATCH[0],
        "custom_generate": print,
        "synced_gpus": True,
        "max_new_token": 3,
    }
    for name, value in inputs.items():
        assert_refused(model, f"got {name}", **{name: value})
    assert_refused(model, "contrastive_search", penalty_alpha=0.5, top_k=4)


@pytest.mark.parametrize(
    ("model_type", "options", "words"),
    [
        ("falcon", {"alibi": True, "head_dim": ...}, "ALiBi"),
        ("bloom", {}, "do not call transformers' attention interface"),
        ("mamba", {}, "linear_attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 8}, "chunked_attention"),
        (
            "llama4_text",
            {"num_local_experts": 2, "intermediate_size_mlp": 8, "no_rope_layers": [0, 0]},
            "index in the row",
        ),
        ("opt", {"ffn_dim": 8}, "positions from its cache's length"),
        ("doge", {}, "computes with its attention mask"),
        ("stablelm", {}, "keyword arguments"),
        ("llama", {"is_causal": False}, "causal"),
        ("llama", {"sliding_window": 4}, "limits its cache but not its masks"),
        ("llama", {"head_dim": 514}, "keys have size 514"),
    ],
)
def test_models_are_refused_by_their_feature(model_type, options, words):
    assert_refused(llama_style(model_type, **options), words)


def test_an_encoder_decoder_is_refused():
    config = BartConfig(vocab_size=8, d_model=16, encoder_layers=1, decoder_layers=1)
    assert_refused(BartForConditionalGeneration(config), "encoder-decoder")


def test_attention_dropout_is_refused_only_in_training():
    model = llama_style(attention_dropout=0.1)
    shared_prefix_generate(model, *BATCH, max_new_tokens=1)
    assert_refused(model.train(), "attention dropout")


def test_a_layer_that_mixes_tokens_in_its_own_way_is_refused():
    model = llama_style()
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)
    assert_refused(model, "only 1 of its 2 layers")


def test_a_window_over_gaps_in_the_mask_is_refused():
    mask = BATCH[1].clone()
    mask[0, 2] = 0
    assert_refused(llama_style("mistral", sliding_window=4), "sliding window would count", (BATCH[0], mask))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda inputs: {"token_type_ids": inputs["input_ids"]}, "adds token_type_ids to the prompt"),
        (lambda inputs: {"position_ids": inputs["position_ids"] + 2}, "do not simply count"),
        (lambda inputs: {"attention_mask": inputs["attention_mask"][:, 1:]}, "reshapes attention_mask"),
        (lambda inputs: {CACHE_NAME: SimpleNamespace(get_seq_length=lambda: 3)}, "cache that is not empty"),
    ],
)
def test_a_model_that_changes_the_prompt_is_refused(change, words):
    model = llama_style()
    model.register_forward_pre_hook(lambda _, args, inputs: (args, inputs | change(inputs)), with_kwargs=True)
    assert_refused(model, words)


def test_a_wrapper_that_generates_by_another_model_is_refused():
    model = llama_style()
    model.generate = llama_style().generate
    assert_refused(model, "never called")


def test_a_window_that_the_mask_lacks_is_refused():
    model = llama_style("qwen2")
    model.model.layers[0].self_attn.sliding_window = 3
    assert_refused(model, "its sliding_window is 3, but its mask's is None")


def test_a_model_that_drops_its_cache_midway_is_refused():
    assert_refused(llama_style("phi3", original_max_position_embeddings=7), "without its cache")


@pytest.mark.parametrize(
    ("input_ids", "mask", "error", "words"),
    [
        ([[1, 2], [1, 0]], [[1, 1], [1, 0]], ValueError, "attention_mask has right padding"),
        ([[1, 2], [1, 0]], None, ValueError, "attention_mask has right padding"),
        ([[1, 2], [1, 2]], [[1, 1], [0, 0]], ValueError, "attention_mask masks a whole row"),
        ([[1, 2]], [[1, 2]], ValueError, "attention_mask holds 2"),
        ([[1, 2]], [[1, 1, 1]], ValueError, "attention_mask has shape"),
        ([[1, -100]], None, ValueError, "input_ids holds -100"),
        ([1, 2], None, ValueError, "input_ids has shape"),
        ([[1.0]], None, TypeError, "input_ids has dtype"),
    ],
)
def test_bad_batches_are_named(input_ids, mask, error, words):
    batch = (None if x is None else torch.tensor(x, device=DEVICE) for x in (input_ids, mask))
    with pytest.raises(error, match=words):
        shared_prefix_generate(llama_style(), *batch, max_new_tokens=1)


def test_an_empty_batch_and_a_model_without_a_head_are_named():
    with pytest.raises(ValueError, match="at least one row and one token"):
        shared_prefix_generate(ours(), BATCH[0][:, :0])
    with pytest.raises(TypeError, match="model is a FLAModel"):
        shared_prefix_generate(ours().model, *BATCH)
