import inspect
import json

import pytest
import torch
from transformers import AutoConfig

from fla_layers import FLAConfig, FLAForCausalLM, GatedLinearAttention
from tests.models.support import TINY


def saved_json(config, folder):
    config.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())


def save_edited(folder, **changes):
    (folder / "config.json").write_text(json.dumps(saved_json(FLAConfig(), folder) | changes))


@pytest.mark.parametrize(
    ("options", "count"),
    [({"hidden_size": 1024, "tie_word_embeddings": True}, 341_707_776), ({"hidden_size": 2048}, 1_365_514_240)],
)
def test_parameter_counts_of_the_published_sizes(options, count):
    with torch.device("meta"):
        model = FLAForCausalLM(FLAConfig(vocab_size=32000, num_hidden_layers=24, num_heads=4, **options))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_a_saved_config_spells_out_every_default_but_the_backend(tmp_path):
    saved = saved_json(FLAConfig(backend="triton"), tmp_path)
    layer_options = set(inspect.signature(GatedLinearAttention).parameters)
    assert layer_options - saved.keys() == {"backend"}
    expected = {"format_version": 1, "mixers": ["gla"], "intermediate_size": 5632, "tie_word_embeddings": False}
    assert {name: saved[name] for name in expected} == expected
    assert AutoConfig.from_pretrained(tmp_path).backend == "auto"


def test_a_cascade_mixer_inherits_its_heads_and_saves_its_other_options(tmp_path):
    mixers = ["gla", "cascade", {"type": "cascade", "num_heads": 4, "window": 8}]
    config = FLAConfig(**TINY | {"num_hidden_layers": 3}, num_heads=8, num_kv_heads=2, mixers=mixers)
    assert config.layer_types == ["linear_attention", "full_attention", "sliding_attention"]
    defaults = {"head_dim": None, "rope_theta": 1e4, "rotary_dim": None, "qkv_bias": False, "o_bias": False}
    defaults |= {"qk_norm": False, "rope_scaling": None}
    assert saved_json(config, tmp_path)["mixers"][1] == {"type": "cascade", "window": None, **defaults}
    layers = [block.attn for block in FLAForCausalLM(AutoConfig.from_pretrained(tmp_path)).model.layers[1:]]
    assert [(layer.num_heads, layer.num_kv_heads, layer.window) for layer in layers] == [(8, 2, None), (4, 2, 8)]


def test_a_newer_format_is_refused_before_its_contents(tmp_path):
    save_edited(tmp_path, format_version=2, mixers=["future"])
    with pytest.raises(ValueError, match=r"format_version is 2.*upgrade"):
        AutoConfig.from_pretrained(tmp_path)


def test_a_saved_config_with_another_tools_note_opens_with_a_warning(tmp_path):
    save_edited(tmp_path, trained_with="some tool")
    with pytest.warns(UserWarning, match="trained_with"):
        assert AutoConfig.from_pretrained(tmp_path).trained_with == "some tool"


def test_options_that_transformers_owns_are_accepted():
    config = FLAConfig(num_labels=3, num_attention_heads=8, attn_implementation="eager", dtype="bfloat16")
    assert (config.num_labels, config.num_heads, config.dtype) == (3, 8, torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mixers": ["mamba"]}, ValueError, "unknown type 'mamba'"),
        ({"mixers": [{"num_heads": 2}]}, ValueError, "unknown type None"),
        ({"mixers": [{"type": "gla", "window": 8}]}, ValueError, "unknown options .'window'"),
        ({"mixers": [{"type": "gla", "backend": "triton"}]}, ValueError, "unknown options .'backend'"),
        ({"mixers": "gla"}, TypeError, "mixers is 'gla'"),
        ({"mixers": [3]}, TypeError, "mixers holds 3"),
        ({"mixers": []}, ValueError, "mixers has 0 entries"),
        ({"mixers": ["gla"] * 3, "num_hidden_layers": 2}, ValueError, "mixers has 3 entries"),
        ({"use_shortconv": True}, ValueError, "unknown options .'use_shortconv'"),
        ({"n_ctx": None}, TypeError, "n_ctx"),
        ({"vocab_size": 0}, ValueError, "vocab_size"),
        ({"intermediate_size": 1.5}, TypeError, "intermediate_size"),
        ({"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        FLAConfig(**options)


def test_lm_eval_finds_no_limit_and_a_length_only_if_one_was_set(tmp_path):
    """tests/libraries/lm_eval_harness.py runs the harness, which takes the first of these names that is not None."""
    assert "n_ctx" not in saved_json(FLAConfig(), tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    lengths = [getattr(config, name, None) for name in ("n_positions", "max_position_embeddings", "n_ctx")]
    assert lengths == [None, None, 2**48]
    FLAConfig(n_ctx=4096).save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).n_ctx == 4096
