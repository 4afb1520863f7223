"""What a run is going to do, decided from its flags and from what its output folder holds."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.corpus import Corpus, open_corpus
from fla_layers.cli.output_folder import check_only_ours, check_replaceable, holds_model_of, stamps
from fla_layers.cli.training.checkpoints import Checkpoint, Checkpoints
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.settings import DATA_SETTINGS, resolve_settings
from fla_layers.cli.training.sources import (
    check_same_start,
    data_change,
    data_checksums,
    data_is_there,
    starting_checksums,
)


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
        check_same_start(options, resumed)
        if not steps_remain and (change := data_change(resumed)):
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
    sources = starting_checksums(settings) if resumed is None else resumed.sources
    if corpus is not None:
        sources = sources | {"data": data_checksums(corpus.files)}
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
    if change := data_change(resumed):
        report(f"{change}, so the data is tokenized again")
        return False
    if "data" not in resumed.sources and data_is_there(settings.data):
        report("The checkpoint has no checksums, so the data is tokenized again; to skip that, move the data away")
        return False
    return True
