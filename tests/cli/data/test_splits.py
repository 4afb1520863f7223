from pathlib import Path

import pytest
from datasets.data_files import DataFilesDict, get_data_patterns

from fla_layers.cli.console import CommandError
from fla_layers.cli.main import main
from tests.cli.data.reading import documents, write

# What is trained on, and what is not.
LAYOUTS = [
    ("train.txt", "test.txt valid.txt"),
    ("contest.txt device.txt my_train_1.txt", "dev-2.txt my.eval.txt wiki.validation0.txt"),
    ("train/a.txt train/test.txt", "en_val/a.txt test/deep/a.txt"),
    ("data/train-00000-of-00001.txt", "data/heldout-00000-of-00001.txt"),
    ("corpus.txt", "test.txt"),
]
CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: [a.jsonl, dev.jsonl]}, {split: test, path: b*.jsonl}]
---
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(names):
    for name in names.split():
        write(Path("d", name), name)


@pytest.mark.parametrize(("kept", "held_out"), LAYOUTS)
def test_training_leaves_out_what_datasets_takes_for_another_split(tmp_path, capsys, kept, held_out):
    publish(f"{kept} {held_out}")
    base = str(tmp_path / "d")
    splits = DataFilesDict.from_patterns(get_data_patterns(base), base)
    others = {file for split, files in splits.items() if split != "train" for file in files}
    assert others == {f"{base}/{name}" for name in held_out.split()}
    for name in ["d", base, "d/*", "./d/**/*.txt"]:
        assert documents(name) == kept.split()
        assert held_out.split()[0] in capsys.readouterr().err.partition("as another split than train")[2]


def test_a_keyword_alone_counts_in_any_case():
    publish("Train.txt Test.txt The_Test_of_Time.txt")
    assert documents("d") == ["The_Test_of_Time.txt", "Train.txt"]


def test_a_folders_card_names_its_splits():
    for name in ["a", "b", "dev"]:
        write(Path(f"d/{name}.jsonl"), f'"{name}"')
    write(Path("d/README.md"), CARD)
    assert documents("d") == ["a", "dev"]
    write(Path("d/README.md"), "---\nNot a card: [\n---\n")
    assert documents("d") == ["a", "b"]


def test_what_is_named_is_read(capsys):
    publish("train.txt test.txt val/a.txt")
    assert documents("d/val") == ["val/a.txt"]
    assert documents("d/test*") == ["test.txt"]
    assert documents("d/t*", "d/test.txt") == ["train.txt", "test.txt"]
    assert "Reading files of several splits (1 train, 1 test), among them d/test.txt\n" in capsys.readouterr().err


def test_a_folder_of_test_data_alone_is_refused(capsys):
    publish("test.txt")
    with pytest.raises(CommandError, match="d holds no files to read"):
        documents("d")
    assert "as another split than train (to read a file, name it): d/test.txt" in capsys.readouterr().err


def test_evaluating_reads_every_split_and_says_so(trained, capsys):
    publish("train.txt test.txt")
    assert main(["evaluate", "--model", str(trained), "--data", "d"]) == 0
    out, err = capsys.readouterr()
    assert '"documents": 2' in out
    assert "Reading files of several splits (1 test, 1 train)" in err


@pytest.mark.parametrize(
    "names",
    [
        "asyncio-dev.rst.txt intro.rst.txt test.rst.txt",
        "unit-test.md",
        "dev/setup.md evaluation.md index.md testing.md training.md",
        "dev/todo.txt night-train.txt the-driving-test.txt",
        "model.py test.py test_model.py train.py",
    ],
)
def test_a_keyword_marks_no_split_in_a_folder_of_documents(names):
    publish(names)
    assert documents("d") == names.split()


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        ("wiki.train.raw", "wiki.test.raw wiki.valid.raw"),
        ("README.md train/a.md", "test/a.md"),
        ("a.txt b.txt train_sft-00000-of-00001-abc.txt", "test_sft-00000-of-00001-def.txt"),
        ("docs/unit-test.txt en/train.txt", "en/hard-test.txt"),
    ],
)
def test_a_keyword_marks_a_split_beside_the_training_one(kept, held_out):
    publish(f"{kept} {held_out}")
    assert documents("d") == kept.split()


def test_a_resumed_run_leaves_out_what_it_left_out_before():
    publish("a.md b/a.md dev/a.md unit-test.md")
    assert documents("d", read_before=["/moved/a.md", "/moved/b/a.md"]) == ["a.md", "b/a.md"]
    assert documents("d", read_before=["/moved/dev/a.md"]) == ["a.md", "b/a.md", "dev/a.md"]
