"""The argument parser, the kinds of value that flags take, and checks that need not wait for transformers."""

import argparse
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from fla_layers.cli.console import CommandError
from fla_layers.cli.output_folder import ADAPTER_CONFIG_NAME, CONFIG_NAME, LOG_NAME

Number = TypeVar("Number", int, float)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The Hub's oldest repositories, such as gpt2, have no owner. For --model such a name is more likely a mistyped folder.
OWNERLESS_HUB_ID = re.compile(r"\w[\w.-]*")
WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|gguf|h5|msgpack|onnx|npz|distcp)(\..*)?")


class UsageError(CommandError):
    """A wrong flag or value."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def add_device_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:1, mps... (default: a GPU if there is one)")


def add_compute_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("arithmetic")
    add_device_flag(group)
    add = group.add_argument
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


def _number(kind: type[Number], accept: Callable[[Number], bool], expected: str) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        with suppress(ValueError):
            if accept(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


count = _number(int, lambda value: 1 <= value < 2**31, "a whole number from 1 to 2147483647")
sequence_length = _number(int, lambda value: value >= 2, "a whole number of at least 2")
steps = _number(int, lambda value: 0 <= value < 2**31, "a whole number from 0 to 2147483647")
seed = _number(int, lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295")
temperature = _number(float, lambda value: 1e-4 <= value <= 100, "a number from 0.0001 to 100")
weight_decay = _number(float, lambda value: 0 <= value <= 10, "a number from 0 to 10")
rank = _number(int, lambda value: 1 <= value <= 4096, "a whole number from 1 to 4096")
fraction = _number(float, lambda value: 0 < value <= 1, "a number above 0 and at most 1")


def path(text: str) -> Path:
    # An unset shell variable would otherwise mean the current folder.
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty string")
    return Path(os.path.expanduser(text))  # shells leave the ~ of --flag=~/name alone


def path_text(text: str) -> str:
    """A path as it was typed, for flags where `./a/b` is a path and `a/b` may be a Hub id."""
    path(text)
    return os.path.expanduser(text)


def encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{name!r} is not a known text encoding") from None
    return name


def config_file(source: Path) -> Path:
    return source / CONFIG_NAME if source.is_dir() else source


def is_bare_config(source: str) -> bool:
    """Whether --model names a config file, or a folder with one and with no sign of weights, readable or not."""
    path = Path(source)
    if not path.is_dir():
        return path.is_file() and not WEIGHTS.fullmatch(path.name)
    names = os.listdir(path)
    return CONFIG_NAME in names and LOG_NAME not in names and not any(map(WEIGHTS.fullmatch, names))


def check_model_folder(folder: Path, needs_tokenizer: bool) -> None:
    if not folder.is_dir():
        raise CommandError(f"{folder} is not a folder; --model takes the folder that holds config.json")
    if not any((folder / name).is_file() for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME)):
        raise CommandError(f"{folder} holds no saved model: config.json is missing")
    if needs_tokenizer and not holds_tokenizer(folder):
        raise CommandError(
            f"{folder} holds no saved tokenizer: tokenizer_config.json is missing; name one with --tokenizer"
        )


def check_model_and_tokenizer(source: str, tokenizer: str | None) -> None:
    if source and Path(source).exists():
        check_model_folder(Path(source), needs_tokenizer=tokenizer is None)
    elif not may_be_on_the_hub(source):
        raise CommandError(f"the model folder {source!r} does not exist")
    if tokenizer is not None:
        check_tokenizer_source(tokenizer)


def check_tokenizer_source(source: str) -> None:
    path = Path(source)
    if not (source and path.exists()):
        if not (OWNERLESS_HUB_ID.fullmatch(source) or may_be_on_the_hub(source)):
            raise CommandError(f"the tokenizer folder {source!r} does not exist")
    elif not path.is_dir():
        raise CommandError(f"{path} is not a folder; --tokenizer takes the folder that holds tokenizer_config.json")
    elif not holds_tokenizer(path):
        raise CommandError(f"{path} holds no saved tokenizer: tokenizer_config.json is missing")


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json"))


def may_be_on_the_hub(source: str) -> bool:
    # If `runs` is a folder here, `runs/typo` is a mistake and not worth a trip to the Hub.
    return bool(HUB_ID.fullmatch(source)) and not Path(source).parent.is_dir()
