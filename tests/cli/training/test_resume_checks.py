"""A run resumes from what it began with, or not at all."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import SoftFileLock
from safetensors.torch import load_file, save_file

from tests.cli.support import contents, read_log
from tests.cli.training.support import after_step, assert_same_run, saved_steps, stopped_run, train


def resume(folder):
    return "train", "--output-dir", folder, "--resume"


def edit(file):
    """Keeps the size and the time of the last change, as a copy from an archive may."""
    before = file.stat()
    file.write_text(file.read_text().replace("odd", "add"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def as_format_1(checkpoint):
    run = json.loads((checkpoint / "run.json").read_text())
    kept = {name: run[name] for name in ("step", "settings", "sequences_per_step", "tokens", "replaces")}
    (checkpoint / "run.json").write_text(json.dumps({"format": 1, **kept}))


def change_a_tensor(file):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[min(tensors)] += 1
    save_file(tensors, file, {"format": "pt"})


@pytest.fixture(scope="module")
def original(tmp_path_factory, start):
    folder = tmp_path_factory.mktemp("original") / "project"
    shutil.copytree(start[1], folder / "model")
    (folder / "data").mkdir()
    lines = start[3].read_text().splitlines(keepends=True)
    for name, part in {"data/a.jsonl": lines[:7], "data/b.jsonl": lines[7:14], "c.jsonl": lines[14:]}.items():
        (folder / name).write_text("".join(part))
    stopped_run(folder / "run", "--model", folder / "model", "--data", folder / "data", folder / "c.jsonl", *start[4:])
    return shutil.copytree(folder, folder.with_name("backup"))


@pytest.fixture
def project(original):
    """A run stopped after step 3, its model and its data, restored to the paths that the run remembers."""
    shutil.rmtree(folder := original.with_name("project"))
    return shutil.copytree(original, folder)


DATA_CHANGES = {
    "edited": lambda project: edit(project / "c.jsonl"),
    "edited in a folder": lambda project: edit(project / "data/b.jsonl"),
    "added": lambda project: shutil.copy(project / "c.jsonl", project / "data"),
    "removed": lambda project: os.remove(project / "data/a.jsonl"),
}


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("change", DATA_CHANGES.values(), ids=DATA_CHANGES)
def test_changed_data_is_refused(project, original, refusal, change, format_1):
    if format_1:
        as_format_1(project / "run/checkpoints/step-3")
    change(project)
    assert "the data is not what the run began with" in refusal(*resume(project / "run"))
    assert contents(project / "run/checkpoints") == contents(original / "run/checkpoints")


def test_data_that_is_gone_is_not_needed_but_what_remains_is_checked(project, unbroken, refusal):
    (project / "data").rename(project / "moved")
    stopped_run(project / "run", "--resume", step=1)
    edit(project / "c.jsonl")
    assert "data does not exist" in refusal(*resume(project / "run"))
    (project / "c.jsonl").unlink()
    assert train(project / "run", "--resume") == 0
    assert_same_run(project / "run", unbroken)


def test_data_is_tokenized_again_only_if_its_bytes_changed(project, unbroken, capsys, refusal):
    (project / "c.jsonl").write_bytes((project / "c.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    stopped_run(project / "run", "--resume", step=1)
    assert "c.jsonl has changed, so the data is tokenized again" in capsys.readouterr().err
    (project / "c.jsonl").touch()
    assert train(project / "run", "--resume") == 0
    assert "tokenized again" not in capsys.readouterr().err
    assert_same_run(project / "run", unbroken)
    edit(project / "c.jsonl")
    assert "the run is complete, but the data is not what it began with" in refusal(*resume(project / "run"))


def test_a_run_of_format_1_keeps_the_test_data_that_it_began_with(project, unbroken):
    as_format_1(project / "run/checkpoints/step-3")
    (project / "data/a.jsonl").rename(project / "data/test.jsonl")
    (project / "data/b.jsonl").rename(project / "data/train.jsonl")
    stopped_run(project / "run", "--resume", step=1)
    assert train(project / "run", "--resume") == 0
    assert_same_run(project / "run", unbroken)


def test_a_damaged_token_file_is_made_again(project, unbroken):
    (tokens,) = project.glob("run/checkpoints/tokens-*.bin")
    tokens.write_bytes(tokens.read_bytes().replace(b"e", b"f"))
    assert train(project / "run", "--resume") == 0
    assert_same_run(project / "run", unbroken)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.safetensors", change_a_tensor),
        ("optimizer.safetensors", change_a_tensor),
        ("config.json", lambda file: file.write_text(file.read_text().replace("1e-06", "0.1"))),
        ("tokenizer_config.json", lambda file: file.write_text(file.read_text().replace("<|endoftext|>", "a"))),
        ("trainer_state.json", lambda file: file.write_text(file.read_text().replace('_step": 3', '_step": 2'))),
    ],
)
def test_a_checkpoint_whose_files_changed_is_refused(project, refusal, name, change):
    change(project / "run/checkpoints/step-3" / name)
    assert f"step-3 is damaged ({name}" in refusal(*resume(project / "run"))


def test_a_starting_model_that_changed_is_refused_if_it_is_named(project, unbroken, refusal):
    change_a_tensor(project / "model/model.safetensors")
    line = refusal(*resume(project / "run"), "--model", project / "model")
    assert "(model.safetensors has changed); leave --model out" in line
    assert train(project / "run", "--resume") == 0
    assert_same_run(project / "run", unbroken)


def test_the_run_before_an_interrupted_overwrite_is_not_taken_for_it(tmp_path, start, unbroken, refusal):
    def interrupt(_):
        raise KeyboardInterrupt

    folder = shutil.copytree(unbroken, tmp_path / "run")
    with after_step(1, interrupt):
        assert train(folder, *start, "--overwrite") == 130
    assert "a run with --overwrite ended before its first checkpoint" in refusal(*resume(folder))
    assert "missing.txt" in refusal("train", "--output-dir", folder, "--data", "missing.txt", "--overwrite")
    assert "ended before its first checkpoint" in refusal(*resume(folder), *start, "--overwrite")
    assert contents(folder) == contents(unbroken) and saved_steps(folder) == ["step-8"]
    stopped_run(folder, *start, "--overwrite", "--max-steps", 2, step=1)
    assert train(folder, "--resume") == 0
    assert read_log(folder)["settings"]["max_steps"] == 2


def test_an_overwrite_is_on_record_before_the_slow_start(project, start, monkeypatch):
    """A kill runs no clean-up, so a copy of the folder shows what it would leave."""

    def copy_and_stop(*_):
        shutil.copytree(project / "run", project / "killed")
        raise KeyboardInterrupt

    monkeypatch.setattr("fla_layers.cli.data.corpus.Corpus.check", copy_and_stop)
    assert train(project / "run", *start, "--overwrite") == 130
    monkeypatch.undo()
    assert train(project / "killed", "--resume") == 1
    (project / "killed/checkpoints/overwrite.pending").unlink()
    stopped_run(project / "killed", "--resume", step=1)
    assert saved_steps(project / "killed") == ["step-3", "step-4"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("resumes", [True, False], ids=["checkpoint", "starting model"])
def test_a_run_maps_no_file_that_it_may_delete(project, start, resumes):
    flags = ["--resume"] if resumes else ["--model", project / "model", *start[2:], "--overwrite"]
    maps = []
    with after_step(1, lambda _: maps.extend(Path("/proc/self/maps").read_text().splitlines())):
        stopped_run(project / "run", *flags, step=1)
    assert maps and [line for line in maps if str(project) in line] == []


def test_two_runs_cannot_share_a_folder_where_flock_is_missing(project, refusal, monkeypatch):
    def unsupported(*_, **__):
        raise NotImplementedError

    with SoftFileLock(project / "run/checkpoints/run.softlock"):
        monkeypatch.setattr("filelock.FileLock.acquire", unsupported)
        assert "another run is training into" in refusal(*resume(project / "run"))
