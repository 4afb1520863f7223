import re

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import fine_tune
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import DEVICE
from tests.integrations.support import config_of
from tests.models.support import separate_loss

TEXTS = ["The tide comes in.", "The tide\ngoes out."]
END = 256


@pytest.fixture
def paths(tmp_path):
    config = config_of("qwen3_5_text", vocab_size=END + 1, pad_token_id=END, eos_token_id=END, initializer_range=0.1)
    for part in (AutoModelForCausalLM.from_config(config), byte_tokenizer()):
        part.save_pretrained(tmp_path / "start")
    (tmp_path / "text").write_text("\n\n \n".join(TEXTS) + "\n")
    yield [str(tmp_path / "text"), str(tmp_path / "tuned"), "--model", str(tmp_path / "start")]
    AcceleratorState._reset_state(True)  # it would keep the precision for later tests


def loss_without_the_patch(folder):
    model = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    return separate_loss(model, [torch.tensor([*text.encode(), END], device=DEVICE) for text in TEXTS]).item()


@pytest.mark.parametrize("options", [[], ["--lora", "4"]], ids=["all weights", "lora"])
def test_the_loss_falls_and_the_saved_model_needs_no_patch(options, paths, capsys, monkeypatch):
    monkeypatch.setattr(fine_tune, "NEW_TOKENS", 3)
    fine_tune.main([*paths, "--steps", "6", "--learning-rate", "0.02", "--prompt", "The t", *options])
    output = capsys.readouterr().out
    first, last = map(float, re.search(r"The loss went from (\S+) to (\S+)\. ", output).groups())
    assert first == pytest.approx(loss_without_the_patch(paths[3]), rel=1e-2 if DEVICE == "cuda" else 1e-3)
    assert loss_without_the_patch(paths[1]) < last < first - 1
    assert AutoTokenizer.from_pretrained(paths[1]).eos_token_id == END
    assert re.search("\nThe t.", output)


def test_long_paragraphs_are_cut_into_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(fine_tune, "MAX_LENGTH", 3)
    (tmp_path / "text").write_text("abcd\n\nefg")
    documents = [x["input_ids"] for x in fine_tune.read_documents(tmp_path / "text", byte_tokenizer())]
    assert documents == [[*b"abc"], [*b"d", END], [*b"efg"]]


def test_bad_paths_are_refused_before_training(paths, tmp_path, capsys):
    (tmp_path / "blank").write_text(" \n\n")
    text, output, *model = paths
    cases = {
        "is no file": [output, output],
        "is in use": [text, text],
        "empty folder": [text, str(tmp_path)],
        "no text": [f"{tmp_path}/blank", output],
    }
    for words, pair in cases.items():
        with pytest.raises(SystemExit, match="2"):
            fine_tune.main([*pair, *model])
        assert words in capsys.readouterr().err
