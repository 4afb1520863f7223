import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.cli.support import CHECKOUT, contents, losses, read_log, run_python
from tests.cli.training.support import ROUNDING, after_step, assert_same_run, saved_steps, stopped_run, train

FIXTURES = Path(__file__).parent / "fixtures"
KILLED_WHILE_SAVING = """
import os, signal, sys
from fla_layers.cli.main import main
from fla_layers.cli.training import saving

def save_half_and_die(tensors, file, save=saving.save_file):
    save(tensors, file)
    if (file.parents[1] / "step-2").exists():
        os.truncate(file, file.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

saving.save_file = save_half_and_die
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory, start):
    return stopped_run(tmp_path_factory.mktemp("stopped"), *start)


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run that SIGTERM stopped after step 3."""
    return shutil.copytree(stopped_once, tmp_path / "run")


def test_sigterm_saves_a_model_that_opens(stopped):
    assert list(contents(stopped)) == ["checkpoints"] and saved_steps(stopped) == ["step-3"]
    model = AutoModelForCausalLM.from_pretrained(stopped / "checkpoints" / "step-3")
    assert model.lm_head.weight is model.model.embeddings.weight
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_run_stopped_twice_and_resumed_without_flags_equals_an_unbroken_one(stopped, unbroken):
    stopped_run(stopped, "--resume", step=2)
    assert saved_steps(stopped) == ["step-3", "step-5"]
    assert train(stopped, "--resume") == 0
    assert_same_run(stopped, unbroken)
    assert sorted(contents(stopped / "checkpoints")) == ["step-5", "step-8"]


def test_a_run_killed_in_the_middle_of_a_save_equals_an_unbroken_one(tmp_path, start, unbroken):
    flags = [*start, "--save-steps", 2, "--resume"]
    killed = run_python("-c", KILLED_WHILE_SAVING, "train", "--output-dir", tmp_path, *flags, cwd=CHECKOUT)
    assert killed.returncode == -signal.SIGKILL and "no checkpoint to resume" in killed.stderr
    assert saved_steps(tmp_path) == ["step-2"] and (tmp_path / "checkpoints/incomplete/model.safetensors").exists()
    assert train(tmp_path, *flags, "--keep-checkpoints", 1) == 0
    assert_same_run(tmp_path, unbroken)
    assert list(contents(tmp_path / "checkpoints")) == ["step-8"]


def test_a_run_killed_while_its_model_is_put_in_place_is_completed(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "model.safetensors").unlink()
    assert train(folder, "--resume") == 0
    assert contents(folder) == contents(unbroken)


def test_a_full_disk_keeps_the_last_checkpoint(stopped, refusal, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("fla_layers.cli.training.saving.save_file", fail)
    assert "No space left" in refusal("train", "--output-dir", stopped, "--resume", "--keep-checkpoints", 1)
    assert sorted(contents(stopped / "checkpoints")) == ["step-3", "tokens.bin"]


def test_batches_may_be_split_differently_and_recomputed(stopped, unbroken):
    assert train(stopped, "--resume", "--batch-size", 1, "--gradient-accumulation", 4, "--gradient-checkpointing") == 0
    assert_same_run(stopped, unbroken, exact=False)


def test_a_finished_run_is_extended_on_a_new_schedule(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    stopped_run(folder, "--resume", "--max-steps", 16, "--learning-rate", 0.002, step=1)
    assert contents(folder)["model.safetensors"] == contents(unbroken)["model.safetensors"]
    assert train(folder, "--resume", "--logging-steps", 5) == 0
    logged = [entry for entry in read_log(folder)["history"] if "loss" in entry]
    assert [entry["step"] for entry in logged] == [*range(1, 11), 15, 16]
    assert logged[8]["learning_rate"] == pytest.approx(0.001)  # halfway down the cosine


@pytest.mark.parametrize(
    ("step", "save_steps", "fault"),
    [(5, 2, "the training loss is nan at step 6"), (6, 2, "weight is not finite after step 6")],
)
def test_divergence_keeps_the_last_good_checkpoint(tmp_path, start, unbroken, refusal, step, save_steps, fault):
    flags = ["--output-dir", tmp_path, *start, "--save-steps", save_steps, "--keep-checkpoints", 1]
    with after_step(step, lambda optimizer: optimizer.param_groups[0]["params"][1].data.fill_(torch.nan)):
        line = refusal("train", *flags)
    assert fault in line and f"the last good checkpoint is {tmp_path / 'checkpoints' / 'step-4'}" in line
    assert train(tmp_path, "--resume") == 0
    assert_same_run(tmp_path, unbroken)


def test_data_that_has_moved_is_accepted_and_other_data_refused(stopped, start, unbroken, refusal, tmp_path):
    text = start[start.index("--data") + 1].read_text()
    (moved := tmp_path / "moved.jsonl").write_text(text.replace("odd", "add"))
    before = contents(stopped / "checkpoints")
    assert "the data is not what the run began with" in refusal(
        "train", "--output-dir", stopped, "--resume", "--data", moved
    )
    assert contents(stopped / "checkpoints") == before
    moved.write_text(text)
    assert train(stopped, "--resume", "--data", moved) == 0
    assert_same_run(stopped, unbroken)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "holds an earlier run (step-3); pass --overwrite to replace it, pass --resume"),
        (["--resume", "--seed", 1], "--seed was 0, and is now 1"),
        (["--resume", "--sequence-length", 9], "--sequence-length was 24, and is now 9"),
        (["--resume", "--model", "tiny"], "--model was "),
        (["--resume", "--tokenizer", "gpt2"], "--tokenizer was not given, and is now gpt2"),
        (["--resume", "--batch-size", 3], "its steps had 4 sequences"),
        (["--resume", "--max-steps", 3], "--max-steps is 3, expected more than its 3"),
        (["--overwrite", "--model", "run/checkpoints/step-3"], "--overwrite would delete --model"),
        (["--overwrite", "--data", "short.txt"], "the data has 4 tokens"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(stopped, stopped_once, refusal, monkeypatch, flags, message):
    monkeypatch.chdir(stopped.parent)
    Path("short.txt").write_text("abc")
    assert message in refusal("train", "--output-dir", stopped, *flags)
    assert contents(stopped / "checkpoints") == contents(stopped_once / "checkpoints")


@pytest.mark.parametrize("name", ["run.json", "trainer_state.json", "optimizer.safetensors", "model.safetensors"])
@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 100)], ids=["lost", "cut"])
def test_a_damaged_checkpoint_is_refused_by_name(stopped, refusal, name, damage):
    damage(stopped / "checkpoints" / "step-3" / name)
    assert str(stopped / "checkpoints" / "step-3") in refusal("train", "--output-dir", stopped, "--resume")


def test_a_later_format_is_refused(stopped, refusal):
    (stopped / "checkpoints/step-3/run.json").write_text('{"format": 99}')
    assert "has checkpoint format 99; upgrade" in refusal("train", "--output-dir", stopped, "--resume")


def test_overwriting_drops_the_earlier_run_and_nothing_else(stopped, start, refusal):
    (mine := stopped / "checkpoints" / "step-7").mkdir()
    assert "step-7 has no run.json" in refusal("train", "--output-dir", stopped, *start, "--overwrite")
    mine.rename(mine.with_name("step-7-best"))
    assert train(stopped, *start, "--overwrite", "--max-steps", 1) == 0
    assert saved_steps(stopped) == ["step-1", "step-7-best"]


def test_two_runs_cannot_share_a_folder(stopped, refusal):
    with FileLock(stopped / "checkpoints" / "run.lock"):
        assert "another run is training into" in refusal("train", "--output-dir", stopped, "--resume")
    assert (stopped / "checkpoints" / "tokens.bin").exists()


@pytest.mark.parametrize("fixture", ["format-1"])
@pytest.mark.parametrize("flags", [[], ["--data", FIXTURES / "lines.jsonl"]], ids=["its tokens", "tokenized again"])
def test_a_checkpoint_of_each_format_goes_on_as_it_would_have(tmp_path, fixture, flags):
    """Never regenerate a fixture: it stands for what users have on disk. `expected.json` is from an unbroken run."""
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    assert train(folder, "--resume", *flags) == 0
    expected = json.loads((folder / "expected.json").read_text())
    assert losses(folder) == pytest.approx(expected["losses"], rel=ROUNDING)
    assert read_log(folder)["held_out_loss"] == pytest.approx(expected["held_out_loss"], rel=ROUNDING)
    assert load_file(folder / "checkpoints/step-8/optimizer.safetensors")["model.norm.weight.step"] == 8
