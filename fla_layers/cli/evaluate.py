"""Measure a saved model's loss, perplexity and bits per byte on text, ids or chats, as JSON on standard output."""

import argparse
import json
from os.path import expanduser

from fla_layers.cli import flags
from fla_layers.cli.data.corpus import add_data_flags, open_corpus

MEMORY_ADVICE = "lower --context-length or choose a smaller --model"
SOFTMAX_CONTEXT_LENGTH = 8192


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, type=expanduser, metavar="DIR_OR_HUB_ID", help="a saved model")
    add("--tokenizer", type=expanduser, metavar="DIR_OR_HUB_ID", help="(default: the one saved with the model)")
    add("--max-bytes", type=flags.count, metavar="N", help="score only the first N bytes of text (default: all)")
    add(
        "--context-length",
        type=flags.count,
        metavar="N",
        help="score a longer document in parts of N tokens (default: no limit for recurrent mixers; with softmax"
        f" attention, the length that the model was trained on, up to {SOFTMAX_CONTEXT_LENGTH})",
    )
    flags.add_compute_flags(parser)
    add_data_flags(parser, required=True)


def run(options: argparse.Namespace) -> None:
    flags.check_model_and_tokenizer(options.model, options.tokenizer)
    corpus = open_corpus(options, all_splits=True)
    corpus.check()

    # Importing transformers takes seconds, which a typing mistake should not cost.
    from fla_layers.cli.evaluation import evaluate_corpus

    print(json.dumps(evaluate_corpus(corpus, options, SOFTMAX_CONTEXT_LENGTH), indent=2, allow_nan=False), flush=True)
