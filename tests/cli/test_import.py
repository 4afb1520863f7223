"""`--import`, with which the commands open a model that has a mixer of the user's."""

import json
import sys

import pytest

from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.main import import_user_code, main
from fla_layers.layers.registry import MIXERS
from tests.cli.support import CHECKOUT, QUICK, read_log

EXAMPLE = str(CHECKOUT / "examples" / "custom_mixer.py")


def forget():
    sys.modules.pop("custom_mixer", None)
    MIXERS.pop("hgrn2", None)


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    forget()


def test_each_command_says_what_to_import_and_then_works(tmp_path, text_file, refusal, capsys, monkeypatch):
    import_user_code(EXAMPLE)
    tokenizer, start, run = byte_tokenizer(), str(tmp_path / "start"), str(tmp_path / "run")
    config = FLAConfig(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1, mixers=["hgrn2"])
    FLAForCausalLM(config).save_pretrained(start)
    tokenizer.save_pretrained(start)
    monkeypatch.chdir(CHECKOUT / "examples")
    sys.path.pop()
    for command, source in (
        (["train", "--model", start, "--data", str(text_file), "--output-dir", run, *QUICK], EXAMPLE),
        (["train", "--output-dir", run, "--resume", "--max-steps", "3"], EXAMPLE),
        (["generate", "--model", run, "--prompt", "The", "--max-new-tokens", "2"], "custom_mixer"),
        (["evaluate", "--model", run, "--data", str(text_file), "--max-bytes", "50"], "custom_mixer"),
    ):
        forget()
        assert "pass --import custom_mixer" in refusal(*command)
        assert main([*command, "--import", source]) == 0
    assert json.loads(capsys.readouterr().out)["bits_per_byte"] > 0
    assert read_log(tmp_path / "run")["history"][-1]["step"] == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.py", "no such file"),
        ("no_such_module", "ModuleNotFoundError"),
        ("broken.py", "ZeroDivisionError"),
        ("json.py", "another module is named json"),
    ],
)
def test_code_that_cannot_be_imported(tmp_path, monkeypatch, refusal, source, message):
    for name in ("broken.py", "json.py"):
        (tmp_path / name).write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    assert message in refusal("generate", "--model", "none", "--prompt", "a", "--import", source)
