"""`--overwrite` deletes a model of ours, and nothing else."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer, CTRLTokenizer

from fla_layers import FLAConfig
from fla_layers.cli import output_folder
from tests.cli.support import QUICK, contents, read_log
from tests.cli.training.support import train


@pytest.mark.parametrize(
    ("name", "beside_a_model"),
    [
        *((name, False) for name in ("config.json", "tokenizer.json", "model.safetensors", "training_loss.png")),
        *((name, True) for name in ("adapter_model.safetensors", "tokenizer.model", "pytorch_model.bin")),
        ("training_log.json", True),
        ("training_loss.png", True),
    ],
)
def test_a_file_of_the_users_is_kept(tmp_path, start, refusal, name, beside_a_model):
    if beside_a_model:
        shutil.copytree(start[1], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text('{"model_type": "mine"}')
    before = contents(tmp_path)
    assert f"({name}) that is not part of a model" in refusal("train", "--output-dir", tmp_path, *start, "--overwrite")
    assert contents(tmp_path) == before


def test_another_programs_checkpoints_are_kept(tmp_path, start, refusal):
    (theirs := tmp_path / "checkpoints/step-1").mkdir(parents=True)
    (theirs / "run.json").write_text('{"epoch": 1}')
    assert "step-1 has no run.json that" in refusal("train", "--output-dir", tmp_path, *start, "--overwrite")
    assert list(contents(theirs)) == ["run.json"]


def test_a_file_that_only_this_tokenizer_would_replace_is_kept(tmp_path, text_file, refusal):
    (tmp_path / "vocab.json").write_text(json.dumps({"<unk>": 0, "a": 1}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    CTRLTokenizer(tmp_path / "vocab.json", tmp_path / "merges.txt", eos_token="</s>").save_pretrained(tmp_path / "ctrl")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/vocab.json").write_text("mine")
    flags = ["--output-dir", tmp_path / "out", "--tokenizer", tmp_path / "ctrl", "--data", text_file, *QUICK]
    assert "(vocab.json) that is not part of a model" in refusal("train", *flags)
    assert contents(tmp_path / "out") == {"vocab.json": b"mine"}


def test_all_files_of_an_earlier_runs_tokenizer_go_with_it(tmp_path, start):
    ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    assert train(tmp_path / "out", "--tokenizer", tmp_path / "byt5", "--data", start[3], *QUICK) == 0
    assert "added_tokens.json" in contents(tmp_path / "out")
    shutil.rmtree(tmp_path / "out/checkpoints")
    assert train(tmp_path / "out", *start, *QUICK, "--overwrite") == 0
    assert "added_tokens.json" not in contents(tmp_path / "out")


def test_a_checkpoint_vouches_for_tokenizer_files_that_an_older_log_does_not_list(tmp_path, start):
    ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    out = tmp_path / "out"
    assert train(out, "--tokenizer", tmp_path / "byt5", "--data", start[3], *QUICK) == 0
    log = {name: value for name, value in read_log(out).items() if name != "tokenizer_files"}
    (out / "training_log.json").write_text(json.dumps(log))
    assert train(out, *start, *QUICK, "--overwrite") == 0
    assert "added_tokens.json" not in contents(out)


def test_a_swap_that_is_killed_at_any_point_leaves_only_files_known_as_ours(tmp_path, unbroken, monkeypatch):
    folder, rename = shutil.copytree(unbroken, tmp_path / "run"), Path.rename

    def checked_rename(source, target):
        rename(source, target)
        output_folder.check_only_ours(folder, [])

    monkeypatch.setattr(Path, "rename", checked_rename)
    with output_folder.saving_into(folder, output_folder.stamps(folder)) as new:
        shutil.copytree(unbroken, new, ignore=shutil.ignore_patterns("checkpoints"), dirs_exist_ok=True)
    assert contents(folder) == contents(unbroken)


def test_the_names_that_mark_a_model_as_ours_are_those_that_it_is_saved_with(unbroken):
    assert FLAConfig.model_type == output_folder.MODEL_TYPE
    assert (unbroken / output_folder.STUB_NAME).is_file()
