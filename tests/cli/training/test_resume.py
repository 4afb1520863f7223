import json
import os
import shutil
import signal
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.cli.support import CHECKOUT, contents, losses, read_log
from tests.cli.training.support import ROUNDING, after_step, assert_same_run, saved_steps, stopped_run, train
from tests.forks import run_forked

FIXTURES = Path(__file__).parent / "fixtures"
KILLED_WHILE_SAVING = """
import os, signal, sys
from fla_layers.cli.main import main
from fla_layers.cli.training import run

def save_half_and_die(tensors, file, save=run.save_file):
    save(tensors, file)
    if (file.parents[1] / "step-2").exists():
        os.truncate(file, file.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

run.save_file = save_half_and_die
main(sys.argv[1:])
"""


def resume(folder):
    return "train", "--output-dir", folder, "--resume"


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
    assert len({file.stat().st_mode for file in stopped.glob("checkpoints/step-3/*")}) == 1
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_run_stopped_twice_and_resumed_without_flags_equals_an_unbroken_one(stopped, unbroken):
    stopped_run(stopped, "--resume", step=2)
    assert saved_steps(stopped) == ["step-3", "step-5"]
    assert train(stopped, "--resume") == 0
    assert_same_run(stopped, unbroken)
    assert sorted(contents(stopped / "checkpoints")) == ["step-5", "step-8"]


def test_a_run_killed_in_the_middle_of_a_save_equals_an_unbroken_one(tmp_path, start, unbroken):
    flags = [*start, "--save-steps", 2, "--resume"]
    killed = run_forked("-c", KILLED_WHILE_SAVING, "train", "--output-dir", tmp_path, *flags, cwd=CHECKOUT)
    assert killed.returncode == -signal.SIGKILL and "no checkpoint to resume" in killed.stderr
    assert saved_steps(tmp_path) == ["step-2"] and (tmp_path / "checkpoints/step.incomplete/model.safetensors").exists()
    assert train(tmp_path, *flags, "--keep-checkpoints", 1) == 0
    assert_same_run(tmp_path, unbroken)
    assert list(contents(tmp_path / "checkpoints")) == ["step-8"]


def test_a_run_killed_while_its_model_is_put_in_place_is_completed(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "model.safetensors").unlink()
    assert train(folder, "--resume") == 0
    assert contents(folder) == contents(unbroken)


def test_resuming_a_complete_run_replaces_nothing_that_its_owner_changed(tmp_path, unbroken, refusal):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "chat_template.jinja").write_text("mine")
    before = contents(folder)
    assert "(chat_template.jinja); pass --overwrite" in refusal(*resume(folder), "--max-steps", 9)
    assert "another --learning-rate would have no effect" in refusal(*resume(folder), "--learning-rate", 0.5)
    os.truncate(folder / "checkpoints/step-8/model.safetensors", 100)
    assert train(folder, "--resume") == 0
    assert contents(folder) == before
    (folder / "training_log.json").unlink()
    assert "(model.safetensors); pass --overwrite" in refusal(*resume(folder))


def test_leave_to_overwrite_lasts_for_the_files_it_was_given_for(tmp_path, start, unbroken, refusal):
    shutil.copytree(start[1], tmp_path, dirs_exist_ok=True)
    stopped_run(tmp_path, *start, "--overwrite")
    (tmp_path / "chat_template.jinja").write_text("later")
    assert "(chat_template.jinja); pass --overwrite" in refusal(*resume(tmp_path))
    (tmp_path / "chat_template.jinja").unlink()
    assert train(tmp_path, "--resume") == 0
    assert_same_run(tmp_path, unbroken)


def test_paths_hold_from_another_folder_and_in_another_spelling(tmp_path, start, monkeypatch):
    monkeypatch.chdir(start[1].parent)
    assert train(tmp_path, *start, "--model", "model", "--data", "*.jsonl", "--max-steps", 1) == 0
    assert train(tmp_path, "--resume", "--model", "./model/", "--max-steps", 2) == 0
    monkeypatch.chdir(tmp_path)
    assert train(".", "--resume", "--max-steps", 3) == 0
    assert len(losses(tmp_path)) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_ends_the_reader_of_the_log_too_still_saves(tmp_path, start, number):
    reading, writing = os.pipe()

    def end_both(_):
        os.close(reading)
        signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)  # under nohup, the tests would ignore SIGHUP
    with open(writing, "w") as log, redirect_stderr(log), after_step(2, end_both):
        status = train(tmp_path, *start)
    signal.signal(number, before)
    assert status == 128 + number and saved_steps(tmp_path) == ["step-2"]


def test_a_full_disk_keeps_the_last_checkpoint(stopped, stopped_once, refusal, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("fla_layers.cli.training.run.save_file", fail)
    assert "No space left" in refusal(*resume(stopped), "--keep-checkpoints", 1)
    assert contents(stopped / "checkpoints") == contents(stopped_once / "checkpoints")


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
    assert "the data is not what the run began with" in refusal(*resume(stopped), "--data", moved)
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
    assert str(stopped / "checkpoints" / "step-3") in refusal(*resume(stopped))


def test_a_later_format_is_refused(stopped, refusal):
    (stopped / "checkpoints/step-3/run.json").write_text('{"format": 99}')
    assert "has checkpoint format 99; upgrade" in refusal(*resume(stopped))


def test_overwriting_drops_the_earlier_run_and_nothing_else(stopped, start, refusal):
    (mine := stopped / "checkpoints" / "step-7").mkdir()
    assert "step-7 has no run.json" in refusal("train", "--output-dir", stopped, *start, "--overwrite")
    mine.rename(mine.with_name("step-7-best"))
    with after_step(1, lambda optimizer: optimizer.param_groups[0]["params"][1].data.fill_(torch.nan)):
        assert "nothing was saved" in refusal("train", "--output-dir", stopped, *start, "--overwrite")
    assert saved_steps(stopped) == ["step-3", "step-7-best"]
    assert train(stopped, *start, "--overwrite", "--max-steps", 3, "--save-steps", 1, "--keep-checkpoints", 9) == 0
    assert saved_steps(stopped) == ["step-1", "step-2", "step-3", "step-7-best"]


def test_two_runs_cannot_share_a_folder(stopped, refusal):
    with FileLock(stopped / "checkpoints" / "run.lock"):
        assert "another run is training into" in refusal(*resume(stopped))
    assert len(list(stopped.glob("checkpoints/tokens-*.bin"))) == 1


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
@pytest.mark.parametrize("flags", [[], ["--data", FIXTURES / "lines.jsonl"]], ids=["its tokens", "tokenized again"])
def test_a_checkpoint_of_each_format_goes_on_as_it_would_have(tmp_path, fixture, flags):
    """Never regenerate a fixture: it stands for what users have on disk. `expected.json` is from an unbroken run."""
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    assert train(folder, "--resume", *flags) == 0
    expected = json.loads((folder / "expected.json").read_text())
    assert losses(folder) == pytest.approx(expected["losses"], rel=ROUNDING)
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == 256
    assert read_log(folder)["held_out_loss"] == pytest.approx(expected["held_out_loss"], rel=ROUNDING)
    assert load_file(folder / "checkpoints/step-8/optimizer.safetensors")["model.norm.weight.step"] == 8
