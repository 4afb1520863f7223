from pathlib import Path

import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.output_folder import check_replaceable, check_writable, saving_into, stamps
from tests.cli.support import contents

OLD = {"config.json": b"old", "model-00001-of-00002.safetensors": b"old", "added_tokens.json": b"old", "notes": b"mine"}
NEW = {"config.json": b"new", "model.safetensors": b"new"}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def test_checking_creates_nothing(tmp_path):
    check_writable(tmp_path / "a" / "b")
    assert contents(tmp_path) == {}


def test_the_whole_old_model_goes_and_other_files_stay(tmp_path):
    fill(tmp_path, OLD)
    with saving_into(tmp_path, stamps(tmp_path)) as new:
        fill(new, NEW)
    assert contents(tmp_path) == NEW | {"notes": b"mine"}


def test_files_named_like_the_weights_stay(tmp_path):
    mine = dict.fromkeys(["model.safetensors.bak", "pytorch_model_best.bin", "adapter_model.py"], b"mine")
    fill(tmp_path, OLD | mine)
    with saving_into(tmp_path, stamps(tmp_path)) as new:
        fill(new, NEW)
    assert contents(tmp_path).items() >= mine.items()


def test_a_model_is_found_behind_a_folder_that_does_not_exist_yet(tmp_path):
    fill(tmp_path, OLD)
    with pytest.raises(CommandError, match="already holds a model"):
        check_replaceable(tmp_path / "new" / "..", [], "")


def test_a_failed_save_leaves_the_old_model(tmp_path):
    fill(tmp_path, OLD)
    with pytest.raises(OSError, match="disk full"), saving_into(tmp_path, stamps(tmp_path)) as new:
        fill(new, NEW)
        raise OSError("disk full")
    assert contents(tmp_path) == OLD


@pytest.mark.parametrize("completed_moves", range(5))
def test_an_interrupted_swap_is_undone(tmp_path, monkeypatch, completed_moves):
    fill(tmp_path, OLD)
    rename, calls = Path.rename, iter(range(100))

    def interrupted_rename(source, target):
        if next(calls) == completed_moves:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted_rename)
    with pytest.raises(KeyboardInterrupt), saving_into(tmp_path, stamps(tmp_path)) as new:
        fill(new, NEW)
    assert contents(tmp_path) == OLD | {new.name: None}
    assert contents(new) == NEW


def test_a_model_saved_meanwhile_is_kept(tmp_path):
    with pytest.raises(CommandError, match="changed during this run"), saving_into(tmp_path, []) as new:
        fill(new, NEW)
        fill(tmp_path, OLD)
    assert contents(tmp_path) == OLD
