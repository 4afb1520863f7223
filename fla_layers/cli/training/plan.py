"""What a run is going to do, decided from its flags, its output folder, and whether its inputs have changed."""

import argparse
import glob
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fla_layers.cli.checksums import checksums, first_difference, folder_checksums
from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.corpus import Corpus, open_corpus
from fla_layers.cli.data.file_list import list_files
from fla_layers.cli.data.hub import is_hub_id
from fla_layers.cli.output_folder import (
    ADAPTER_FILES,
    WEIGHT_FILES,
    check_only_ours,
    check_replaceable,
    holds_model_of,
    stamps,
)
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.checkpoints import (
    TOKENIZER_FILES,
    Checkpoint,
    Checkpoints,
)
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.settings import DATA_FLAGS, DATA_SETTINGS, flag_of, resolve_settings

STARTING_FILES = {
    "model": ("config.json", *WEIGHT_FILES, *ADAPTER_FILES, *TOKENIZER_FILES),
    "tokenizer": TOKENIZER_FILES,
}
EMPTY_FILE = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class Plan:
    settings: argparse.Namespace
    resumed: Checkpoint | None
    steps_remain: bool
    corpora: dict[str, Corpus]  # what has to be tokenized, by its flag
    replaces: list[str]  # stamps of the model files that are in the output folder now
    sources: dict[str, dict[str, str]]  # checksums of what the data flags, --model and --tokenizer name


def make_plan(options: argparse.Namespace, checkpoints: Checkpoints, ranks: Ranks) -> Plan | None:
    """None if the run is complete and its model in place."""
    saved = checkpoints.complete()
    resumed = _checkpoint_to_resume(options, checkpoints)
    settings, folder = resolve_settings(options, resumed, ranks), options.output_dir
    steps_remain = resumed is None or resumed.step < settings.max_steps
    if resumed is not None:
        _check_same_start(options, resumed)
        if not steps_remain and (change := _data_change(resumed, "data") or _data_change(resumed, "eval_data")):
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
    corpora = _corpora_to_tokenize(settings, resumed) if steps_remain else {}
    sources = _starting_checksums(settings) if resumed is None else resumed.sources
    sources = sources | {flag: _data_checksums(corpus.files) for flag, corpus in corpora.items()}
    trained_on = set(sources.get("data", {}).values())
    for file, digest in sources.get("eval_data", {}).items():
        if digest in trained_on and digest != EMPTY_FILE:
            raise CommandError(f"{file}, or a copy, is in --data too; give --eval-data only files that are held out")
    return Plan(settings, resumed, steps_remain, corpora, replaces, sources)


def data_flags(settings: argparse.Namespace) -> tuple[str, ...]:
    """The flags that have a token file. Without --data, that holds the default text."""
    return DATA_FLAGS if getattr(settings, "eval_data", None) else DATA_FLAGS[:1]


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


def _corpora_to_tokenize(settings: argparse.Namespace, resumed: Checkpoint | None) -> dict[str, Corpus]:
    corpora = {}
    for flag in data_flags(settings):
        if resumed is not None and _token_file_serves(settings, resumed, flag):
            continue
        for name in getattr(settings, flag) or []:
            if settings.output_dir.resolve().is_relative_to(Path(name).resolve()):
                raise CommandError(
                    f"--output-dir is inside {flag_of(flag)} {name}, where the next run would read the model as text"
                )
        corpora[flag] = corpus_of(settings, resumed, flag)
    return corpora


def corpus_of(settings: argparse.Namespace, resumed: Checkpoint | None, flag: str) -> Corpus:
    read_before = None if resumed is None else resumed.sources.get(flag, {})
    options, all_splits = _reading_options(settings, flag), _reads_all_splits(resumed, flag)
    return open_corpus(options, all_splits=all_splits, read_before=read_before)


def _reading_options(settings: argparse.Namespace, flag: str) -> argparse.Namespace:
    """--eval-data is read like --data, with those of its flags that apply."""
    if flag == "data":
        return settings
    names, split = settings.eval_data, settings.eval_split
    changes = {"data": names, "split": split, "dataset_config": None}
    if is_hub_id(names[0], split is not None):
        changes["split"] = split or "validation"
        if names == settings.data:
            changes["dataset_config"] = settings.dataset_config
            if changes["split"] == (settings.split or "train"):
                raise CommandError(f"--data and --eval-data are both the split {changes['split']} of {names[0]}")
    elif split is not None:
        raise CommandError("--eval-split is for a data set on the Hub; pick local files with a glob")
    return argparse.Namespace(**vars(settings) | changes)


def _reads_all_splits(resumed: Checkpoint | None, flag: str) -> bool:
    return flag == "eval_data" or (resumed is not None and resumed.all_splits)


def _token_file_serves(settings: argparse.Namespace, resumed: Checkpoint, flag: str) -> bool:
    if any(getattr(settings, name) != resumed.settings[name] for name in DATA_SETTINGS[flag]):
        return False
    if not resumed.has_its_tokens(flag):
        report("The token file is gone or damaged, so the data is tokenized again")
        return False
    if change := _data_change(resumed, flag):
        report(f"{change}, so the data is tokenized again")
        return False
    if "data" not in resumed.sources and settings.data is not None and all(map(_holds_files, settings.data)):
        report("The checkpoint has no checksums, so the data is tokenized again; to skip that, move the data away")
        return False
    return True


def _starting_checksums(
    settings: argparse.Namespace, flags: Iterable[str] = STARTING_FILES
) -> dict[str, dict[str, str]]:
    """Of the folders and files that these flags name, except within the output folder, which the run itself changes."""
    found = {}
    for flag in flags:
        name = getattr(settings, flag)
        if name is None or not os.path.exists(name) or (flag == "model" and name in PRESETS):
            continue
        path, is_base = Path(name), flag == "model" and settings.lora
        if path.is_file():
            found[flag] = folder_checksums(path.parent, [glob.escape(path.name)])
        elif is_base or not path.resolve().is_relative_to(settings.output_dir.resolve()):
            found[flag] = folder_checksums(path, STARTING_FILES[flag])
    return found


def _check_same_start(options: argparse.Namespace, resumed: Checkpoint) -> None:
    """They matter here only if this command names them again. An adapter's base is compared as it is loaded."""
    for flag, now in _starting_checksums(options, STARTING_FILES.keys() & resumed.sources.keys()).items():
        if now and (change := first_difference(now, resumed.sources[flag])):
            raise CommandError(
                f"cannot resume {resumed.folder}: --{flag} {getattr(options, flag)} is not what the run began with"
                f" ({change}); leave --{flag} out to go on from the checkpoint, or start again with --overwrite"
                " in place of --resume"
            )


def _data_checksums(files: Iterable[Path]) -> dict[str, str]:
    return {os.path.abspath(file): digest for file, digest in checksums(files).items()}


def _data_change(resumed: Checkpoint, flag: str) -> str | None:
    """How the data differs from what was tokenized. What is gone as a whole has not changed."""
    names, then = resumed.settings.get(flag) or [], resumed.sources.get(flag)
    remaining = [name for name in names if _holds_files(name)]
    if then is None or not remaining:
        return None
    now = _data_checksums(list_files(remaining, _reads_all_splits(resumed, flag), then))
    return first_difference(now, then if remaining == names else {file: then[file] for file in now if file in then})


def _holds_files(name: str) -> bool:
    """False for data that is not local, or has been moved or deleted."""
    roots = map(Path, [name] if os.path.exists(name) else glob.iglob(name, recursive=True))
    return any(root.is_file() or any(path.is_file() for path in root.rglob("[!.]*")) for root in roots)
