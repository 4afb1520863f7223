"""Read the text column of a table, whichever separator it has."""

import csv
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fla_layers.cli.data import records
from fla_layers.cli.data.records import RecordError
from fla_layers.cli.data.text_files import Text

SEPARATORS = ",\t;|"
# A table of one column has no separator, and its commas are text. Decoded text never holds this character.
NO_SEPARATOR = "\udfff"


def csv_texts(text: Text, wanted: str) -> Iterator[str]:
    csv.field_size_limit(2**31 - 1)  # our own limit is on the row
    lines = text.lines()
    for first in lines:
        if first.lower().removeprefix("sep=").strip(SEPARATORS + ' "\n'):  # neither blank nor Excel's sep=;
            break
        text.record_length = 0
    else:
        return
    rows = csv.reader(chain([first], lines), strict=True, **_dialect(first, wanted))
    separator = rows.dialect.delimiter
    # Such tables are often written with no quoting at all, and then a quote is text.
    may_be_unquoted = separator in "\t|" and '"' not in first
    try:
        header = next(rows)
        if not records.matching_columns(header, wanted):
            raise RecordError(f"no column {wanted!r} among {header!s:.400}; pass --text-column, or remove a title line")
        index = header.index(records.choose_column(header, wanted))
        text.record_length = 0
        for row in rows:
            if may_be_unquoted and _could_be_several(row, separator):
                advice = "save the table with every field quoted, header included, or as JSON Lines"
                raise RecordError(f"ambiguous quotes, which join lines that could be rows; {advice}")
            if len(row) != len(header) and "".join(row).strip():
                advice = f"text that holds {separator!r} or a line break needs quotes"
                raise RecordError(f"the header has {len(header)} fields and this row {len(row)}; {advice}")
            # Files joined with `cat` repeat their header. With one column, there is no telling that from text.
            if row != header and sorted(row) == sorted(header):
                raise RecordError("the header comes again with its columns in another order; keep the tables apart")
            if len(row) == len(header) and (row != header or len(row) == 1):
                yield row[index]
            text.record_length = 0
    except csv.Error:
        advice = 'a field that starts with " must end with one, and write one inside as ""'
        raise RecordError(f"a stray quote, or a quote is never closed; {advice}") from None


def _dialect(header: str, wanted: str) -> dict[str, Any]:
    """The separator under which the header has the text column, and among those the one that gives most columns."""

    def fit(separator: str) -> tuple[bool, int]:
        columns = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
        return bool(records.matching_columns(columns, wanted)), len(columns)

    separator = max(NO_SEPARATOR + SEPARATORS, key=fit)
    padded = separator in header and header.count(separator) == header.count(separator + " ")
    return {"delimiter": separator, "skipinitialspace": padded}


def _could_be_several(row: list[str], separator: str) -> bool:
    lines = [line for line in separator.join(row).split("\n") if line.strip(" ")]
    return len(lines) > 1 and all(line.count(separator) == len(row) - 1 for line in lines)
