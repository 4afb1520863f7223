"""Read the texts and records in a file, a few at a time, whether it lies on disk or on the Hub."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, repeat
from typing import Any, BinaryIO

from fla_layers.cli.data import formats, text_files
from fla_layers.cli.data.formats import RecordError
from fla_layers.cli.data.records import Record, choose_columns, read_record
from fla_layers.cli.data.text_files import Text, document_parts, open_text

Contents = Iterator[tuple[str | Record, bool]]  # and whether each ends a document: only a text file comes in parts
Sources = Iterator[tuple[str, Contents]]  # each with its name

SEPARATORS = ",\t;|"
# A table of one column has no separator, and its commas are text. Decoded text never holds this character.
NO_SEPARATOR = "\udfff"
PRINTED_MESSAGES = re.compile(r"""\[\{\s*["'](role|content)["']\s*:""")  # what pandas makes of a list in a cell

JSON_LAYOUTS = "a JSON file must hold one array of records, or one record after another"
# Where ijson's input is cut. It frees its buffer only when a part ends outside a string.
STRING_END = re.compile(r'("\s*[],}])')

# For Parquet.
BUFFER_BYTES = 2**20
MAX_BATCH_ROWS = 256


def read_file(
    name: str,
    open_file: Callable[[], BinaryIO],
    kind: str,
    encoding: str,
    column: str | None,
    cast_to_text: bool = False,
) -> Contents:
    """`column` is the value of --text-column."""
    if kind == "parquet":
        yield from zip(parquet_records(name, open_file, column), repeat(True))
        return
    with open_text(name, open_file, encoding) as text:
        records = _json_records(text, column, cast_to_text) if kind == "json" else _csv_records(text, column)
        yield from document_parts(text) if kind == "text" else zip(records, repeat(True))


def _csv_records(text: Text, wanted: str | None) -> Iterator[str | Record]:
    """The rows of a table, whichever separator it has."""
    csv.field_size_limit(2**31 - 1)  # our own limit is on the row
    lines = text.lines()
    for first in lines:
        if first.lower().removeprefix("sep=").strip(SEPARATORS + ' "\n'):  # neither blank nor Excel's sep=;
            break
        text.record_length = 0
    else:
        return
    rows = csv.reader(chain([first], lines), strict=True, **_csv_dialect(first, wanted))
    separator = rows.dialect.delimiter
    # Such tables are often written with no quoting at all, and then a quote is text.
    may_be_unquoted = separator in "\t|" and '"' not in first
    try:
        header = next(rows)
        if not any(_csv_kinds(header, wanted)):
            advice = "pass --text-column, or remove a title line; CSV holds text, or 'prompt' and 'completion'"
            raise RecordError(f"no column {'text' if wanted is None else wanted!r} among {header!s:.400}; {advice}")
        columns = choose_columns(header, wanted)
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
                cells = dict(zip(header, row, strict=True))
                if "prompt" in columns and PRINTED_MESSAGES.match(cells[columns["prompt"]]):
                    raise RecordError("'prompt' holds a list of messages, which CSV makes text; save it as JSON Lines")
                yield read_record(cells, columns, text.place)
            text.record_length = 0
    except csv.Error:
        advice = 'a field that starts with " must end with one, and write one inside as ""'
        raise RecordError(f"a stray quote, or a quote is never closed; {advice}") from None


def _csv_kinds(header: list[str], wanted: str | None) -> tuple[bool, bool]:
    """Whether the table has text, and whether it has prompts with completions."""
    has_pairs = wanted is None and all(formats.matching_columns(header, name) for name in ("prompt", "completion"))
    return bool(formats.matching_columns(header, "text" if wanted is None else wanted)), has_pairs


def _csv_dialect(header: str, wanted: str | None) -> dict[str, Any]:
    """The separator under which the header has the columns to read, and among those the one that gives most."""

    def fit(separator: str) -> tuple[bool, bool, int]:
        columns = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
        has_text, has_pairs = _csv_kinds(columns, wanted)
        return has_text, has_text or has_pairs, len(columns)

    separator = max(NO_SEPARATOR + SEPARATORS, key=fit)
    padded = separator in header and header.count(separator) == header.count(separator + " ")
    return {"delimiter": separator, "skipinitialspace": padded}


def _could_be_several(row: list[str], separator: str) -> bool:
    lines = [line for line in separator.join(row).split("\n") if line.strip(" ")]
    return len(lines) > 1 and all(line.count(separator) == len(row) - 1 for line in lines)


class Fields(dict):
    """An object that also lists its names, since a dict hides a repeated one."""

    def __init__(self, pairs: Sequence[tuple[str, object]] = ()) -> None:
        super().__init__(pairs)
        self.names = [name for name, _ in pairs]

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self.names.append(name)


def _json_records(text: Text, wanted: str | None, cast_to_text: bool) -> Iterator[str | Record]:
    in_array, number = text.start.startswith("["), 1
    try:
        for record in _json_streamed(text, in_array) if in_array else _json_lines(text):
            place = f"{text.place}: record {number:,}" if in_array else text.place
            yield _json_record(record, wanted, cast_to_text, place)
            text.record_length, number = 0, number + 1
    except RecordError as error:  # a whole array may be one line
        raise RecordError(f"record {number:,}: {error}" if in_array else error) from None


def _json_lines(text: Text) -> Iterator[object]:
    decoder = json.JSONDecoder(object_pairs_hook=Fields)
    for line in filter(str.strip, text.lines()):
        try:
            yield decoder.decode(line)
        except json.JSONDecodeError:  # the records span or share lines, or this one is broken
            yield from _json_streamed(text, in_array=False, start=line)


def _json_streamed(text: Text, in_array: bool, start: str = "") -> Iterator[object]:
    import ijson

    found = ijson.sendable_list()
    backend = ijson.get_backend("python")  # the one in C turns half a surrogate pair into "?"
    parser = backend.items_coro(found, "item" if in_array else "", multiple_values=not in_array, map_type=Fields)
    try:
        for line in chain([start], text.lines(text_files.CHUNK_CHARACTERS)):
            for part in filter(None, STRING_END.split(line)):
                parser.send(part.encode())
                yield from found
                found.clear()
        parser.close()
        yield from found
    except (ijson.JSONError, json.JSONDecodeError) as error:
        yield from found
        raise RecordError(f"not valid JSON ({error!s:.80}); {JSON_LAYOUTS}, with no NaN or trailing comma") from None
    finally:
        with suppress(ijson.JSONError):  # left to the collector, an abandoned parser would print this
            parser.close()


def _json_record(record: object, wanted: str | None, cast_to_text: bool, place: str) -> str | Record:
    if isinstance(record, str):
        return formats.checked_text(record, "the record")
    if not isinstance(record, Fields):
        raise RecordError(f"a record must be an object or a string; {JSON_LAYOUTS}")
    try:
        columns = choose_columns(record.names, wanted)
        if "text" in columns:
            value = record[column := columns["text"]]
            return formats.checked_text(str(value) if cast_to_text and type(value) in (int, float) else value, column)
    except RecordError as error:
        nested = any(isinstance(each, list | dict) for each in record.values())  # as pandas writes by default
        raise RecordError(f"{error}; {JSON_LAYOUTS}, not nested in an object" if nested else error) from None
    return read_record(record, columns, place)


def parquet_records(
    name: str, open_file: Callable[[], BinaryIO], wanted: str | None, filters: Any = None, cast_to_text: bool = False
) -> Iterator[str | Record]:
    formats.require("pyarrow", f"reading {name}")
    from pyarrow import parquet

    row = 1
    with formats.faults_at(lambda: f"{name}, row {row}"), open_file() as stored, ExitStack() as stack:
        # pandas' a.parquet.gz is a plain file with gzip inside.
        if formats.compression_of(name) and stored.read(4) != b"PAR1":
            stored.seek(0)
            content, stored = formats.unpacked(stored, name), stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content, stored)  # Parquet is read from its end
        # By default a whole row group is loaded, by threads that abort the process if it exits before they are done.
        table = parquet.ParquetFile(stored, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        columns = choose_columns(table.schema_arrow.names, wanted)
        names = list(columns.values())
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            rows = min(MAX_BATCH_ROWS, 1 + BUFFER_BYTES * group.num_rows // max(group.total_byte_size, 1))
            for batch in table.iter_batches(rows, [index], None if filters else names, use_threads=False):
                kept = batch.filter(parquet.filters_to_expression(filters)) if filters else batch
                arrays = [kept[each].cast("large_string") if cast_to_text else kept[each] for each in names]
                for cells in zip(*arrays, strict=True):
                    values = {
                        each: _from_arrow(cell.as_py(), cell.type) for each, cell in zip(names, cells, strict=True)
                    }
                    yield read_record(values, columns, f"{name}, row {row}")
                    row += 1


def _from_arrow(value: Any, kind: Any) -> Any:
    """The value as JSON had it. Arrow gives each object the fields of all, as nulls, or else keeps it as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _from_arrow(each, kind.field(name).type) for name, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(kind, "value_type") and not str(kind.value_type).startswith(("int", "uint")):
        return [_from_arrow(each, kind.value_type) for each in value]
    return value
