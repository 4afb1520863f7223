"""From `--data` to a stream of text, in memory that does not grow with the corpus."""

import argparse
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fla_layers.cli import flags
from fla_layers.cli.console import with_progress
from fla_layers.cli.data.docstrings import read_docstrings
from fla_layers.cli.data.text_files import _list_files, read_documents

PIECE_CHARACTERS = 2**16


class Piece(NamedTuple):
    """Up to PIECE_CHARACTERS of one document. No document is empty or blank."""

    text: str
    ends_document: bool


def add_data_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        required=required,
        type=flags.path_text,
        metavar="PATH_OR_HUB_ID",
        help="text, JSON, CSV or Parquet files, folders and globs, or one data set on the Hub"
        + ("" if required else " (default: Python's own docstrings)"),
    )
    add("--encoding", default="UTF-8", type=flags.encoding, help="of files with no byte-order mark (default: UTF-8)")
    add("--text-column", metavar="NAME", help="the column or field that holds the text (default: text)")
    add("--dataset-config", metavar="NAME", help="which configuration of a data set on the Hub")
    add("--split", metavar="NAME", help="which split of a data set on the Hub (default: train)")


class Corpus:
    streams_from_hub = False

    def __init__(self, files: Sequence[Path], encoding: str) -> None:
        self.files = files
        self._encoding = encoding

    @cached_property
    def _documents(self) -> list[str]:
        return read_documents(self.files, self._encoding) if self.files else read_docstrings()

    def check(self) -> None:
        """Read the local files once, and raise CommandError at the first fault."""
        for _ in self.pieces("Checking"):
            pass

    def pieces(self, description: str) -> Iterator[Piece]:
        """The text, in the same order every time, with a progress bar so labelled."""
        for text in with_progress(self._documents, description, "document"):
            for start in range(0, len(text), PIECE_CHARACTERS):
                yield Piece(text[start : start + PIECE_CHARACTERS], start + PIECE_CHARACTERS >= len(text))


def open_corpus(options: argparse.Namespace) -> Corpus:
    """Find what the flags of `add_data_flags` name, without reading it."""
    return Corpus(_list_files([Path(name) for name in options.data or []]), options.encoding)
