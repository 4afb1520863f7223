"""Where models and tokenizers come from. `make test-oldest` runs this file too, as it goes through every command."""

import json
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from fla_layers import FLAForCausalLM
from fla_layers.cli.configs import build_preset
from fla_layers.cli.console import CommandError
from fla_layers.cli.loading import load_saved
from fla_layers.cli.main import main
from fla_layers.cli.presets import PRESETS
from tests.cli.support import BOS_AND_EOS, QUICK, WORDS, save_tokenizer
from tests.helpers import TOLERANCE, assert_close
from tests.models.fla_format import SMALL, TOKENS, expected_logits, hub_folder, random_weights, write, write_random
from tests.models.oracle import document_logits


@pytest.fixture
def fla(tmp_path):
    """A checkpoint of fla's without a tokenizer, and its weights."""
    weights = random_weights(SMALL)
    return write(tmp_path / "fla", SMALL | {"eos_token_id": None}, weights), weights


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Stands in for the Hub: the client is offline, and finds what a test puts into its cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    return run


def oracle_logits(weights, ids):
    return document_logits({name: tensor.double() for name, tensor in weights.items()}, torch.tensor(ids), [{}, {}])


@pytest.mark.parametrize(
    ("prompt", "special_tokens", "template", "ids"),
    [
        ("w7 w9", BOS_AND_EOS, None, [7, 9]),
        ("w7 w9", BOS_AND_EOS, "<s> $A </s>", [1, 7, 9]),
        ("", BOS_AND_EOS, None, [1]),
        ("", BOS_AND_EOS, "$A </s>", [1]),
        ("", {"eos_token": "</s>"}, None, [2]),
    ],
)
def test_generate_continues_the_prompt_with_an_fla_model(command, tmp_path, fla, prompt, special_tokens, template, ids):
    folder, weights = fla
    tokenizer = save_tokenizer(tmp_path / "tokenizer", special_tokens, template=template)
    out = command("generate", "--model", folder, "--tokenizer", tokenizer, "--prompt", prompt, "--max-new-tokens", 6)
    expected = list(ids)
    for _ in range(6):
        expected.append(oracle_logits(weights, expected)[-1].argmax().item())
    assert [word for word in out.split() if "<" not in word] == [f"w{n}" for n in expected[len(ids) :] if n > 2]


def test_an_empty_prompt_needs_a_token_to_start_from(refusal, tmp_path, fla):
    flags = ["--tokenizer", save_tokenizer(tmp_path / "tokenizer", {}), "--prompt", ""]
    assert "neither a start-of-text nor an end-of-text token" in refusal("generate", "--model", fla[0], *flags)


def test_training_from_an_fla_model_gives_one_of_ours_with_a_lower_loss(command, tmp_path, fla):
    (text := tmp_path / "text.txt").write_text("w5 w8 w13 w21 " * 500)
    start = ["--model", fla[0], "--tokenizer", save_tokenizer(tmp_path / "tokenizer")]
    command("train", *start, "--data", text, "--output-dir", tmp_path / "ours", *QUICK, "--learning-rate", 0.01)
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")) is FLAForCausalLM
    assert AutoTokenizer.from_pretrained(tmp_path / "ours").get_vocab() == WORDS
    before, after = (
        json.loads(command("evaluate", *model, "--data", text))["loss"]
        for model in (start, ["--model", tmp_path / "ours"])
    )
    assert after < before


def test_an_fla_folder_with_its_own_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("logging.Logger.warning", lambda _, message, *args, **options: pytest.fail(message))
    expected = write_random(tmp_path)
    model, tokenizer = load_saved(save_tokenizer(tmp_path), dtype=torch.float64)
    assert tokenizer.get_vocab() == WORDS
    assert_close(model(TOKENS[None]).logits[0], expected, TOLERANCE[torch.float64])


def test_hub_ids_of_an_fla_model_and_of_a_tokenizer_without_an_owner(hub_cache):
    weights = random_weights(SMALL)
    write(hub_folder(hub_cache, "owner/gla"), SMALL, weights)
    GPT2Config().save_pretrained(save_tokenizer(hub_folder(hub_cache, "words")))
    model, tokenizer = load_saved("owner/gla", "words", dtype=torch.float64)
    assert tokenizer.get_vocab() == WORDS
    assert_close(model(TOKENS[None]).logits[0], expected_logits(SMALL, weights), TOLERANCE[torch.float64])


@pytest.mark.parametrize("config", [SMALL, {"model_type": "gpt2"}], ids=["fla", "gpt2"])
def test_a_hub_model_without_a_tokenizer_asks_for_one(hub_cache, config):
    write(hub_folder(hub_cache, "owner/bare"), config, random_weights(SMALL))
    with pytest.raises(CommandError, match=r"(?s)cannot load the tokenizer of owner/bare.*--tokenizer"):
        load_saved("owner/bare")


@pytest.mark.parametrize(
    ("words", "in_preset", "expected"),
    [(WORDS, {}, 50), (WORDS, {"vocab_size": 64}, 64), (WORDS, {"vocab_size": 32}, 50), (WORDS | {"far": 70}, {}, 71)],
)
def test_a_preset_has_room_for_its_tokenizer(tmp_path, words, in_preset, expected):
    preset = replace(PRESETS["tiny"], config=PRESETS["tiny"].config | in_preset)
    model, _ = build_preset(preset, save_tokenizer(tmp_path, BOS_AND_EOS | {"pad_token": "<unk>"}, words))
    assert model.lm_head.out_features == expected
    for config in (model.config, model.generation_config):
        assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, 2, 0)


@pytest.mark.hub
def test_a_preset_takes_gpt2s_tokenizer_by_its_short_name():
    model, tokenizer = build_preset(PRESETS["tiny"], "gpt2")
    assert (model.config.vocab_size, model.config.eos_token_id, tokenizer.encode("Hello")) == (50257, 50256, [15496])


@pytest.mark.parametrize(
    ("tokenizer", "words"),
    [
        (None, "holds no saved tokenizer: tokenizer_config.json is missing; name one with --tokenizer"),
        ("", "the tokenizer folder '' does not exist"),
        ("fla/typo", "the tokenizer folder 'fla/typo' does not exist"),
        ("fla", "fla holds no saved tokenizer"),
        ("fla/config.json", "is not a folder"),
        ("typo", "cannot load the tokenizer typo, which is no folder here, from the Hub"),
        ("large", "the tokenizer large has 51 ids and its model 50"),
    ],
)
def test_a_tokenizer_that_is_absent_or_too_large_is_refused(refusal, monkeypatch, hub_cache, fla, tokenizer, words):
    monkeypatch.chdir(fla[0].parent)
    save_tokenizer("large", words=WORDS | {"w50": 50})
    flags = [] if tokenizer is None else ["--tokenizer", tokenizer]
    assert words in refusal("generate", "--model", "fla", "--prompt", "w3", *flags)


def test_an_unsupported_option_of_flas_gets_one_line(refusal, tmp_path):
    write_random(tmp_path, attnres_block_size=2)
    assert "attnres_block_size is 2" in refusal("generate", "--model", save_tokenizer(tmp_path), "--prompt", "w3")
