"""What a run is going to do, decided from its flags, its output folder, and whether its inputs have changed."""

import argparse
import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.corpus import Corpus, open_corpus
from fla_layers.cli.data.file_list import list_files
from fla_layers.cli.output_folder import check_only_ours, check_replaceable, holds_model_of, stamps
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.checkpoints import (
    TOKENIZER_FILES,
    Checkpoint,
    Checkpoints,
    checksums,
    first_difference,
    folder_checksums,
)
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.settings import DATA_SETTINGS, resolve_settings

STARTING_FILES = {
    "model": ("config.json", "model*.safetensors", "pytorch_model*.bin", *TOKENIZER_FILES),
    "tokenizer": TOKENIZER_FILES,
}


@dataclass(frozen=True)
class Plan:
    settings: argparse.Namespace
    resumed: Checkpoint | None
    steps_remain: bool
    corpus: Corpus | None  # None if nothing has to be tokenized
    replaces: list[str]  # stamps of the model files that are in the output folder now
    sources: dict[str, dict[str, str]]  # checksums of what --data, --model and --tokenizer name


def make_plan(options: argparse.Namespace, checkpoints: Checkpoints, ranks: Ranks) -> Plan | None:
    """None if the run is complete and its model in place."""
    saved = checkpoints.complete()
    resumed = _checkpoint_to_resume(options, checkpoints)
    settings, folder = resolve_settings(options, resumed, ranks), options.output_dir
    steps_remain = resumed is None or resumed.step < settings.max_steps
    if resumed is not None:
        _check_same_start(options, resumed)
        if not steps_remain and (change := _data_change(resumed)):
            raise CommandError(
                f"the run is complete, but the data is not what it began with ({change});"
                " to train on this data, start a new run"
            )
        if not steps_remain and holds_model_of(folder, resumed.folder):
            return None
    _check_may_replace(options, resumed, saved)
    replaces = stamps(folder)
    if resumed is not None:
        resumed.check_unchanged()
    corpus = _corpus_to_tokenize(settings, resumed) if steps_remain else None
    sources = _starting_checksums(settings) if resumed is None else resumed.sources
    if corpus is not None:
        sources = sources | {"data": _data_checksums(corpus.files)}
    return Plan(settings, resumed, steps_remain, corpus, replaces, sources)


def _check_may_replace(options: argparse.Namespace, resumed: Checkpoint | None, saved: list[Path]) -> None:
    # A copy of a checkpoint's file is ours, even if the log is too old to list the tokenizer's files.
    check_only_ours(options.output_dir, [stamp for folder in saved for stamp in stamps(folder)])
    if not options.overwrite:
        allowed = [] if resumed is None else [*resumed.replaces, *stamps(resumed.folder)]
        check_replaceable(options.output_dir, allowed, "pass --overwrite or choose another --output-dir")


def _checkpoint_to_resume(options: argparse.Namespace, checkpoints: Checkpoints) -> Checkpoint | None:
    checkpoints.check_ours()
    saved = checkpoints.complete()
    if saved and options.resume:
        checkpoints.check_not_superseded()
        return Checkpoint.read(saved[-1])
    if saved and not options.overwrite:
        raise CommandError(
            f"{options.output_dir} holds an earlier run ({saved[-1].name}); pass --overwrite to replace it,"
            " pass --resume to continue it, or choose another --output-dir"
        )
    if options.resume:
        missing = f"{options.output_dir} has no checkpoint to resume"
        if options.data is None and options.model is None:
            raise CommandError(f"{missing}; to start the run again, give its --data or --model and its other flags")
        report(f"{missing}, so the run starts at its first step")
    checkpoints.supersede()
    return None


def _corpus_to_tokenize(settings: argparse.Namespace, resumed: Checkpoint | None) -> Corpus | None:
    if resumed is not None and _token_file_serves(settings, resumed):
        return None
    for name in settings.data or []:
        if settings.output_dir.resolve().is_relative_to(Path(name).resolve()):
            raise CommandError(f"--output-dir is inside --data {name}, where the next run would read the model as text")
    return open_corpus(settings, all_splits=resumed is not None and resumed.all_splits)


def _token_file_serves(settings: argparse.Namespace, resumed: Checkpoint) -> bool:
    if any(getattr(settings, name) != resumed.settings[name] for name in DATA_SETTINGS):
        return False
    if not resumed.has_its_tokens():
        report("The token file is gone or damaged, so the data is tokenized again")
        return False
    if change := _data_change(resumed):
        report(f"{change}, so the data is tokenized again")
        return False
    if "data" not in resumed.sources and settings.data is not None and all(map(_holds_files, settings.data)):
        report("The checkpoint has no checksums, so the data is tokenized again; to skip that, move the data away")
        return False
    return True


def _starting_checksums(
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


def _check_same_start(options: argparse.Namespace, resumed: Checkpoint) -> None:
    """A resumed run reads neither folder, so they matter only if this command names them again."""
    for flag, now in _starting_checksums(options, STARTING_FILES.keys() & resumed.sources.keys()).items():
        if now and (change := first_difference(now, resumed.sources[flag])):
            raise CommandError(
                f"cannot resume {resumed.folder}: --{flag} {getattr(options, flag)} is not what the run began with"
                f" ({change}); leave --{flag} out to go on from the checkpoint, or start again with --overwrite"
                " in place of --resume"
            )


def _data_checksums(files: Iterable[Path]) -> dict[str, str]:
    return {os.path.abspath(file): digest for file, digest in checksums(files).items()}


def _data_change(resumed: Checkpoint) -> str | None:
    """How the data differs from what was tokenized. What is gone as a whole has not changed."""
    names, then = resumed.settings["data"] or [], resumed.sources.get("data")
    remaining = [name for name in names if _holds_files(name)]
    if then is None or not remaining:
        return None
    now = _data_checksums(list_files(remaining, resumed.all_splits))
    return first_difference(now, then if remaining == names else {file: then[file] for file in now if file in then})


def _holds_files(name: str) -> bool:
    """False for data that is not local, or has been moved or deleted."""
    roots = map(Path, [name] if os.path.exists(name) else glob.iglob(name, recursive=True))
    return any(root.is_file() or any(path.is_file() for path in root.rglob("[!.]*")) for root in roots)
