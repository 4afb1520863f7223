"""A run's settings, from its flags, the checkpoint it resumes, its model's recipe and the defaults."""

import argparse
import glob
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.flags import UsageError, check_model_folder, check_tokenizer_source
from fla_layers.cli.presets import PRESETS, SAVED_MODEL_RECIPE, Recipe
from fla_layers.cli.training.checkpoints import Checkpoint
from fla_layers.cli.training.ranks import Ranks

DEFAULTS = {
    "model": "tiny",
    "encoding": "UTF-8",
    "gradient_accumulation": 1,
    "gradient_checkpointing": False,
    "dense_warmup_steps": 0,
    "fsdp": False,
    "context_parallel": 1,
    "seed": 0,
    "logging_steps": 50,
    "save_steps": 500,
    "keep_checkpoints": 2,
    "report_to": ["none"],
    "precision": "auto",
    "backend": "auto",
}
DATA_SETTINGS = ("data", "encoding", "text_column", "dataset_config", "split")
FIXED_FOR_A_RUN = ("model", "tokenizer", "seed", "sequence_length")
PATH_SETTINGS = ("data", "model", "tokenizer")
FOR_ONE_COMMAND = ("command", "imports", "output_dir", "resume", "overwrite", "share_gpus", "device")


def resolve_settings(options: argparse.Namespace, resumed: Checkpoint | None, ranks: Ranks) -> argparse.Namespace:
    """In `options`, None stands for a flag that was not given."""
    if options.fsdp and not ranks.launched:
        raise UsageError("--fsdp needs torchrun: torchrun --nproc-per-node N -m fla_layers train --fsdp ...")
    given = {name: value for name, value in vars(options).items() if value is not None}
    inherited = asdict(_recipe(DEFAULTS | given)) if resumed is None else resumed.settings
    settings = argparse.Namespace(**vars(options) | DEFAULTS | inherited | given)
    settings.fsdp = settings.fsdp and ranks.launched
    if options.context_parallel is None and not ranks.launched:
        settings.context_parallel = 1
    if ranks.count % (slices := settings.context_parallel):
        raise UsageError(
            f"--context-parallel {slices} needs a multiple of {slices} processes, not {ranks.count}:"
            f" torchrun --nproc-per-node {slices} -m fla_layers train --context-parallel {slices} ..."
        )
    if resumed is not None:
        for name in PATH_SETTINGS:
            if _same_paths(getattr(settings, name), resumed.settings[name]):
                setattr(settings, name, resumed.settings[name])
        _check_continues(settings, resumed, ranks)
    return settings


def remembered(settings: argparse.Namespace) -> dict[str, Any]:
    """What a checkpoint passes on to the run that resumes it, perhaps from another folder."""
    kept = {name: value for name, value in vars(settings).items() if name not in FOR_ONE_COMMAND}
    kept["data"] = settings.data and [_anchored(name) for name in settings.data]
    kept["model"] = settings.model if settings.model in PRESETS else _anchored(settings.model)
    kept["tokenizer"] = settings.tokenizer and _anchored(settings.tokenizer)
    return kept


def _anchored(name: str) -> str:
    """A path or glob from the root. A Hub id stays as it is."""
    if os.path.exists(name):
        return os.path.abspath(name)
    return name if glob.escape(name) == name else os.path.join(glob.escape(os.getcwd()), name)


def _same_paths(new: str | list[str] | None, old: str | list[str] | None) -> bool:
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_same_paths, new, old))
    return isinstance(new, str) and old in (new, os.path.abspath(new), _anchored(new))


def sequences_per_step(settings: argparse.Namespace, ranks: Ranks) -> int:
    return sequences_per_pass(settings, ranks) * settings.gradient_accumulation


def sequences_per_pass(settings: argparse.Namespace, ranks: Ranks) -> int:
    return settings.batch_size * ranks.count // settings.context_parallel


def _recipe(settings: dict[str, Any]) -> Recipe:
    model, tokenizer = settings["model"], settings.get("tokenizer")
    if tokenizer is not None:
        check_tokenizer_source(tokenizer)
    if model in PRESETS:
        return PRESETS[model].recipe
    if not (model and Path(model).exists()):
        raise CommandError(f"--model {model!r} is neither a preset ({', '.join(PRESETS)}) nor a folder")
    check_model_folder(Path(model), needs_tokenizer=tokenizer is None)
    return SAVED_MODEL_RECIPE


def _check_continues(settings: argparse.Namespace, resumed: Checkpoint, ranks: Ranks) -> None:
    refusal = f"cannot resume {resumed.folder}:"
    changed = {name: old for name, old in resumed.settings.items() if getattr(settings, name) != old}
    for name in FIXED_FOR_A_RUN:
        if name in changed:
            was = "not given" if changed[name] is None else changed[name]
            raise CommandError(f"{refusal} {_flag(name)} was {was}, and is now {getattr(settings, name)}")
    if (sequences := sequences_per_step(settings, ranks)) != resumed.sequences_per_step:
        raise CommandError(
            f"{refusal} its steps had {resumed.sequences_per_step} sequences, and --batch-size times"
            f" --gradient-accumulation times the number of processes, over --context-parallel, is now {sequences}"
        )
    if "max_steps" in changed and settings.max_steps <= resumed.step:
        raise CommandError(f"{refusal} --max-steps is {settings.max_steps}, expected more than its {resumed.step}")
    if resumed.step == settings.max_steps and (idle := changed.keys() & {*DATA_SETTINGS, "learning_rate"}):
        raise CommandError(f"{refusal} the run is complete, so another {_flag(min(idle))} would have no effect")
    report(f"Resuming from {resumed.folder}")
    for name in ("max_steps", "learning_rate"):
        if name in changed:
            report(f"{_flag(name)} changes from {changed[name]} to {getattr(settings, name)}, and so does the schedule")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
