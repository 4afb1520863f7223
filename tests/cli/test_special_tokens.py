"""A saved model starts and stops at the tokens that it was trained with."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.main import main
from tests.cli.support import QUICK, save_tokenizer
from tests.models.support import make_model


def save_model(folder, eos_token_id=None, **generation_options):
    torch.manual_seed(0)
    model = make_model(torch.float32, vocab_size=257, eos_token_id=eos_token_id)
    model.generation_config = GenerationConfig(eos_token_id=eos_token_id, **generation_options)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def trained_from(folder, *flags):
    (data := folder.with_name("lines.jsonl")).write_text('"w5 w8"\n' * 100)
    flags = ["--model", folder, "--data", data, "--output-dir", folder.with_name("out"), *QUICK, *flags]
    assert main(["train", *map(str, flags)]) == 0
    return AutoModelForCausalLM.from_pretrained(folder.with_name("out"))


def test_a_model_from_a_default_config_writes_one_document_and_stops(tmp_path):
    model = trained_from(save_model(tmp_path / "model"), "--max-steps", 25, "--learning-rate", 0.02)
    assert model.generate(max_new_tokens=20).tolist() == [[256, *b"w5 w8", 256]]


@pytest.mark.parametrize(
    ("saved", "expected", "names_its_own_tokenizer"), [(2, 256, False), ([10, 256], [10, 256], True)]
)
def test_end_tokens_stay_if_they_include_the_tokenizers(tmp_path, saved, expected, names_its_own_tokenizer):
    folder = save_model(tmp_path / "model", saved, suppress_tokens=[7])
    model = trained_from(folder, *(["--tokenizer", folder] if names_its_own_tokenizer else []))
    assert model.config.eos_token_id == model.generation_config.eos_token_id == expected
    assert model.generation_config.suppress_tokens == [7]


def test_another_tokenizer_leaves_no_id_of_the_old_one(tmp_path):
    folder = save_model(tmp_path / "model", [2, 256], pad_token_id=256, suppress_tokens=[5], repetition_penalty=1.5)
    model = trained_from(folder, "--tokenizer", save_tokenizer(tmp_path / "words"))
    for config in (model.config, model.generation_config):
        assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, 2, None)
    assert (model.generation_config.suppress_tokens, model.generation_config.repetition_penalty) == (None, 1.5)


@pytest.mark.parametrize("with_prefix", [False, True])
@pytest.mark.parametrize(("only_id", "saved_end", "new_tokens"), [(256, None, 1), (97, 97, 5)])
def test_generate_stops_at_the_named_tokenizers_end(tmp_path, capsys, only_id, saved_end, new_tokens, with_prefix):
    folder = save_model(tmp_path, saved_end, suppress_tokens=[each for each in range(257) if each != only_id])
    (prefix := tmp_path / "prefix.txt").write_text("text")
    flags = ["--model", folder, "--tokenizer", folder, *(["--prefix-file", prefix] if with_prefix else [])]
    assert main(["generate", *map(str, flags), "--prompt", "a", "--max-new-tokens", "5"]) == 0
    assert f", {new_tokens} new" in capsys.readouterr().err
