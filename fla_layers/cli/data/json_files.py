"""Read JSON records, one after another or in one array, a record at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

from fla_layers.cli.data import records, text_files
from fla_layers.cli.data.records import RecordError

LAYOUTS = "a JSON file must hold one array of records, or one record after another"
# Where ijson's input is cut. It frees its buffer only when a part ends outside a string.
STRING_END = re.compile(r'("\s*[],}])')


class Fields(dict):
    """An object that also lists its names, since a dict hides a repeated one."""

    def __init__(self, pairs: Sequence[tuple[str, object]] = ()) -> None:
        super().__init__(pairs)
        self.names = [name for name, _ in pairs]

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self.names.append(name)


def json_texts(text: text_files.Text, wanted: str, cast_to_text: bool) -> Iterator[str]:
    in_array, number = text.start.startswith("["), 1
    try:
        for record in _streamed(text, in_array) if in_array else _line_by_line(text):
            yield _text_of(record, wanted, cast_to_text)
            text.record_length, number = 0, number + 1
    except RecordError as error:  # a whole array may be one line
        raise RecordError(f"record {number:,}: {error}" if in_array else error) from None


def _line_by_line(text: text_files.Text) -> Iterator[object]:
    decoder = json.JSONDecoder(object_pairs_hook=Fields)
    for line in filter(str.strip, text.lines()):
        try:
            yield decoder.decode(line)
        except json.JSONDecodeError:  # the records span or share lines, or this one is broken
            yield from _streamed(text, in_array=False, start=line)


def _streamed(text: text_files.Text, in_array: bool, start: str = "") -> Iterator[object]:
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
        raise RecordError(f"not valid JSON ({error!s:.80}); {LAYOUTS}, with no NaN or trailing comma") from None
    finally:
        with suppress(ijson.JSONError):  # left to the collector, an abandoned parser would print this
            parser.close()


def _text_of(record: object, wanted: str, cast_to_text: bool) -> str:
    if isinstance(record, str):
        return records.checked_text(record, "the record")
    if not isinstance(record, Fields):
        raise RecordError(f"a record must be an object or a string; {LAYOUTS}")
    try:
        value = record[column := records.choose_column(record.names, wanted)]
        return records.checked_text(str(value) if cast_to_text and type(value) in (int, float) else value, column)
    except RecordError as error:
        nested = any(isinstance(each, list | dict) for each in record.values())  # as pandas writes by default
        raise RecordError(f"{error}; {LAYOUTS}, not nested in an object" if nested else error) from None
