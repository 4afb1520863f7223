import re
import runpy
from functools import cache

import pytest

from fla_layers.cli.data import corpus
from tests.cli.support import CHECKOUT, QUICK, read_log, save_tokenizer


@pytest.fixture
def demo(tmp_path, capsys):
    def run(*flags):
        main = runpy.run_path(str(CHECKOUT / "scripts" / "demo.py"))["main"]
        status = main(["--output-dir", str(tmp_path), *QUICK, *flags])
        out = capsys.readouterr().out
        model, bigram = map(float, re.findall(r"(?:trained model|bigram counts) +(\S+)", out))
        assert model == pytest.approx(read_log(tmp_path)["held_out_loss"], abs=1e-4)
        return status, model, bigram, out

    return run


def test_the_demo_passes_when_the_model_beats_the_bigram(demo, trained, text_file):
    status, model, bigram, out = demo("--model", str(trained), "--data", str(text_file))
    assert status == 0
    assert model < bigram
    assert "fox paid 5 €" in out


def test_the_demo_fails_after_two_steps_on_the_standard_library(demo, monkeypatch):
    monkeypatch.setattr(corpus, "read_docstrings", cache(corpus.read_docstrings))  # the bigram model reads them again
    status, model, bigram, _ = demo("--batch-size", "32")
    assert status == 1
    assert 2.2 < bigram < 3 < model  # the bigram entropy of English bytes


def test_the_demo_takes_a_tokenizer_that_cannot_pad(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    (folder / "words.txt").write_text("w5 w8 w13 w21 " * 50)
    out = demo("--tokenizer", save_tokenizer(folder / "tokenizer"), "--data", str(folder / "words.txt"))[-1]
    assert out.count("--- Sampled from") == 3


def test_the_demo_counts_no_bigrams_on_other_text(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_text("abc" * 100)
    main = runpy.run_path(str(CHECKOUT / "scripts" / "demo.py"))["main"]
    monkeypatch.setitem(main.__globals__, "print_samples", lambda *_: text.write_text("xyz" * 100))
    assert main(["--output-dir", str(tmp_path / "out"), "--data", str(text), *QUICK]) == 1
    out, err = capsys.readouterr()
    assert "bigram counts" not in out and "the data is not what the model was trained on" in err
