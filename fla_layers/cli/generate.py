"""Continue prompts with a saved model, streaming the continuations to standard output."""

import argparse
from os.path import expanduser
from pathlib import Path

from fla_layers.cli import flags
from fla_layers.cli.console import CommandError
from fla_layers.cli.data.text_files import read_text
from fla_layers.cli.sampling import add_sampling_flags
from fla_layers.cli.standard_input import check_argument, read_prompt

MEMORY_ADVICE = "choose a smaller --model or a shorter prompt or --prefix-file"
MAX_PREFIX_BYTES = 4_000_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, type=expanduser, metavar="DIR_OR_HUB_ID", help="a saved model, also one of fla's")
    add("--tokenizer", type=expanduser, metavar="DIR_OR_HUB_ID", help="the tokenizer to use (default: the model's own)")
    add("--prompt", action="append", metavar="TEXT", help="text to continue; may be repeated (default: standard input)")
    add("--prefix-file", type=flags.path, metavar="FILE", help="text that comes before each prompt, computed once")
    add(
        "--encoding",
        type=flags.encoding,
        metavar="NAME",
        help="of FILE and of standard input, such as cp1252 or utf-16 (default: UTF-8)",
    )
    add("--max-new-tokens", default=200, type=flags.count, metavar="N", help="for each prompt (default: 200)")
    flags.add_device_flag(parser)
    add_sampling_flags(parser)


def run(options: argparse.Namespace) -> None:
    flags.check_model_and_tokenizer(options.model, options.tokenizer)
    for number, prompt in enumerate(options.prompt or (), start=1):
        check_argument(prompt, f"prompt {number}")
    if options.prompt and options.prefix_file is None and options.encoding is not None:
        raise flags.UsageError("--encoding applies to --prefix-file and to standard input, and neither is read")
    encoding = options.encoding or "UTF-8"
    prefix = None if options.prefix_file is None else _read_prefix(options.prefix_file, encoding)
    prompts = options.prompt or [read_prompt(encoding)]

    # Importing transformers takes seconds, which a typing mistake should not cost.
    from fla_layers.cli.generation import continue_prompts

    continue_prompts(options, prompts, prefix)


def _read_prefix(file: Path, encoding: str) -> str:
    if file.exists() and not file.is_file():
        raise CommandError(f"{file} is not a regular file; --prefix-file takes one text file")
    if file.exists() and (size := file.stat().st_size) > MAX_PREFIX_BYTES:
        raise CommandError(f"{file} holds {size:,} bytes; the limit for --prefix-file is {MAX_PREFIX_BYTES:,}")
    return read_text(file, encoding)
