import shutil

import pytest

from tests.cli.support import CHECKOUT, run_python
from tests.test_dependencies import PROJECT

TRAIN = ["train", "--output-dir", "out"]
GENERATE = ["generate", "--prompt", "a", "--model"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["fit"], "invalid choice: 'fit'"),
        (["train"], "required: --output-dir"),
        ([*TRAIN, "--max-step", "3"], "unrecognized arguments: --max-step"),
        ([*TRAIN, "--max-steps", "0"], "--max-steps: expected a whole number"),
        ([*TRAIN, "--batch-size", "2.5"], "--batch-size: expected a whole number"),
        ([*TRAIN, "--sequence-length", "1"], "at least 2"),
        ([*TRAIN, "--learning-rate", "nan"], "--learning-rate: expected a number above 0"),
        ([*TRAIN, "--seed", "-1"], "--seed: expected a whole number"),
        ([*TRAIN, "--backend", "cuda"], "--backend: invalid choice"),
        ([*TRAIN, "--encoding", "hex"], "'hex' is not a known text encoding"),
        ([*TRAIN, "--resume"], "out has no checkpoint to resume; to start the run again, give its --data"),
        ([*TRAIN, "--fsdp"], "--fsdp needs torchrun"),
        ([*TRAIN, "--tokenizer", "folder"], "folder holds no saved tokenizer"),
        ([*TRAIN, "--data", "broken.jsonl"], "broken.jsonl, line 2"),
        ([*TRAIN, "--model", "huge"], "neither a preset (tiny, "),
        ([*TRAIN, "--model", "folder"], "config.json is missing"),
        ([*TRAIN, "--data", "missing.txt"], "missing.txt does not exist"),
        ([*TRAIN, "--data", "empty.txt"], "empty.txt is empty"),
        ([*TRAIN, "--data", ""], "--data: expected a path"),
        (["train", "--output-dir", "empty.txt/out"], "empty.txt is not a folder"),
        (["train", "--output-dir", "x" * 300], "cannot save to"),
        ([*GENERATE, "missing"], "'missing' does not exist"),
        ([*GENERATE, "folder/typo"], "'folder/typo' does not exist"),
        ([*GENERATE, "folder"], "config.json is missing"),
        ([*GENERATE, "empty.txt"], "empty.txt is not a folder"),
        ([*GENERATE, "folder", "--temperature", "0"], "--temperature: expected a number from"),
        ([*GENERATE, "folder", "--top-p", "1.5"], "--top-p: expected a number above 0 and at most 1"),
        (["chat", "--model", "missing"], "'missing' does not exist"),
        (["chat", "--model", "folder", "--top-k", "0"], "--top-k: expected a whole number"),
    ],
)
def test_a_mistake_gets_a_line_and_leaves_nothing(tmp_path, monkeypatch, refusal, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": cut\n')
    (tmp_path / "folder").mkdir()
    assert message in refusal(*arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.jsonl", "empty.txt", "folder"]


@pytest.mark.parametrize("arguments", [[*TRAIN, "--data", "missing"], [*GENERATE, "missing"]])
def test_the_scripts_refuse_in_one_line_before_importing_any_model_code(tmp_path, arguments):
    script = CHECKOUT / "scripts" / f"{arguments[0]}.py"
    result = run_python("-X", "importtime", script, *arguments[1:], cwd=tmp_path, PYTHONPATH="")
    imports = [line for line in result.stderr.splitlines() if line.startswith("import time:")]
    (message,) = [line for line in result.stderr.splitlines() if line not in imports]
    assert result.returncode == 1
    assert "does not exist" in message
    modules = {line.split("|")[-1].strip() for line in imports}
    assert "fla_layers.cli.main" in modules
    assert not modules & {"torch", "transformers"}


def test_the_version_of_a_checkout_is_its_own_and_needs_no_model_code(tmp_path):
    shutil.copytree(CHECKOUT / "fla_layers", tmp_path / "fla_layers")
    project = (CHECKOUT / "pyproject.toml").read_text("utf-8")
    (tmp_path / "pyproject.toml").write_text(project.replace('\nversion = "', '\nversion = "7!'), "utf-8")
    result = run_python("-X", "importtime", "-m", "fla_layers", "--version", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, f"fla-layers 7!{PROJECT['version']}\n")
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    # A library that is imported before a command starts would log past `plain_logs`.
    assert "fla_layers.cli.chat" in modules and not modules & {"torch", "transformers", "huggingface_hub", "datasets"}
