"""The sampling flags of `generate` and `chat`, and what they mean to transformers."""

import argparse
from typing import Any

from fla_layers.cli import flags


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "sampling", "Decoding is greedy unless one of the first four is given."
    ).add_argument
    add("--sample", action="store_true", help="draw each token from the model's distribution")
    add("--temperature", type=flags.temperature, metavar="T", help="divide the logits by T (default: 1)")
    add("--top-k", type=flags.count, metavar="K", help="draw from the K likeliest tokens (default: all)")
    add("--top-p", type=flags.fraction, metavar="P", help="draw from the likeliest tokens that make up P")
    add("--seed", type=flags.seed, metavar="N", help="make sampling repeatable")


def sampling_arguments(options: argparse.Namespace) -> dict[str, Any]:
    if not (options.sample or options.temperature or options.top_k or options.top_p):
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": options.temperature or 1.0,
        "top_k": options.top_k or 0,  # left out, transformers would keep only 50 tokens
        "top_p": options.top_p or 1.0,
    }
