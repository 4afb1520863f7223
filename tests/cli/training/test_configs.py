"""`--model` as a config file, or a folder with only that."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Mamba2Config

from fla_layers import FLAConfig, FLAForCausalLM, load_fla_checkpoint
from fla_layers.cli.configs import build_from_config
from fla_layers.cli.console import CommandError
from tests.cli.support import QUICK, WORDS, losses, save_tokenizer
from tests.cli.training.support import assert_same_run, stopped_run, train
from tests.helpers import TOLERANCE, assert_close
from tests.models.fla_format import SMALL, TOKENS, expected_logits, random_weights, write

OURS = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "mixers": ["gla", "cascade"]}
LLAMA = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA |= {"intermediate_size": 48, "vocab_size": 100, "pad_token_id": 0}
# Shapes and options as in flame's configs. The sizes are those of fla 0.6.2's own models.
FLAME = {"hidden_size": 1024, "bos_token_id": 1, "eos_token_id": 2, "fuse_cross_entropy": True, "use_cache": True}
FLAS = {
    "gla": ({"attn_mode": "chunk", "use_gk": True, "use_gv": False, "hidden_act": "swish"}, 374_475_776),
    "gated_deltanet": ({"head_dim": 256, "num_heads": 6, "expand_v": 2, "use_gate": True}, 512_272_124),
    "kda": ({"num_heads": 8}, 386_994_368),
    "transformer": ({"num_heads": 16, "attention_bias": False, "max_position_embeddings": 8192}, 373_867_520),
    "mamba2": (
        {"norm_eps": 1e-4, "rms_norm": True, "time_step_rank": 128, "transformers_version": "4.50.1"},
        382_387_712,
    ),
}


def config_file(folder, options, encoding="utf-8", name="mine.json"):
    (folder / name).write_text(options if isinstance(options, str) else json.dumps(options), encoding)
    return str(folder / name)


@pytest.mark.parametrize(("options", "kind"), [(OURS, "FLAForCausalLM"), (LLAMA, "LlamaForCausalLM")])
def test_a_config_file_trains_from_random_weights_and_resumes(tmp_path, text_file, refusal, options, kind):
    file = config_file(tmp_path, options)
    flags = ["--model", file, "--data", text_file, *QUICK, "--max-steps", 4, "--logging-steps", 1]
    flags += ["--learning-rate", 0.01, "--precision", "float32"]
    assert train(tmp_path / "whole", *flags) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert (type(model).__name__, model.config.vocab_size, model.generation_config.eos_token_id) == (kind, 257, 256)
    assert losses(tmp_path / "whole")[-1] < losses(tmp_path / "whole")[0] - 0.3
    assert model.get_input_embeddings().padding_idx is None

    stopped = stopped_run(tmp_path / "stopped", *flags, step=2)
    config_file(tmp_path, options | {"hidden_size": 64})
    assert "(mine.json has changed)" in refusal("train", "--output-dir", stopped, *flags, "--resume")
    assert train(stopped, "--resume") == 0
    assert_same_run(stopped, tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 48), ({"n_ctx": 100}, 100), ({"mixers": [{"type": "cascade", "window": 8}]}, FLAConfig.n_ctx)],
)
def test_the_harness_is_told_how_far_softmax_attention_was_trained(tmp_path, text_file, options, expected):
    assert train(tmp_path / "out", "--model", config_file(tmp_path, OURS | options), "--data", text_file, *QUICK) == 0
    assert FLAConfig.from_pretrained(tmp_path / "out").n_ctx == expected


def test_a_folder_with_only_a_config_brings_its_tokenizer(tmp_path):
    FLAConfig(**OURS, vocab_size=64).save_pretrained(start := tmp_path / "start")
    (text := tmp_path / "words.txt").write_text("w5 w8 w13 w21 " * 50)
    assert train(tmp_path / "out", "--model", save_tokenizer(start), "--data", text, *QUICK) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == WORDS
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == 64


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "model.gguf", "weights.pt", "training_log.json"])
def test_a_folder_whose_weights_do_not_open_is_not_taken_for_a_config(tmp_path, text_file, refusal, name):
    FLAConfig(**OURS).save_pretrained(start := tmp_path / "start")
    (start / name).write_text("{}")
    flags = ["--model", save_tokenizer(start), "--data", text_file, "--output-dir", tmp_path / "out"]
    assert "cannot load" in refusal("train", *flags)


@pytest.mark.parametrize("kind", FLAS)
def test_flas_configs_give_models_of_its_sizes(tmp_path, kind):
    options, size = FLAS[kind]
    with torch.device("meta"):
        model, _ = build_from_config(config_file(tmp_path, FLAME | options | {"model_type": kind}))
    assert model.num_parameters() == size
    assert isinstance(model, FLAForCausalLM) or model.config.layer_norm_epsilon == 1e-4


def test_flas_transformer_has_the_logits_of_its_attention_blocks(tmp_path):
    attention = {"num_heads": 4, "num_kv_heads": 2, "qkv_bias": True, "window_size": 5, "rope_theta": 50.0}
    as_hybrid = SMALL | {"attn": attention | {"layers": [0, 1]}}
    write(tmp_path, SMALL | attention | {"model_type": "transformer"}, weights := random_weights(as_hybrid))
    logits = load_fla_checkpoint(tmp_path, dtype=torch.float64)(TOKENS[None]).logits[0]
    assert_close(logits, expected_logits(as_hybrid, weights), TOLERANCE[torch.float64])


def test_transformers_own_mamba2_keeps_its_groups(tmp_path):
    Mamba2Config(hidden_size=32, num_heads=4, head_dim=16, n_groups=2, num_hidden_layers=1).save_pretrained(tmp_path)
    config = build_from_config(str(tmp_path))[0].config
    assert (config.n_groups, list(config.time_step_limit)) == (2, [0, torch.inf])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_as_windows_does(tmp_path, encoding):
    text = json.dumps(OURS, indent=1).replace("\n", "\r\n")
    assert build_from_config(config_file(tmp_path, text, encoding))[0].config.hidden_size == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (OURS | {"num_head": 2, "transformers_version": "5.17.0"}, r"unknown options \['num_head'\]"),
        (OURS | {"mixers": ["gka"]}, "gka"),
        ('{"hidden_size": 32, "hidden_size": 64}', "sets hidden_size twice"),
        ('{"hidden_size": 32,\n}', "line [12]"),
        ("[]", "expected a JSON object"),
        ("{}", "expected a JSON object of options"),
        ({"model_type": "delta_net"}, "model_type is 'delta_net'"),
        ({"model_type": "gla", "attnres_block_size": 2}, "attnres_block_size is 2"),
        ({"model_type": "mamba2", "norm_before_gate": True}, "norm_before_gate is True"),
        ({"model_type": "t5"}, "model_type is 't5'"),
        (LLAMA | {"num_key_value_head": 1}, "did you mean num_key_value_heads"),
    ],
)
def test_a_wrong_config_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(CommandError, match=f"(?s)cannot load the config .*mine.json: .*{message}"):
        build_from_config(config_file(tmp_path, options))


def test_random_weights_take_no_adapter(tmp_path, refusal):
    for model in ("tiny", config_file(tmp_path, OURS)):
        assert "--lora adapts trained weights" in refusal(
            "train", "--model", model, "--lora", 2, "--output-dir", tmp_path
        )
