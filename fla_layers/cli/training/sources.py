"""Whether the data, model and tokenizer that a run names are still those that it began with."""

import argparse
import glob
import os
from collections.abc import Iterable
from pathlib import Path

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.file_list import list_files
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.checkpoints import TOKENIZER_FILES, Checkpoint
from fla_layers.cli.training.checksums import checksums, first_difference, folder_checksums

STARTING_FILES = {
    "model": ("config.json", "model*.safetensors", "pytorch_model*.bin", *TOKENIZER_FILES),
    "tokenizer": TOKENIZER_FILES,
}


def starting_checksums(
    settings: argparse.Namespace, flags: Iterable[str] = STARTING_FILES
) -> dict[str, dict[str, str]]:
    """Of the folders that these flags name, except within the output folder, which the run itself changes."""
    found = {}
    for flag in flags:
        name = getattr(settings, flag)
        is_folder = name is not None and os.path.isdir(name) and not (flag == "model" and name in PRESETS)
        if is_folder and not Path(name).resolve().is_relative_to(settings.output_dir.resolve()):
            found[flag] = folder_checksums(Path(name), STARTING_FILES[flag])
    return found


def check_same_start(options: argparse.Namespace, resumed: Checkpoint) -> None:
    """A resumed run reads neither folder, so they matter only if this command names them again."""
    for flag, now in starting_checksums(options, STARTING_FILES.keys() & resumed.sources.keys()).items():
        if now and (change := first_difference(now, resumed.sources[flag])):
            raise CommandError(
                f"cannot resume {resumed.folder}: --{flag} {getattr(options, flag)} is not what the run began with"
                f" ({change}); leave --{flag} out to go on from the checkpoint, or start again with --overwrite"
                " in place of --resume"
            )


def data_checksums(files: Iterable[Path]) -> dict[str, str]:
    return {os.path.abspath(file): digest for file, digest in checksums(files).items()}


def data_is_there(names: list[str] | None) -> bool:
    """False for data that is not local, or of which a part has been moved or deleted."""
    return names is not None and all(map(_holds_files, names))


def data_change(resumed: Checkpoint) -> str | None:
    """How the data differs from what was tokenized. What is gone as a whole has not changed."""
    names, then = resumed.settings["data"] or [], resumed.sources.get("data")
    remaining = [name for name in names if _holds_files(name)]
    if then is None or not remaining:
        return None
    now = data_checksums(list_files(remaining, resumed.all_splits))
    return first_difference(now, then if remaining == names else {file: then[file] for file in now if file in then})


def _holds_files(name: str) -> bool:
    roots = map(Path, [name] if os.path.exists(name) else glob.iglob(name, recursive=True))
    return any(root.is_file() or any(path.is_file() for path in root.rglob("[!.]*")) for root in roots)
