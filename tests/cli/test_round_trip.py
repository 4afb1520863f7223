"""No command gives a figure or a text for input that its tokenizer did not pass on."""

import json

import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.main import main
from tests.cli.support import BOS_AND_EOS, QUICK, save_tokenizer
from tests.models.support import make_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model(torch.float32, vocab_size=257).save_pretrained(folder)
    return folder


@pytest.fixture
def figures(model, tmp_path, capsys):
    def run(tokenizer, text):
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        (tmp_path / "text.txt").write_text(text, encoding="utf-8")
        flags = ["--model", model, "--tokenizer", tmp_path / "tokenizer", "--data", tmp_path / "text.txt"]
        assert main(["evaluate", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("special_tokens", [BOS_AND_EOS, BOS_AND_EOS | {"unk_token": "<unk>"}])
@pytest.mark.parametrize("text", ["x" * 500, "unk " * 100], ids=["one word", "many"])
@pytest.mark.parametrize("command", ["evaluate", "train", "generate"])
def test_text_that_becomes_unknown_tokens_is_refused(model, tmp_path, refusal, command, text, special_tokens):
    (data := tmp_path / "text.txt").write_text(text)
    flags = {
        "evaluate": ["--data", data],
        "train": ["--data", data, "--output-dir", tmp_path / "out", *QUICK],
        "generate": ["--prompt", "w3", "--prompt", text],
    }
    tokenizer = save_tokenizer(tmp_path / "tokenizer", special_tokens)
    line = refusal(command, "--model", model, "--tokenizer", tokenizer, *flags[command])
    assert "the tokenizer does not suit" in line and "100% of it becomes unknown tokens" in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("text", "kept"), [("w3 w4 w5", True), ("w3 w4 fox w5", False), ("w3\n\n    w4", False)])
def test_bits_per_byte_needs_every_word_and_space(figures, tmp_path, text, kept):
    result = figures(AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "words")), text)
    assert result["loss"] > 0 and (result["bits_per_byte"] is not None) == kept


@pytest.mark.parametrize(("normalizer", "kept"), [(normalizers.NFC, True), (normalizers.Lowercase, False)])
def test_bits_per_byte_allows_only_a_normalizer_that_keeps_the_text(figures, normalizer, kept):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizer()
    assert (figures(tokenizer, " Cafe\u0301 <|endoftext|>\n")["bits_per_byte"] is not None) == kept


@pytest.mark.parametrize(("normalizer", "text"), [(normalizers.Lowercase, "OK"), (normalizers.NFKC, "\uff2f\uff2b")])
def test_a_tokenizer_that_drops_case_or_width_is_not_refused(figures, normalizer, text):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizer()
    result = figures(tokenizer, text)
    assert result["tokens"] == 2 and result["bits_per_byte"] is None
