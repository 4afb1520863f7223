"""Read the text column of a table, whichever separator it has."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import records
from fla_layers.cli.data.records import RecordError

SEPARATORS = "\t;,|"
# A table of one column has no separator, and its commas are text. Decoded text never holds this character.
NO_SEPARATOR = "\udfff"
EXCEL_SEPARATOR_LINE = re.compile(f"sep=([{SEPARATORS}])\n", re.IGNORECASE)
QUOTING = 'a field that starts with a quote must end with one, and write a quote inside as ""'


def csv_texts(
    lines: Iterator[str], name: str, wanted: str | None, names: list[str] | None = None, sep: str = ",", **dialect: Any
) -> Iterator[str]:
    """A data set's card may give the `names` of a table with no header, a `sep`, and options of `csv.reader`."""
    csv.field_size_limit(2**31 - 1)  # our own limit is on the row
    row_lines: list[str] = []
    count = row_length = 0

    def counted() -> Iterator[str]:
        nonlocal count, row_length
        for line in lines:
            count, row_length = count + 1, len(line) + (row_length if row_lines else 0)
            row_lines.append(line)
            if row_length > records.MAX_RECORD_CHARACTERS:
                raise records.too_long(", or a quote is never closed")
            yield line

    source, separators = counted(), sep + SEPARATORS
    try:
        for first in source:
            if declared := EXCEL_SEPARATOR_LINE.fullmatch(first):
                separators = declared[1]
            elif first.strip(separators + ' "\n'):
                break
            row_lines.clear()
        else:
            return
        dialect = _dialect(sep.join(names) if names else first, separators, wanted) | dialect
        rows = csv.reader(chain([first], source), strict=True, **dialect)
        header, separator = names or next(rows), rows.dialect.delimiter
        try:
            index = header.index(records.choose_column(header, wanted))
        except RecordError as error:
            raise RecordError(
                f"{'the card' if names else 'this line is read as the header, and'} has {error}"
            ) from None
        # Such tables are often written with no quoting at all, and then a quote is text.
        may_be_unquoted = separator in "\t|" and '"' not in first

        row_lines.clear()
        for row in rows:
            if may_be_unquoted and len(row_lines) > 1:
                _refuse_if_rows(row_lines, separator, len(header))
            if len(row) == len(header):
                # Files joined with `cat` repeat their header. With one column, there is no telling that from text.
                if len(row) == 1 or [row[0].lstrip("\ufeff"), *row[1:]] != header:
                    yield row[index]
            elif "".join(row).strip():
                advice = f"; text that holds {separator!r} needs quotes" if len(row) > len(header) else ""
                raise RecordError(f"the header has {len(header)} fields and this row {len(row)}{advice}")
            row_lines.clear()
    except (RecordError, csv.Error) as error:
        fault = "a quote is never closed" if "end of data" in str(error) else f"a stray quote on line {count}"
        cause = error if isinstance(error, RecordError) else f"{fault}; {QUOTING}"
        raise CommandError(f"{name}, line {count - len(row_lines) + 1}: {cause}") from None


def _dialect(header: str, separators: str, wanted: str | None) -> dict[str, Any]:
    """The separator under which the header has the text column, and among those the one that gives most columns."""

    def fit(separator: str) -> tuple[bool, int]:
        columns = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
        return bool(records.matching_columns(columns, wanted)), len(columns)

    separator = max(NO_SEPARATOR + separators, key=fit)
    padded = separator in header and header.count(separator) == header.count(separator + " ")
    return {"delimiter": separator, "skipinitialspace": padded}


def _refuse_if_rows(lines: list[str], separator: str, columns: int) -> None:
    if all(line.count(separator) == columns - 1 for line in lines if line.strip()):
        raise RecordError(
            f"ambiguous quotes: these {len(lines)} lines are one row if quotes enclose a field, and several if quotes"
            " are text; save the table with every field quoted, header included, or as JSON Lines"
        )
