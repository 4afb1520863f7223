import re

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import distil
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.main import main
from tests.helpers import DEVICE
from tests.integrations.support import stock_model

TEXT = "The tide comes in, and the tide goes out. " * 4  # ten windows, and eight bytes that are left over
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture
def arguments(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for part in (stock_model("llama", vocab_size=257, pad_token_id=256, eos_token_id=256), tokenizer):
        part.save_pretrained(tmp_path / "source")
    (tmp_path / "text").write_text(TEXT)
    paths = [str(tmp_path / "text"), str(tmp_path / "hybrid"), "--model", str(tmp_path / "source")]
    yield [*paths, "--length", "16", "--mixers", "cascade", "gated_delta"]
    AcceleratorState._reset_state(True)  # it would keep the device for later tests


@torch.no_grad()
def test_the_printed_losses_are_those_of_the_source_and_of_the_saved_hybrid(arguments, capsys, monkeypatch):
    errors, train = [], distil.train

    def measured(stage, windows, *options):
        assert bytes(windows.flatten().tolist()).decode() == TEXT[:144]
        before = stage(windows.to(DEVICE))["loss"]
        with torch.enable_grad():
            train(stage, windows, *options)
        errors.append((before, stage(windows.to(DEVICE))["loss"]))

    monkeypatch.setattr(distil, "train", measured)
    distil.main([*arguments, "--align-steps", "6", "--distil-steps", "4", "--batch-size", "4"])
    printed = dict(re.findall(r"^ *(source|converted|aligned|distilled) (\S+)$", capsys.readouterr().out, re.MULTILINE))
    assert len(printed) == 4 and [after < before for before, after in errors] == [True, True]

    held_out = torch.tensor([[*TEXT[144:160].encode()]], device=DEVICE)
    source, hybrid = (AutoModelForCausalLM.from_pretrained(arguments[index]).to(DEVICE) for index in (3, 1))
    for name, model in {"source": source, "distilled": hybrid}.items():
        assert float(printed[name]) == pytest.approx(model(held_out, labels=held_out).loss.item(), abs=6e-4)
    assert hybrid.config.layer_types == ["full_attention", "linear_attention"]
    assert torch.equal(hybrid.model.layers[1].mlp.up_proj.weight, source.model.layers[1].mlp.up_proj.weight)
    assert AutoTokenizer.from_pretrained(arguments[1]).chat_template == TEMPLATE
    assert main(["generate", "--model", arguments[1], "--prompt", "The", "--max-new-tokens", "2"]) == 0


def test_bad_arguments_are_refused_before_training(arguments, capsys):
    text, output, *options = arguments
    cases = {
        "is no file": [output, output, *options],
        "is in use": [text, text, *options],
        "at least 10 windows": [*arguments, "--length", "17"],
        "at least 2": [*arguments, "--length", "1"],
        "nothing to train": [*arguments, "--mixers", "cascade"],
        "unknown type 'lstm'": [*arguments, "--mixers", "lstm"],
    }
    for words, case in cases.items():
        with pytest.raises(SystemExit, match="2"):
            distil.main(case)
        assert words in capsys.readouterr().err
