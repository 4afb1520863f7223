"""Continue prompts with a saved model, streaming the continuations to standard output."""

import argparse
from os.path import expanduser
from pathlib import Path

from fla_layers.cli import flags
from fla_layers.cli.console import CommandError
from fla_layers.cli.data.text_files import read_text

MEMORY_ADVICE = "choose a smaller --model or a shorter --prompt or --prefix-file"
MAX_PREFIX_BYTES = 4_000_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, type=expanduser, metavar="DIR_OR_HUB_ID", help="a saved model, also one of fla's")
    add("--tokenizer", type=expanduser, metavar="DIR_OR_HUB_ID", help="the tokenizer to use (default: the model's own)")
    add("--prompt", required=True, action="append", metavar="TEXT", help="text to continue; may be repeated")
    add("--prefix-file", type=flags.path, metavar="FILE", help="text that comes before each prompt, computed once")
    add("--encoding", type=flags.encoding, metavar="NAME", help="of FILE, such as cp1252 or utf-16 (default: UTF-8)")
    add("--max-new-tokens", default=200, type=flags.count, metavar="N", help="for each prompt (default: 200)")

    add = parser.add_argument_group(
        "sampling", "Decoding is greedy unless one of the first four is given."
    ).add_argument
    add("--sample", action="store_true", help="draw each token from the model's distribution")
    add("--temperature", type=flags.temperature, metavar="T", help="divide the logits by T (default: 1)")
    add("--top-k", type=flags.count, metavar="K", help="draw from the K likeliest tokens (default: all)")
    add("--top-p", type=flags.fraction, metavar="P", help="draw from the likeliest tokens that make up P")
    add("--seed", type=flags.seed, metavar="N", help="make sampling repeatable")


def run(options: argparse.Namespace) -> None:
    flags.check_model_and_tokenizer(options.model, options.tokenizer)
    for number, prompt in enumerate(options.prompt, start=1):
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise CommandError(f"prompt {number} holds bytes that are not text in the terminal's encoding") from None
    if options.prefix_file is None and options.encoding is not None:
        raise flags.UsageError("--encoding applies to --prefix-file, which is not given")
    prefix = None if options.prefix_file is None else _read_prefix(options.prefix_file, options.encoding or "UTF-8")

    # Importing transformers takes seconds, which a typing mistake should not cost.
    from fla_layers.cli.generation import continue_prompts

    continue_prompts(options, prefix)


def _read_prefix(file: Path, encoding: str) -> str:
    if file.exists() and not file.is_file():
        raise CommandError(f"{file} is not a regular file; --prefix-file takes one text file")
    if file.exists() and (size := file.stat().st_size) > MAX_PREFIX_BYTES:
        raise CommandError(f"{file} holds {size:,} bytes; the limit for --prefix-file is {MAX_PREFIX_BYTES:,}")
    return read_text(file, encoding)
