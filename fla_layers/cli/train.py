"""Train a model on text and save it with its tokenizer."""

import argparse
import json
import shutil
from contextlib import ExitStack
from os.path import expanduser
from pathlib import Path

from fla_layers.cli import flags
from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.corpus import Corpus, add_data_flags, open_corpus
from fla_layers.cli.output_folder import LOG_NAME, check_replaceable, check_writable, saving_into
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.checkpoints import ONLY_FOR_RESUMING, Checkpoint, Checkpoints
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.settings import DATA_SETTINGS, DEFAULTS, resolve_settings
from fla_layers.cli.training.signals import StopRequest

MEMORY_ADVICE = (
    "lower --batch-size and raise --gradient-accumulation, pass --gradient-checkpointing, or choose a smaller --model"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output-dir", required=True, type=flags.path, metavar="DIR", help="where to save the model")
    add("--resume", action="store_true", help="continue from that folder's newest checkpoint, if it has one")
    add("--overwrite", action="store_true", help="drop its checkpoints, and replace its model once the new one is done")
    add(
        "--model", type=expanduser, metavar="PRESET_OR_FOLDER", help=f"{', '.join(PRESETS)} or a folder (default: tiny)"
    )
    add("--tokenizer", type=expanduser, metavar="DIR_OR_HUB_ID", help="(default: bytes, or a saved model's own)")
    add_data_flags(parser, required=False)

    add = parser.add_argument_group("settings whose defaults depend on --model").add_argument
    add("--max-steps", type=flags.count, metavar="N", help="optimizer steps")
    add("--batch-size", type=flags.count, metavar="N", help="sequences in one forward pass of one process")
    add("--sequence-length", type=flags.sequence_length, metavar="N", help="tokens in one sequence")
    add("--learning-rate", type=flags.fraction, metavar="RATE", help="at the peak of the schedule")

    add = parser.add_argument_group("logs and checkpoints").add_argument
    add("--logging-steps", type=flags.count, metavar="N", help="log the loss every N steps (default: 50)")
    add("--eval-steps", type=flags.count, metavar="N", help="measure held-out loss every N steps as well as at the end")
    add("--save-steps", type=flags.count, metavar="N", help="write a checkpoint every N steps (default: 500)")
    add("--keep-checkpoints", type=flags.count, metavar="N", help="keep the newest N (default: 2)")
    add("--report-to", nargs="+", action="extend", metavar="NAME", help="tensorboard, wandb or other Trainer reporters")

    add = parser.add_argument_group("other settings").add_argument
    add("--seed", type=flags.seed, metavar="N", help="of the weights and the data order (default: 0)")
    add("--gradient-accumulation", type=flags.count, metavar="N", help="batches in one step (default: 1)")
    add("--gradient-checkpointing", action=argparse.BooleanOptionalAction, help="trade time for activation memory")
    add("--fsdp", action=argparse.BooleanOptionalAction, help="under torchrun, shard with FSDP2 instead of using DDP")
    flags.add_compute_flags(parser)
    # A flag that is left out may come from the checkpoint, so the defaults are filled in later.
    parser.set_defaults(**dict.fromkeys(DEFAULTS))


def run(options: argparse.Namespace) -> None:
    ranks, checkpoints = Ranks(), Checkpoints(options.output_dir)
    with ranks.one_voice(), ExitStack() as cleanup:
        check_writable(options.output_dir)
        resumed = _checkpoint_to_resume(options, checkpoints)
        settings = resolve_settings(options, resumed, ranks)
        check_replaceable(settings.output_dir, settings.overwrite)
        steps_remain = resumed is None or resumed.step < settings.max_steps
        corpus = _corpus_to_tokenize(settings, resumed, checkpoints) if steps_remain else None

        cleanup.enter_context(ranks.joined())
        ranks.on_first(lambda: cleanup.enter_context(checkpoints.in_use()))
        stop = cleanup.enter_context(StopRequest(ranks))
        if corpus is not None:
            ranks.on_first(corpus.check)
        if steps_remain:
            # Importing transformers takes seconds, which a typing mistake should not cost.
            from fla_layers.cli.training.run import Run

            Run(settings, ranks, checkpoints, resumed).train(corpus, stop)
        else:
            report(f"The run has done its {settings.max_steps:,} steps; a higher --max-steps would extend it")
        ranks.on_first(lambda: _publish(checkpoints, settings))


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
    if saved and options.model and _is_inside(Path(options.model), checkpoints.folder):
        raise CommandError(f"--overwrite would delete --model {options.model}; choose another --output-dir")
    if options.resume:
        report(f"{options.output_dir} has no checkpoint to resume, so the run starts at its first step")
    return None


def _corpus_to_tokenize(
    settings: argparse.Namespace, resumed: Checkpoint | None, checkpoints: Checkpoints
) -> Corpus | None:
    """None if the resumed run's token file will do."""
    if resumed is not None:
        same_flags = all(getattr(settings, name) == resumed.settings[name] for name in DATA_SETTINGS)
        if same_flags and resumed.token_file(checkpoints.tokens).is_on_disk():
            return None
    for name in settings.data or []:
        if _is_inside(settings.output_dir, Path(name)):
            raise CommandError(f"--output-dir is inside --data {name}, where the next run would read the model as text")
    return open_corpus(settings)


def _is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _publish(checkpoints: Checkpoints, settings: argparse.Namespace) -> None:
    """Copy the model of the last checkpoint to the output folder."""
    with saving_into(settings.output_dir, settings.overwrite) as folder:
        ignore = shutil.ignore_patterns(*ONLY_FOR_RESUMING)
        shutil.copytree(checkpoints.complete()[-1], folder, ignore=ignore, dirs_exist_ok=True)
    checkpoints.tokens.unlink(missing_ok=True)
    log = json.loads((settings.output_dir / LOG_NAME).read_bytes())
    report(
        f"Saved to {settings.output_dir}: held-out loss {log['held_out_loss']:.4f},"
        f" trained at {log['tokens_per_second']:,.0f} tokens/s"
    )
