"""A run's settings, from its flags, the checkpoint it resumes, its model's recipe and the defaults."""

import argparse
import glob
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.flags import (
    UsageError,
    check_model_folder,
    check_tokenizer_source,
    is_bare_config,
    may_be_on_the_hub,
)
from fla_layers.cli.presets import CONFIG_RECIPE, PRESETS, SAVED_MODEL_RECIPE, Recipe
from fla_layers.cli.training.checkpoints import Checkpoint
from fla_layers.cli.training.ranks import Ranks

DEFAULTS = {
    "model": "tiny",
    "encoding": "UTF-8",
    "optimizer": "adamw",
    "schedule": "cosine",
    "weight_decay": 0.1,
    "compile": False,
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
DATA_FLAGS = ("data", "eval_data")
DATA_SETTINGS = {
    "data": ("data", "encoding", "text_column", "dataset_config", "split"),
    "eval_data": ("eval_data", "encoding", "text_column", "dataset_config", "eval_split"),
}
RECIPE_SETTINGS = ("max_steps", "learning_rate", "schedule", "warmup_steps", "decay_steps", "weight_decay")
FIXED_FOR_A_RUN = ("model", "tokenizer", "seed", "sequence_length", "optimizer", "lora")
PATH_SETTINGS = (*DATA_FLAGS, "model", "tokenizer")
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
            if _same_paths(getattr(settings, name), resumed.settings.get(name)):
                setattr(settings, name, resumed.settings[name])
        _check_continues(settings, resumed, ranks)
    if options.eval_split is not None and settings.eval_data is None:
        raise UsageError("--eval-split applies to --eval-data, which is not given")
    if options.decay_steps is not None and settings.schedule != "wsd":
        raise UsageError(f"--decay-steps applies to --schedule wsd, and the schedule is {settings.schedule}")
    if sum(steps := warmup_and_decay(settings)) > settings.max_steps:
        decay = f" and {steps[1]} of decay" if steps[1] else ""
        raise UsageError(f"{steps[0]} steps of warm-up{decay} are more than --max-steps {settings.max_steps}")
    return settings


def warmup_and_decay(settings: argparse.Namespace) -> tuple[int, int]:
    """In steps. Their defaults follow --max-steps, also when a run is extended."""
    warmup = settings.max_steps // 20 if settings.warmup_steps is None else settings.warmup_steps
    decay = settings.max_steps // 5 if settings.decay_steps is None else settings.decay_steps
    return warmup, decay if settings.schedule == "wsd" else 0


def remembered(settings: argparse.Namespace) -> dict[str, Any]:
    """What a checkpoint passes on to the run that resumes it, perhaps from another folder."""
    kept = {name: value for name, value in vars(settings).items() if name not in FOR_ONE_COMMAND}
    kept |= {flag: kept[flag] and [_anchored(name) for name in kept[flag]] for flag in DATA_FLAGS}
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
    is_local = bool(model) and Path(model).exists()
    if model in PRESETS or (is_local and is_bare_config(model)):
        if settings.get("lora"):
            raise UsageError(f"--lora adapts trained weights, and --model {model} has none")
        return PRESETS[model].recipe if model in PRESETS else CONFIG_RECIPE
    if is_local:
        check_model_folder(Path(model), needs_tokenizer=tokenizer is None)
        if settings.get("lora") and _is_replaced(Path(model).resolve(), settings["output_dir"].resolve()):
            raise UsageError(f"the adapter needs --model {model}, which it would replace; choose another --output-dir")
    elif model.endswith(".json") or not may_be_on_the_hub(model):
        raise CommandError(
            f"--model {model!r} is neither a preset ({', '.join(PRESETS)}) nor a folder, a config file or a Hub id"
            " such as owner/name"
        )
    return SAVED_MODEL_RECIPE


def _is_replaced(model: Path, output_dir: Path) -> bool:
    return model == output_dir or model.is_relative_to(output_dir / "checkpoints")


def _check_continues(settings: argparse.Namespace, resumed: Checkpoint, ranks: Ranks) -> None:
    refusal = f"cannot resume {resumed.folder}:"
    # Older checkpoints lack the newer flags.
    before = dict.fromkeys(vars(settings).keys() - FOR_ONE_COMMAND) | DEFAULTS | resumed.settings
    changed = {name: old for name, old in before.items() if getattr(settings, name) != old}
    if "eval_data" in changed and changed["eval_data"] is None:
        raise CommandError(f"{refusal} --eval-data was not given, so the run holds out a part of its --data")
    for name in FIXED_FOR_A_RUN:
        if name in changed:
            was = "not given" if changed[name] is None else changed[name]
            raise CommandError(f"{refusal} {flag_of(name)} was {was}, and is now {getattr(settings, name)}")
    if (sequences := sequences_per_step(settings, ranks)) != resumed.sequences_per_step:
        raise CommandError(
            f"{refusal} its steps had {resumed.sequences_per_step} sequences, and --batch-size times"
            f" --gradient-accumulation times the number of processes, over --context-parallel, is now {sequences}"
        )
    if "max_steps" in changed and settings.max_steps <= resumed.step:
        raise CommandError(f"{refusal} --max-steps is {settings.max_steps}, expected more than its {resumed.step}")
    idle = changed.keys() & set(RECIPE_SETTINGS).union(*DATA_SETTINGS.values())
    if resumed.step == settings.max_steps and idle:
        raise CommandError(f"{refusal} the run is complete, so another {flag_of(min(idle))} would have no effect")
    report(f"Resuming from {resumed.folder}")
    for name in RECIPE_SETTINGS:
        if name in changed:
            was = "its default" if changed[name] is None else changed[name]
            effect = "" if name == "weight_decay" else ", and so does the schedule"
            report(f"{flag_of(name)} changes from {was} to {getattr(settings, name)}{effect}")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
