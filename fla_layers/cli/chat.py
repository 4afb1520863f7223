"""Talk to a saved model through its chat template: a line of standard input is a message, and replies stream out."""

import argparse
from os.path import expanduser

from fla_layers.cli import flags
from fla_layers.cli.sampling import add_sampling_flags
from fla_layers.cli.standard_input import MessageReader, check_argument

MEMORY_ADVICE = "choose a smaller --model or start a new conversation"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, type=expanduser, metavar="DIR_OR_HUB_ID", help="a saved model")
    add("--tokenizer", type=expanduser, metavar="DIR_OR_HUB_ID", help="with a chat template (default: the model's own)")
    add("--system", metavar="TEXT", help="the system message (default: the template's own, if it has one)")
    add("--max-new-tokens", default=1024, type=flags.count, metavar="N", help="for each reply (default: 1024)")
    flags.add_device_flag(parser)
    add_sampling_flags(parser)


def run(options: argparse.Namespace) -> None:
    flags.check_model_and_tokenizer(options.model, options.tokenizer)
    check_argument(options.system or "", "--system")
    reader = MessageReader()

    # Importing transformers takes seconds, which a typing mistake should not cost.
    from fla_layers.cli.conversation import converse

    converse(options, reader)
