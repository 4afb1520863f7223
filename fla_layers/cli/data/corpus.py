"""From `--data` to a stream of text or of records, in memory that does not grow with the corpus."""

import argparse
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from fla_layers.cli import flags
from fla_layers.cli.console import CommandError, progress_bar, report, with_progress
from fla_layers.cli.data.docstrings import read_docstrings
from fla_layers.cli.data.file_list import list_files
from fla_layers.cli.data.formats import format_of, require
from fla_layers.cli.data.hub import hub_sources, is_hub_id
from fla_layers.cli.data.readers import Sources, read_file
from fla_layers.cli.data.records import Record

PIECE_CHARACTERS = 2**16
JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]+"\s*:')


class Piece(NamedTuple):
    """Up to PIECE_CHARACTERS of one document. No document is empty or blank."""

    text: str
    ends_document: bool


class Stream(NamedTuple):
    """One of the two is empty."""

    pieces: Iterable[Piece] = ()
    records: Iterable[Record] = ()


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
    add(
        "--text-column",
        metavar="NAME",
        help="the column or field that holds the text (default: text, or else a record's ids or chat)",
    )
    add("--dataset-config", metavar="NAME", help="which configuration of a data set on the Hub")
    add("--split", metavar="NAME", help="which split of a data set on the Hub (default: train)")


@dataclass
class Corpus:
    names: Sequence[str]
    options: argparse.Namespace
    files: Sequence[Path] = ()  # the local ones, in reading order
    docstrings: Sequence[str] = ()  # in place of files, if no --data is given
    streams_from_hub: bool = False  # then the text may be endless for our purposes
    _reported: bool = False

    def check(self) -> None:
        """Read all local data once, and raise CommandError at the first fault."""
        if not self.streams_from_hub:
            for _ in self._contents("Checking"):
                pass

    def read(self, description: str) -> Stream:
        """The data, in the same order every time, with a progress bar so labelled. It may be abandoned midway."""
        contents = self._contents(description)
        first = next(contents)
        whole: Iterator[Any] = chain([first], contents)
        return Stream(pieces=whole) if isinstance(first, Piece) else Stream(records=whole)

    def _contents(self, description: str) -> Iterator[Piece | Record]:
        counts: Counter[str] = Counter()
        first: dict[str, str] = {}

        def note(what: str, place: str) -> None:
            counts[what] += 1
            first.setdefault(what, place)

        kinds: dict[str, str] = {}  # where each was first found

        def found(kind: str, place: str) -> None:
            kinds.setdefault(kind, place)
            if len(kinds) > 1:
                raise CommandError(
                    f"text ({kinds['text']}) cannot be mixed with ids or chats ({kinds['records']});"
                    " read them in separate runs, or save the text as 'input_ids'"
                )

        named = set(map(Path, self.names)).intersection(self.files)
        with progress_bar(description, 0, "B") as bar, suppress(GeneratorExit):
            for name, texts in self._sources(description):
                empty, in_document = True, False
                for number, (text, ends_document) in enumerate(texts, 1):
                    if not isinstance(text, str):
                        found("records", text.place)
                        empty, bar.unit = False, " records"
                        bar.update()
                        yield text
                        continue
                    if not in_document and not text.strip():
                        note("Blank records left out", f"record {number:,} of {name}")
                        continue
                    if empty and format_of(name) == "text" and JSON_START.match(text):
                        note("JSON files read as plain text, for want of the ending .jsonl", name)
                    if "text" not in kinds:
                        found("text", name if format_of(name) == "text" else f"record {number:,} of {name}")
                    empty, in_document = False, not ends_document
                    bar.update(len(text))
                    for start in range(0, len(text), PIECE_CHARACTERS):
                        end = start + PIECE_CHARACTERS
                        yield Piece(text[start:end], ends_document and end >= len(text))
                if empty and Path(name) in named:
                    raise CommandError(f"{name} is empty, or all its text is blank")
                if empty:
                    note("Empty files left out", name)
        if not kinds:
            raise CommandError(f"every file in {', '.join(self.names)} is empty")
        for what in () if self._reported else counts:
            report(f"{what}: {counts[what]:,}, the first being {first[what]}")
            self._reported = True

    def _sources(self, description: str) -> Sources:
        if self.streams_from_hub:
            yield from hub_sources(self.names[0], self.options)
        elif self.docstrings:
            yield "docstrings", ((text, True) for text in self.docstrings)
        else:
            for file in with_progress(self.files, description, "file"):
                open_file, column = partial(io.FileIO, file), self.options.text_column
                yield str(file), read_file(str(file), open_file, format_of(file), self.options.encoding, column)


def open_corpus(
    options: argparse.Namespace, *, all_splits: bool = False, read_before: Collection[str] | None = None
) -> Corpus:
    """Find what the flags of `add_data_flags` name. Of a folder or glob, by default only what is there to train on."""
    names = [str(name) for name in options.data or []]
    hub_flags_given = options.dataset_config is not None or options.split is not None
    if hub_id := next((name for name in names if is_hub_id(name, hub_flags_given)), None):
        if len(names) > 1:
            raise CommandError(f"{hub_id} does not exist here; if it is a Hub id, it must be the only --data")
        require("datasets", f"{hub_id} is no file or folder here, and reading it from the Hub")
        return Corpus(names, options, streams_from_hub=True)

    files = list_files(names, all_splits, read_before)
    if hub_flags_given:
        raise CommandError("--dataset-config and --split are for a data set on the Hub; pick local files with a glob")
    # With --eval-data, it may be meant for either flag's files.
    has_column = options.text_column is not None and not getattr(options, "eval_data", None)
    if has_column and all(format_of(file) == "text" for file in files):
        raise CommandError("--text-column is given, but --data has no file named as JSON, CSV or Parquet")
    return Corpus(names, options, files) if files else Corpus(names, options, docstrings=read_docstrings())
