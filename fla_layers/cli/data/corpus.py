"""From `--data` to a stream of text, in memory that does not grow with the corpus."""

import argparse
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from io import BufferedReader
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from fla_layers.cli import flags
from fla_layers.cli.console import CommandError, byte_progress_bar, progress_bar, report, with_progress
from fla_layers.cli.data.csv_files import csv_texts
from fla_layers.cli.data.docstrings import read_docstrings
from fla_layers.cli.data.file_list import list_files
from fla_layers.cli.data.formats import Format, format_of, unzipped
from fla_layers.cli.data.hub import HubDataset, is_hub_id
from fla_layers.cli.data.json_files import json_texts
from fla_layers.cli.data.parquet_files import parquet_texts
from fla_layers.cli.data.text_files import text_chunks

PIECE_CHARACTERS = 2**16
JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]+"\s*:')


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


def open_corpus(options: argparse.Namespace) -> "Corpus":
    """Find what the flags of `add_data_flags` name, without reading it."""
    names = [str(name) for name in options.data or []]
    hub_flags_given = options.dataset_config is not None or options.split is not None
    if hub_id := next((name for name in names if is_hub_id(name, hub_flags_given)), None):
        if len(names) > 1:
            raise CommandError(f"{hub_id} does not exist here; if it is a Hub id, it must be the only --data")
        _require("datasets", f"{hub_id} is no file or folder here, and reading it from the Hub")
        return _HubCorpus(HubDataset(hub_id, options.dataset_config, options.split or "train", options.text_column))

    files = list_files(names)
    if hub_flags_given:
        raise CommandError("--dataset-config and --split are for a data set on the Hub; pick local files with a glob")
    if options.text_column is not None and all(format_of(file) is Format.TEXT for file in files):
        raise CommandError("--text-column is given, but --data has no file named as JSON, CSV or Parquet")
    if parquet := next((file for file in files if format_of(file) is Format.PARQUET), None):
        _require("pyarrow", f"reading {parquet}")
    return _FileCorpus(files, names, options.encoding, options.text_column) if files else _DocstringCorpus()


def _require(library: str, purpose: str) -> None:
    module = find_spec(library)
    if module is None or module.origin is None:  # a plain folder named `datasets` counts as a package with no origin
        raise CommandError(f"{purpose} needs {library}; in your clone of fla-layers, run: pip install '.[data]'")


class Corpus(ABC):
    files: Sequence[Path] = ()  # the local files, in reading order
    streams_from_hub = False  # then the text may be endless for our purposes

    def check(self) -> None:
        """Read all local text once, and raise CommandError at the first fault."""
        if not self.streams_from_hub:
            for _ in self.pieces("Checking"):
                pass

    @abstractmethod
    def pieces(self, description: str) -> Iterator[Piece]:
        """The text, in the same order every time, with a progress bar so labelled. It may be abandoned midway."""


def _cut(text: str, ends_document: bool = True) -> Iterator[Piece]:
    for start in range(0, len(text), PIECE_CHARACTERS):
        end = start + PIECE_CHARACTERS
        yield Piece(text[start:end], ends_document and end >= len(text))


class _Blanks:
    """Counts the blank documents of one pass."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, kind: str, place: str) -> None:
        self._counts[kind] += 1
        self._first.setdefault(kind, place)

    def leave_out(self, texts: Iterator[str], source: object) -> Iterator[Piece]:
        for number, text in enumerate(texts, 1):
            if text and not text.isspace():
                yield from _cut(text)
            else:
                self.add("blank record", f"record {number:,} of {source}")

    def report(self) -> None:
        for kind, count in self._counts.items():
            report(f"Left out {count:,} {kind}{'s, the first being' if count > 1 else ':'} {self._first[kind]}")


class _DocstringCorpus(Corpus):
    @cached_property
    def _documents(self) -> list[str]:
        return read_docstrings()

    def pieces(self, description: str) -> Iterator[Piece]:
        for text in with_progress(self._documents, description, "module"):
            yield from _cut(text)


class _HubCorpus(Corpus):
    streams_from_hub = True

    def __init__(self, dataset: HubDataset) -> None:
        self._dataset = dataset

    def pieces(self, description: str) -> Iterator[Piece]:
        blanks = _Blanks()
        found_text = False
        try:
            with progress_bar(description, None, "document") as bar:
                for piece in blanks.leave_out(self._dataset.texts(), self._dataset.name):
                    found_text = True
                    yield piece
                    bar.update(piece.ends_document)
        except GeneratorExit:  # the usual end of a stream from the Hub
            blanks.report()
            raise
        if not found_text:
            raise CommandError(f"{self._dataset.name} holds no text")
        blanks.report()


class _FileCorpus(Corpus):
    def __init__(self, files: Sequence[Path], names: Sequence[str], encoding: str, column: str | None) -> None:
        self.files = files
        self._names = names
        self._encoding = encoding
        self._column = column
        self._misnamed: Path | None = None
        self._reported = False

    def pieces(self, description: str) -> Iterator[Piece]:
        blanks = _Blanks()
        named = set(map(Path, self._names))
        sizes = [file.stat().st_size for file in self.files]
        found_text = False
        with byte_progress_bar(description, sum(sizes)) as bar:
            for file, size in zip(self.files, sizes, strict=True):
                start, characters, next_update = bar.n, 0, 0
                with file.open("rb") as stored:
                    for piece in self._read(stored, file, blanks):
                        yield piece
                        if (characters := characters + len(piece.text)) >= next_update:
                            bar.update(start + stored.tell() - bar.n)
                            next_update = characters + PIECE_CHARACTERS
                bar.update(start + size - bar.n)
                if characters:
                    found_text = True
                elif file in named:
                    raise CommandError(f"{file} is empty, or all its text is blank")
                else:
                    blanks.add("empty file", str(file))
        if not found_text:
            raise CommandError(f"every file in {', '.join(self._names)} is empty")
        if not self._reported:
            self._reported = True
            blanks.report()
            if self._misnamed:
                report(f"{self._misnamed} looks like JSON but is read as plain text; for its records, name it .jsonl")

    def _read(self, stored: BufferedReader, file: Path, blanks: _Blanks) -> Iterator[Piece]:
        kind = format_of(file)
        if kind is Format.TEXT:
            return self._read_text(stored, file)
        if kind is Format.PARQUET:
            return blanks.leave_out(parquet_texts(unzipped(stored), file, self._column), file)
        read = json_texts if kind is Format.JSON else csv_texts
        return blanks.leave_out(read(text_chunks(unzipped(stored), file, self._encoding), file, self._column), file)

    def _read_text(self, stored: BufferedReader, file: Path) -> Iterator[Piece]:
        # Looking ahead and starting again takes no memory, however much space comes before the first word.
        start = next(filter(str.strip, text_chunks(unzipped(stored), file, self._encoding)), None)
        if start is None:
            return
        if JSON_START.match(start):
            self._misnamed = self._misnamed or file
        stored.seek(0)
        for chunk, following in pairwise(chain(text_chunks(unzipped(stored), file, self._encoding), [""])):
            yield from _cut(chunk, ends_document=not following)
