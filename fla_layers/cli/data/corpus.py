"""From `--data` to a stream of text, in memory that does not grow with the corpus."""

import argparse
import io
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from fla_layers.cli import flags
from fla_layers.cli.console import CommandError, byte_progress_bar, progress_bar, report, with_progress
from fla_layers.cli.data import hub
from fla_layers.cli.data.docstrings import read_docstrings
from fla_layers.cli.data.file_list import list_files
from fla_layers.cli.data.formats import format_of, require
from fla_layers.cli.data.readers import Texts, read_file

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
    add("--encoding", default="UTF-8", type=flags.encoding, help="of all the files (default: UTF-8)")
    add("--text-column", metavar="NAME", help="the column or field that holds the text (default: text)")
    add("--dataset-config", metavar="NAME", help="which configuration of a data set on the Hub")
    add("--split", metavar="NAME", help="which split of a data set on the Hub (default: train)")


def open_corpus(options: argparse.Namespace, *, all_splits: bool = False) -> "Corpus":
    """Find what the flags of `add_data_flags` name. Of a folder or glob, by default only what is there to train on."""
    names = [str(name) for name in options.data or []]
    hub_flags_given = options.dataset_config is not None or options.split is not None
    if hub_id := next((name for name in names if hub.is_hub_id(name, hub_flags_given)), None):
        if len(names) > 1:
            raise CommandError(f"{hub_id} does not exist here; if it is a Hub id, it must be the only --data")
        require("datasets", f"{hub_id} is no file or folder here, and reading it from the Hub")
        return _HubCorpus(names, options)

    files = list_files(names, all_splits)
    if hub_flags_given:
        raise CommandError("--dataset-config and --split are for a data set on the Hub; pick local files with a glob")
    if options.text_column is not None and all(format_of(file) == "text" for file in files):
        raise CommandError("--text-column is given, but --data has no file named as JSON, CSV or Parquet")
    if parquet := next((file for file in files if format_of(file) == "Parquet"), None):
        require("pyarrow", f"reading {parquet}")
    return (_FileCorpus if files else _DocstringCorpus)(names, options, files)


class Corpus(ABC):
    streams_from_hub = False  # then the text may be endless for our purposes

    def __init__(self, names: Sequence[str], options: argparse.Namespace, files: Sequence[Path] = ()) -> None:
        self.files = files  # the local ones, in reading order
        self._names, self._options, self._reported = names, options, False

    def check(self) -> None:
        """Read all local text once, and raise CommandError at the first fault."""
        if not self.streams_from_hub:
            for _ in self.pieces("Checking"):
                pass

    def pieces(self, description: str) -> Iterator[Piece]:
        """The text, in the same order every time, with a progress bar so labelled. It may be abandoned midway."""
        counts: Counter[str] = Counter()
        first: dict[str, str] = {}
        found_text, named = False, set(map(Path, self._names)).intersection(self.files)
        try:
            for name, texts in self._sources(description):
                empty, in_document = True, False
                for number, (text, ends_document) in enumerate(texts, 1):
                    if in_document or (text and not text.isspace()):
                        found_text, empty, in_document = True, False, not ends_document
                        for start in range(0, len(text), PIECE_CHARACTERS):
                            end = start + PIECE_CHARACTERS
                            yield Piece(text[start:end], ends_document and end >= len(text))
                    else:
                        counts["blank record"] += 1
                        first.setdefault("blank record", f"record {number:,} of {name}")
                if empty and Path(name) in named:
                    raise CommandError(f"{name} is empty, or all its text is blank")
                if empty:
                    counts["empty file"] += 1
                    first.setdefault("empty file", name)
        except GeneratorExit:  # the usual end of a stream from the Hub
            pass
        if not found_text:
            raise CommandError(f"every file in {', '.join(self._names)} is empty")
        for kind, count in () if self._reported else counts.items():
            report(f"Left out {count:,} {kind}{'s, the first being' if count > 1 else ':'} {first[kind]}")
            self._reported = True

    @abstractmethod
    def _sources(self, description: str) -> Iterator[tuple[str, Texts]]:
        """Each file or other source of documents, with its name."""


class _DocstringCorpus(Corpus):
    @cached_property
    def _documents(self) -> list[str]:
        return read_docstrings()

    def _sources(self, description: str) -> Iterator[tuple[str, Texts]]:
        yield "docstrings", ((text, True) for text in with_progress(self._documents, description, "module"))


class _HubCorpus(Corpus):
    streams_from_hub = True

    def _sources(self, description: str) -> Iterator[tuple[str, Texts]]:
        with progress_bar(description, None, "document") as bar:
            for name, texts in hub.sources(self._names[0], self._options):
                yield name, hub.streamed(texts, name, bar.update)


class _FileCorpus(Corpus):
    def _sources(self, description: str) -> Iterator[tuple[str, Texts]]:
        encoding, column = self._options.encoding, self._options.text_column
        with byte_progress_bar(description, sum(file.stat().st_size for file in self.files)) as bar:
            for file in self.files:
                texts = read_file(
                    str(file), partial(_CountingFile, file, bar.update), format_of(file), encoding, column
                )
                yield str(file), texts


class _CountingFile(io.FileIO):
    def __init__(self, file: Path, count: Callable[[int], object]) -> None:
        super().__init__(file)
        self._count = count

    def read(self, size: int | None = -1, /) -> bytes:
        self._count(len(content := super().read(size)))
        return content
