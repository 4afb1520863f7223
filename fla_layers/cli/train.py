"""Train a model on text and save it with its tokenizer."""

import argparse
from dataclasses import asdict
from os.path import expanduser
from pathlib import Path

from fla_layers.cli import flags
from fla_layers.cli.console import CommandError
from fla_layers.cli.data.docstrings import read_docstrings
from fla_layers.cli.data.text_files import MAX_CORPUS_BYTES, read_documents
from fla_layers.cli.model_source import check_model_folder
from fla_layers.cli.output_folder import check_output_folder
from fla_layers.cli.presets import PRESETS, SAVED_MODEL_RECIPE

MEMORY_ADVICE = "lower --batch-size and raise --gradient-accumulation, or choose a smaller --model"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output-dir", required=True, type=flags.path, metavar="DIR", help="where to save the model")
    add("--overwrite", action="store_true", help="replace a model in that folder, once the new one is complete")
    add(
        "--data",
        nargs="+",
        action="extend",
        type=flags.path,
        metavar="PATH",
        help=f"text files or folders, up to {MAX_CORPUS_BYTES // 10**6} MB in all (default: Python's own docstrings)",
    )
    add("--encoding", default="UTF-8", type=flags.encoding, help="of files with no byte-order mark (default: UTF-8)")
    add(
        "--model",
        default="tiny",
        type=expanduser,
        metavar="PRESET_OR_FOLDER",
        help=f"{', '.join(PRESETS)} or a folder (default: tiny)",
    )

    add = parser.add_argument_group("settings whose defaults depend on --model").add_argument
    add("--max-steps", type=flags.count, metavar="N", help="optimizer steps")
    add("--batch-size", type=flags.count, metavar="N", help="sequences in one forward pass")
    add("--sequence-length", type=flags.sequence_length, metavar="N", help="tokens in one sequence")
    add("--learning-rate", type=flags.fraction, metavar="RATE", help="at the peak of the schedule")

    add = parser.add_argument_group("other settings").add_argument
    add("--gradient-accumulation", default=1, type=flags.count, metavar="N", help="batches in one step (default: 1)")
    add("--seed", default=0, type=flags.seed, metavar="N", help="of the weights and the data order (default: 0)")
    add("--logging-steps", default=50, type=flags.count, metavar="N", help="log the loss every N steps (default: 50)")
    add("--eval-steps", type=flags.count, metavar="N", help="measure held-out loss every N steps as well as at the end")
    add(
        "--precision",
        default="auto",
        choices=["auto", "bfloat16", "float32"],
        help="auto is bfloat16 autocast on a GPU that has it, and float32 elsewhere",
    )
    add(
        "--backend",
        default="auto",
        choices=["auto", "triton", "torch"],
        help="auto is Triton on a GPU, and PyTorch elsewhere",
    )


def run(options: argparse.Namespace) -> None:
    options = with_model_defaults(options)
    check_output_folder(options.output_dir, options.overwrite)
    for path in options.data or []:
        if options.output_dir.resolve().is_relative_to(path.resolve()):
            raise CommandError(f"--output-dir is inside --data {path}, where the next run would read the model as text")
    documents = read_data(options)

    # Importing transformers takes seconds, which a typing mistake should not cost.
    from fla_layers.cli.training import train_and_save

    train_and_save(documents, options)


def with_model_defaults(options: argparse.Namespace) -> argparse.Namespace:
    """Check --model, and fill in the settings that were left to it."""
    if options.model in PRESETS:
        recipe = PRESETS[options.model].recipe
    elif options.model and Path(options.model).exists():
        check_model_folder(Path(options.model))
        recipe = SAVED_MODEL_RECIPE
    else:
        raise CommandError(f"--model {options.model!r} is neither a preset ({', '.join(PRESETS)}) nor a folder")
    defaults = {name: value for name, value in asdict(recipe).items() if getattr(options, name) is None}
    return argparse.Namespace(**vars(options) | defaults)


def read_data(options: argparse.Namespace) -> list[str]:
    return read_documents(options.data, options.encoding) if options.data else read_docstrings()
