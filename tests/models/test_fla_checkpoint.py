import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from fla_layers import FLAForCausalLM, load_fla_checkpoint
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.oracle import FEATURE_MAPS
from tests.models.fla_format import (
    SMALL,
    TOKENS,
    as_saved,
    expected_logits,
    hub_folder,
    random_weights,
    with_fused_mlp,
    write,
    write_random,
)

SAVED_BY_FLA = Path(__file__).parent / "fixtures" / "fla"
SOFTMAX = {"layers": [1], "num_heads": 4}
HYBRID = SMALL | {"attn": SOFTMAX, "use_short_conv": True}
DELTA = {"model_type": "gated_deltanet", "num_heads": 2, "head_dim": 16}
KDA = DELTA | {"model_type": "kda"}
LAYER = "model.layers.0."


@torch.no_grad()
def assert_logits(model, expected):
    assert_close(model(TOKENS[None].to(model.device)).logits[0], expected, TOLERANCE[model.dtype])


def assert_opens(folder, expected, **arguments):
    assert_logits(load_fla_checkpoint(folder, dtype=torch.float64, **arguments).to(DEVICE), expected)


@pytest.mark.parametrize("name", ["convolution", "hybrid", "gated_deltanet", "kda", "kda_bounded"])
def test_logits_of_checkpoints_that_fla_saved(name):
    model, expected = load_fla_checkpoint(SAVED_BY_FLA / name), load_file(SAVED_BY_FLA / name / "expected.safetensors")
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_heads": 2, "expand_k": 0.75, "expand_v": 2},
        {"num_kv_heads": 2},
        {"intermediate_size": None},
        {"intermediate_size": None, "hidden_ratio": 7},
        {"intermediate_size": None, "hidden_ratio": None},
        {"norm_eps": 0.1},
        *({"feature_map": name} for name in FEATURE_MAPS if name is not None),
        {"use_short_conv": True},
        {"use_short_conv": True, "conv_size": 2, "num_kv_heads": 1},
        {"use_short_conv": True, "share_conv_kernel": True, "conv_size": 3},
        {"use_short_conv": True, "share_conv_kernel": True, "attn": SOFTMAX},
        {"use_short_conv": False, "share_conv_kernel": True},
        {"use_output_gate": False},
        {"clamp_min": -0.04},
        {"elementwise_affine": False},
        {"elementwise_affine": None},
        {"tie_word_embeddings": True},
        {"fuse_norm": False},
        {"attn_mode": "fused_chunk", "fuse_swiglu": False, "use_gk": False, "use_gv": True, "use_l2warp": True},
        {"fuse_cross_entropy": False, "fuse_linear_cross_entropy": True, "max_position_embeddings": 4},
        {"hidden_act": "swish", "attnres_block_size": None, "attn": []},
        {"attn": SOFTMAX},
        {"attn": SOFTMAX, "num_heads": 2, "num_kv_heads": 1},
        {"attn": SOFTMAX | {"num_kv_heads": 2, "qkv_bias": True, "window_size": 3}},
        {"attn": SOFTMAX | {"o_bias": True, "rope_theta": 50, "rotary_dim": 8}},
        {"attn": [{"layers": [3, 0], "num_heads": 2}, SOFTMAX | {"window_size": 2}], "num_hidden_layers": 4},
        {"model_type": "gated_deltanet", "num_hidden_layers": 1},
        DELTA | {"num_v_heads": 4, "expand_v": 0.5, "conv_size": 2, "allow_neg_eigval": True, "attn": SOFTMAX},
        DELTA | {"use_short_conv": False, "output_gate_activation": "sigmoid", "norm_eps": 0.1},
        DELTA | {"use_gate": False, "tie_word_embeddings": True},
        {"model_type": "kda", "num_hidden_layers": 1},
        KDA | {"num_v_heads": 4, "expand_v": 0.5, "conv_size": 2, "allow_neg_eigval": True, "attn": SOFTMAX},
        KDA | {"use_short_conv": False, "lower_bound": -2, "norm_eps": 0.1},
    ],
    ids=str,
)
def test_each_option_matches_the_oracle(tmp_path, options):
    assert_opens(tmp_path, write_random(tmp_path, **options))


def test_the_oldest_layout(tmp_path):
    config = SMALL | {"num_heads": 2, "norm_eps": 0.1}
    weights = random_weights(config)
    saved = SMALL | {"num_attention_heads": 2, "rms_norm_eps": 0.1, "attn_mode": "fused_chunk"}
    write(tmp_path, saved, with_fused_mlp(as_saved(config, weights)), "pytorch_model.bin")
    assert_opens(tmp_path, expected_logits(config, weights))


def test_a_gated_deltanet_with_the_leftovers_of_early_releases(tmp_path):
    config = SMALL | DELTA | {"expand_k": 1, "norm_first": False, "qk_activation": "silu", "qk_norm": "l2"}
    config |= {"use_beta": True, "use_output_norm": True}
    weights = random_weights(config)
    write(tmp_path, config, with_fused_mlp(weights) | {f"model.layers.{n}.attn.D": torch.ones(2) for n in range(2)})
    assert_opens(tmp_path, expected_logits(config, weights))


@pytest.mark.parametrize("shared", [False, True])
def test_the_tensors_decide_the_layout_when_the_config_is_stale(tmp_path, shared):
    config = SMALL | {"use_short_conv": True, "share_conv_kernel": shared}
    weights = random_weights(config)
    write(tmp_path, config | {"share_conv_kernel": not shared, "fuse_norm": True}, weights)
    assert_opens(tmp_path, expected_logits(config, weights))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("layout", [dict, with_fused_mlp])
def test_file_formats(tmp_path, file, shards, layout):
    weights = random_weights(HYBRID)
    write(tmp_path, HYBRID, layout(as_saved(HYBRID, weights)), file, shards)
    assert_opens(tmp_path, expected_logits(HYBRID, weights))


def test_arguments_choose_among_weight_files(tmp_path):
    choices = {
        "model.safetensors": {},
        "pytorch_model.bin": {"use_safetensors": False},
        "model.ema.safetensors": {"variant": "ema"},
    }
    weights = {file: random_weights(SMALL) for file in choices}
    for file in choices:
        write(tmp_path, SMALL, weights[file], file)
    for file, arguments in choices.items():
        assert_opens(tmp_path, expected_logits(SMALL, weights[file]), **arguments)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embeddings.weight"]])
def test_a_tied_weight_under_the_name_of_the_head(tmp_path, names):
    config = SMALL | {"tie_word_embeddings": True}
    weights = random_weights(config)
    expected = expected_logits(config, weights)
    tied = weights.pop("model.embeddings.weight")
    model = load_fla_checkpoint(write(tmp_path, config, weights | dict.fromkeys(names, tied), "pytorch_model.bin"))
    assert model.lm_head.weight is model.model.embeddings.weight
    assert_logits(model, expected)


def test_what_transformers_4_wrote_is_no_option(tmp_path):
    written = {
        "_name_or_path": "runs/gla",
        "_attn_implementation_autoset": True,
        "architectures": ["GLAForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_gla.GLAConfig"},
        "transformers_version": "4.38.2",
        "torch_dtype": "float64",
        "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
        "pruned_heads": {},
        "max_length": 20,
        "num_beam_groups": 1,
        "top_k": 50,
        "temperature": 1.0,
        **dict.fromkeys(["is_decoder", "torchscript", "use_bfloat16", "output_attentions", "do_sample"], False),
        **dict.fromkeys(["prefix", "sep_token_id", "decoder_start_token_id", "bad_words_ids", "problem_type"]),
    }
    expected = write_random(tmp_path / "fla", **written)
    model = load_fla_checkpoint(tmp_path / "fla")
    assert model.dtype == torch.float64
    assert_logits(model, expected)
    model.save_pretrained(tmp_path / "ours")
    assert "GLA" not in (tmp_path / "ours" / "config.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "dtype"),
    [({}, torch.bfloat16), ({"dtype": "auto"}, torch.bfloat16), ({"dtype": "float32"}, torch.float32)],
)
def test_dtype(tmp_path, arguments, dtype):
    write(tmp_path, SMALL, {name: tensor.bfloat16() for name, tensor in random_weights(SMALL).items()})
    assert {parameter.dtype for parameter in load_fla_checkpoint(tmp_path, **arguments).parameters()} == {dtype}


def test_a_device_map_that_offloads_a_block(tmp_path):
    weights = random_weights(HYBRID)
    folder = write(tmp_path / "fla", HYBRID, with_fused_mlp(as_saved(HYBRID, weights)))
    device = 0 if DEVICE == "cuda" else "cpu"
    device_map = dict.fromkeys(["model.embeddings", "model.layers.1", "model.norm", "lm_head"], device)
    model = load_fla_checkpoint(
        folder, device_map=device_map | {"model.layers.0": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    assert_logits(model, expected_logits(HYBRID, weights))


def test_a_hub_id_with_a_revision_and_a_subfolder(tmp_path):
    weights = random_weights(SMALL)
    write(hub_folder(tmp_path, "owner/gla", "v2") / "final", SMALL, weights, shards=2)
    arguments = {"cache_dir": tmp_path, "revision": "v2", "subfolder": "final", "local_files_only": True}
    assert_opens("owner/gla", expected_logits(SMALL, weights), **arguments)


def test_other_arguments(tmp_path):
    write_random(tmp_path)
    model, loading = load_fla_checkpoint(tmp_path, backend="torch", eos_token_id=5, output_loading_info=True)
    assert model.model.layers[0].attn.backend == "torch"
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 5
    assert (model.name_or_path, model.training, any(loading.values())) == (str(tmp_path), False, False)
    with pytest.raises(TypeError, match="devise_map"):
        load_fla_checkpoint(tmp_path, devise_map="auto")


def test_generation_settings_come_from_the_argument_then_their_file_then_the_config(tmp_path):
    def settings(**arguments):
        found = load_fla_checkpoint(tmp_path, **arguments).generation_config
        return found.bos_token_id, found.eos_token_id, found.repetition_penalty

    write_random(tmp_path, repetition_penalty=1.5)
    assert settings() == (1, 2, 1.5)
    GenerationConfig(eos_token_id=[3, 4], repetition_penalty=2.0).save_pretrained(tmp_path)
    assert settings() == (None, [3, 4], 2.0)
    assert settings(generation_config=GenerationConfig(bos_token_id=7, repetition_penalty=3.0)) == (7, None, 3.0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("error:The saved config has the unknown options")
def test_the_result_saves_and_reopens_as_an_ordinary_model(tmp_path, tied):
    config = HYBRID | {"share_conv_kernel": True, "tie_word_embeddings": tied}
    weights = random_weights(config)
    folder = write(tmp_path / "fla", config, with_fused_mlp(as_saved(config, weights)))
    load_fla_checkpoint(folder).save_pretrained(tmp_path / "ours")
    assert load_file(tmp_path / "ours" / "model.safetensors").keys() == weights.keys()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float64).to(DEVICE)
    assert type(model) is FLAForCausalLM
    assert model.generation_config.eos_token_id == 2
    assert_logits(model, expected_logits(config, weights))
    prompt = TOKENS[None].to(DEVICE)
    assert torch.equal(*(model.generate(prompt, max_new_tokens=4, use_cache=cached) for cached in (True, False)))


def test_another_library_may_own_the_model_type(tmp_path, monkeypatch):
    class OtherConfig(PreTrainedConfig):
        model_type = "gla"

    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", dict(CONFIG_MAPPING._extra_content))
    AutoConfig.register("gla", OtherConfig, exist_ok=True)
    assert_opens(tmp_path, write_random(tmp_path))
    assert type(AutoConfig.from_pretrained(tmp_path)) is OtherConfig


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model_type": "delta_net"}, "model_type is 'delta_net'"),
        ({"model_type": ["gla"]}, r"model_type is \['gla'\]"),
        (DELTA, "gk_proj.0.weight is unknown"),
        (DELTA | {"qk_norm": "sum"}, "qk_norm is 'sum'"),
        (DELTA | {"head_dim": 512}, "head_dim is 512"),
        (DELTA | {"lower_bound": -5, "clamp_min": -1}, r"options \['clamp_min', 'lower_bound'\]"),
        (KDA | {"attnres_block_size": 1}, "attnres_block_size is 1"),
        (KDA | {"use_gate": False}, r"options \['use_gate'\]"),
        ({"attnres_block_size": 2}, "attnres_block_size is 2"),
        ({"hidden_act": "powlu"}, "hidden_act is 'powlu'"),
        ({"feature_map": "t2r"}, "feature_map is 't2r'"),
        ({"use_rope": True, "conv_bias": True}, r"options \['conv_bias', 'use_rope'\]"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"norm_eps": 1e-6, "rms_norm_eps": 1e-5}, "norm_eps is 1e-06 and its older name rms_norm_eps is 1e-05"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"attn": SOFTMAX | {"qk_norm": True}}, r"attn has the unsupported options \['qk_norm'\]"),
        ({"attn": {"layers": [1]}}, "expected a dict with num_heads"),
        ({"attn": "full"}, "attn holds 'full'"),
        ({"attn": SOFTMAX | {"layers": [2]}}, "attn has 2 in layers"),
        ({"attn": SOFTMAX | {"layers": [-1]}}, "attn has -1 in layers"),
        ({"attn": [SOFTMAX, SOFTMAX]}, "attn has 1 in layers"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from model.embeddings.weight"),
        ({"num_hidden_layers": 1}, r"layers\.1\.\S+ is unknown; and 6 more"),
    ],
    ids=str,
)
def test_options_are_refused_by_name(tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        load_fla_checkpoint(write(tmp_path, SMALL | options, random_weights(SMALL)))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("attn.q_proj.bias", torch.ones(32), "is unknown"),
        ("attn.g_norm.weight", torch.ones(16), "is unknown"),
        ("attn.h_conv1d.weight", torch.ones(64, 1, 4), "is unknown"),
        ("attn.gk_proj.1.bias", None, "is missing"),
        ("mlp.up_proj.weight", None, "is missing"),
        ("mlp.gate_proj.weight", torch.ones(96, 64), r"has shape \[96, 64\], expected \[48, 64\]"),
        ("attn.g_norm_swish_gate.weight", torch.ones(64), r"has shape \[64\], expected \[16\]"),
        ("attn.o_proj.weight", torch.ones(64, 64, dtype=torch.int8), "has dtype torch.int8"),
    ],
)
def test_tensors_are_refused_by_name(tmp_path, name, tensor, words):
    tensors = as_saved(SMALL, random_weights(SMALL)) | {LAYER + name: tensor}
    write(tmp_path, SMALL, {key: value for key, value in tensors.items() if value is not None})
    with pytest.raises(ValueError, match=f"config.json: {LAYER}{name} {words}"):
        load_fla_checkpoint(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("file", "content", "error", "words"),
    [
        ("config.json", None, OSError, "config.json"),
        ("config.json", "{", ValueError, "config.json of .* is not valid JSON"),
        ("generation_config.json", "[]", ValueError, "generation_config.json of .* holds a list"),
        ("model.safetensors.index.json", None, OSError, "has no weights"),
        ("model-00002-of-00002.safetensors", None, OSError, "has no model-00002-of-00002.safetensors"),
        ("model-00002-of-00002.safetensors", "cut short", ValueError, "model-00002-of-00002.safetensors of .* cannot"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, file, content, error, words):
    write(tmp_path, SMALL, random_weights(SMALL), shards=2)
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_text(content)
    with pytest.raises(error, match=words):
        load_fla_checkpoint(tmp_path)


def test_a_config_that_an_editor_gave_a_byte_order_mark(tmp_path):
    expected = write_random(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(SMALL), encoding="utf-8-sig")
    assert_opens(tmp_path, expected)
