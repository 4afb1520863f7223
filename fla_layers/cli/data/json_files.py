"""Read JSON records, one after another or in one array, a record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import records
from fla_layers.cli.data.records import RecordError

# Joining files with `cat` leaves their byte-order marks between records.
BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*([\[,]?)[\s\ufeff]*(\]?)[\s\ufeff]*")
LAYOUTS = "a JSON file must hold one array of records, or one record after another"


def json_texts(chunks: Iterator[str], name: str, wanted: str | None, cast_to_text: bool = False) -> Iterator[str]:
    # Pairs keep a repeated field in sight, and floats take numbers of any length.
    number = str if cast_to_text else float
    decode = json.JSONDecoder(object_pairs_hook=tuple, parse_int=number, parse_float=number).raw_decode
    text, end, first_line = "", 0, 1
    separator = None  # a comma in an array, and else nothing; the first record tells
    try:
        while between := BETWEEN_RECORDS.match(text, end):
            start, marks = between.end(), between[1] + between[2]
            try:
                record, end = decode(text, start)
            except json.JSONDecodeError as error:
                # No token spans lines, so only a fault on the last line may come of a chunk's end.
                if text.find("\n", error.pos) < 0:
                    if len(text) - start > records.MAX_RECORD_CHARACTERS:
                        raise records.too_long(f", or is not valid JSON; {LAYOUTS}") from None
                    if more := "".join(islice(chunks, 1 + (len(text) - end) // 2**16)):
                        text, end, first_line = text[end:] + more, 0, first_line + text.count("\n", 0, end)
                        continue
                if start < len(text):
                    raise _invalid(error, first_line) from None
                if marks in (("", "[]") if separator is None else ("]", ",]") if separator else ("",)):
                    return
                raise RecordError(
                    "the file ends before its array is closed" if separator else f"a stray {marks!r}"
                ) from None
            if marks not in (("", "[") if separator is None else (separator,)):
                fault = "more follows the end of the array" if "]" in marks else "not valid JSON: a comma is amiss"
                raise RecordError(f"{fault}; {LAYOUTS}")
            if end - start > records.MAX_RECORD_CHARACTERS:
                raise records.too_long()
            separator = "," if marks else ""
            yield _text_of(record, wanted)
    except (RecordError, RecursionError) as error:
        line = first_line + text.count("\n", 0, start)
        cause = error if isinstance(error, RecordError) else "the record is nested too deeply"
        raise CommandError(f"{name}, line {line}: {cause}") from None


def _invalid(error: json.JSONDecodeError, first_line: int) -> RecordError:
    excerpt = error.doc[error.pos : error.pos + 20]
    reason = "a string is not closed" if excerpt.startswith("\n") else re.sub("( starting)? at$", "", error.msg)
    return RecordError(f"not valid JSON: {reason} on line {first_line + error.lineno - 1}, at {excerpt!r}")


def _text_of(record: object, wanted: str | None) -> str:
    if isinstance(record, str):
        return records.checked_text(record, "the record")
    if not isinstance(record, tuple):
        raise RecordError(f"a record must be an object or a string; {LAYOUTS}")
    names = [name for name, _ in record]
    if not records.matching_columns(names, wanted) and records.CHAT_COLUMNS.isdisjoint(names):
        for name, value in record:
            first = value[0] if isinstance(value, list) and value else None
            if isinstance(first, tuple) and records.matching_columns(list(dict(first)), wanted):
                raise RecordError(f"the records are nested in {name!r}; {LAYOUTS}")
    column, value = record[names.index(records.choose_column(names, wanted))]
    if isinstance(value, tuple):
        raise RecordError(f"{column!r} holds an object, not text; {LAYOUTS}")
    return records.checked_text(value, column)
