"""What a run is going to do, decided from its flags and from what its output folder holds."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.corpus import Corpus, open_corpus
from fla_layers.cli.output_folder import check_replaceable, holds_model_of, stamps
from fla_layers.cli.training.checkpoints import Checkpoint, Checkpoints
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.settings import DATA_SETTINGS, resolve_settings


@dataclass(frozen=True)
class Plan:
    settings: argparse.Namespace
    resumed: Checkpoint | None
    steps_remain: bool
    corpus: Corpus | None  # None if nothing has to be tokenized
    replaces: list[str]  # stamps of the model files that are in the output folder now


def make_plan(options: argparse.Namespace, checkpoints: Checkpoints, ranks: Ranks) -> Plan | None:
    """None if the run is complete and its model in place."""
    resumed = _checkpoint_to_resume(options, checkpoints)
    settings, folder = resolve_settings(options, resumed, ranks), options.output_dir
    steps_remain = resumed is None or resumed.step < settings.max_steps
    if resumed is not None and not steps_remain and holds_model_of(folder, resumed.folder):
        return None
    if not options.overwrite:
        ours = [] if resumed is None else [*resumed.replaces, *stamps(resumed.folder)]
        check_replaceable(folder, ours, "pass --overwrite or choose another --output-dir")
    corpus = _corpus_to_tokenize(settings, resumed) if steps_remain else None
    return Plan(settings, resumed, steps_remain, corpus, stamps(folder))


def _checkpoint_to_resume(options: argparse.Namespace, checkpoints: Checkpoints) -> Checkpoint | None:
    checkpoints.check_ours()
    saved = checkpoints.complete()
    if saved and options.resume:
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
    if resumed is not None:
        same_flags = all(getattr(settings, name) == resumed.settings[name] for name in DATA_SETTINGS)
        if same_flags and resumed.token_file.is_on_disk():
            return None
    for name in settings.data or []:
        if settings.output_dir.resolve().is_relative_to(Path(name).resolve()):
            raise CommandError(f"--output-dir is inside --data {name}, where the next run would read the model as text")
    return open_corpus(settings)
