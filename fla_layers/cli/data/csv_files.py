"""Read the text column of a table with a header, whichever separator it has."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import records
from fla_layers.cli.data.records import RecordError

SEPARATORS = "\t;,|"
# A table of one column has no separator, and its commas are text. Decoded text never holds this character.
NO_SEPARATOR = "\udfff"
EXCEL_SEPARATOR_LINE = re.compile(f"sep=([{SEPARATORS}])\n", re.IGNORECASE)
QUOTING = 'a field that starts with a quote must end with one, and write a quote inside as ""'


def csv_texts(chunks: Iterator[str], file: Path, wanted: str | None) -> Iterator[str]:
    csv.field_size_limit(2**31 - 1)  # _Lines enforces our own limit
    lines = _Lines(chunks)
    try:
        yield from _column(lines, wanted)
    except RecordError as error:
        raise CommandError(f"{file}, line {lines.row_start}: {error}") from None
    except csv.Error as error:
        fault = "a quote is never closed" if "end of data" in str(error) else f"a stray quote on line {lines.count}"
        raise CommandError(f"{file}, line {lines.row_start}: {fault}; {QUOTING}") from None


def _column(lines: "_Lines", wanted: str | None) -> Iterator[str]:
    source = iter(lines)
    separators = SEPARATORS
    for first in source:
        if declared := EXCEL_SEPARATOR_LINE.fullmatch(first):
            separators = declared[1]
        elif first.strip(separators + ' "\n'):
            break
        lines.start_row()
    else:
        return
    rows = csv.reader(chain([first], source), strict=True, **_dialect(first, separators, wanted))
    header = next(rows)
    try:
        index = header.index(records.choose_column(header, wanted))
    except RecordError as error:
        raise RecordError(f"this line is read as the header, and has {error}") from None

    lines.start_row()
    for row in rows:
        if len(row) == len(header):
            if not _repeats_header(row, header):
                yield row[index]
        elif "".join(row).strip():
            advice = f"; text that holds {rows.dialect.delimiter!r} needs quotes" if len(row) > len(header) else ""
            raise RecordError(f"the header has {len(header)} fields and this row {len(row)}{advice}")
        lines.start_row()


def _repeats_header(row: list[str], header: list[str]) -> bool:
    """As in files joined with `cat`. With one column, there is no telling a header from text."""
    return len(row) > 1 and row[-1] == header[-1] and [row[0].lstrip("\ufeff"), *row[1:]] == header


def _dialect(header: str, separators: str, wanted: str | None) -> dict[str, Any]:
    """The separator under which the header has the text column, and among those the one that gives most columns."""

    def fit(separator: str) -> tuple[bool, int]:
        columns = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
        return bool(records.matching_columns(columns, wanted)), len(columns)

    separator = max(NO_SEPARATOR + separators, key=fit)
    padded = separator in header and header.count(separator) == header.count(separator + " ")
    return {"delimiter": separator, "skipinitialspace": padded}


class _Lines:
    """The lines of the text, counted, and refused once a row outgrows the limit."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self.count = 0
        self.start_row()

    def start_row(self) -> None:
        self.row_start = self.count + 1
        self._row_length = 0

    def __iter__(self) -> Iterator[str]:
        unfinished: list[str] = []
        for chunk in chain(self._chunks, ["\n"]):
            *ends, rest = chunk.split("\n")
            for end in ends:
                self._grow(len(end) + 1)
                line = "".join([*unfinished, end, "\n"])
                unfinished.clear()
                self.count += 1
                yield line
            self._grow(len(rest))
            unfinished.append(rest)

    def _grow(self, characters: int) -> None:
        self._row_length += characters
        if self._row_length > records.MAX_RECORD_CHARACTERS:
            raise records.too_long(", or a quote is never closed")
