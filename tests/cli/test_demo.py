import re
import runpy

import pytest

from tests.cli.support import CHECKOUT, QUICK, read_log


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


def test_the_demo_fails_after_two_steps_on_the_standard_library(demo):
    status, model, bigram, _ = demo("--batch-size", "32")
    assert status == 1
    assert 2.2 < bigram < 3 < model  # the bigram entropy of English bytes
