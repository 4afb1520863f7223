"""The argument parser and the kinds of value that flags take."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from fla_layers.cli.console import CommandError

Number = TypeVar("Number", int, float)


class UsageError(CommandError):
    """A wrong flag or value."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def add_compute_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("arithmetic").add_argument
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
        refusal = argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")
        try:
            value = kind(text)
        except ValueError:
            raise refusal from None
        if not accept(value):
            raise refusal
        return value

    return parse


count = _number(int, lambda value: 1 <= value < 2**31, "a whole number from 1 to 2147483647")
sequence_length = _number(int, lambda value: value >= 2, "a whole number of at least 2")
steps = _number(int, lambda value: 0 <= value < 2**31, "a whole number from 0 to 2147483647")
seed = _number(int, lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295")
temperature = _number(float, lambda value: 1e-4 <= value <= 100, "a number from 0.0001 to 100")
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
