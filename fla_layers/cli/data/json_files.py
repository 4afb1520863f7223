"""Read JSON Lines or one JSON array, whichever the file holds, a record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import records
from fla_layers.cli.data.records import RecordError

# Joining files with `cat` leaves their byte-order marks between records.
NOT_SPACE = re.compile(r"[^\s\ufeff]")
# The decoder blames the start of a token, so one that a chunk cuts fails this near the end: \ud83e\udd8a is longest.
LONGEST_TOKEN = 12
LAYOUTS = "a JSON file must hold one array of records, or one record after another"


def json_texts(chunks: Iterator[str], file: Path, wanted: str | None) -> Iterator[str]:
    scanner = _Scanner(chunks)
    column = None
    try:
        for record in scanner.records():
            if isinstance(record, str):
                yield records.checked_text(record, "the record")
                continue
            if not isinstance(record, tuple):
                raise RecordError(f"a record must be an object or a string; {LAYOUTS}")
            names = [name for name, _ in record]
            if column is None:
                column = _first_column(record, wanted)
            if (count := names.count(column)) != 1:
                fault = "a repeated" if count else "no"
                raise RecordError(f"{fault} field {column!r} among {records.listed(names)}")
            value = record[names.index(column)][1]
            if isinstance(value, tuple):
                raise RecordError(f"{column!r} holds an object, not text; {LAYOUTS}")
            yield records.checked_text(value, column)
    except RecordError as error:
        raise CommandError(f"{file}, line {scanner.line()}: {error}") from None


def _first_column(record: tuple[tuple[str, object], ...], wanted: str | None) -> str:
    fields = dict(record)
    if not records.matching_columns(list(fields), wanted) and records.CHAT_COLUMNS.isdisjoint(fields):
        for name, value in record:
            first = value[0] if isinstance(value, list) and value else None
            if isinstance(first, tuple) and records.matching_columns(list(dict(first)), wanted):
                raise RecordError(f"the records are nested in {name!r}; {LAYOUTS}")
    return records.choose_column(list(fields), wanted)


class _Scanner:
    """A window on the text that holds at least the current record. Objects come as tuples of (name, value)."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        # Pairs keep a repeated field in sight, and floats take numbers of any length.
        self._decode = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float).raw_decode
        self._window = ""
        self._position = 0
        self._first_line = 1

    def records(self) -> Iterator[object]:
        if self._peek() != "[":
            while self._peek():
                record, end = self._value()
                yield record
                self._position = end
            return
        self._position += 1
        while (mark := self._peek()) != "]":
            if not mark:
                raise RecordError("the file ends before its array is closed")
            record, end = self._value()
            yield record
            self._position = end
            if (mark := self._peek()) == ",":
                self._position += 1
            elif mark not in ("]", ""):
                raise RecordError(f"not valid JSON: expected ',' or ']' after a record, found {mark!r}")
        self._position += 1
        if self._peek():
            raise RecordError(f"more follows the end of the array; {LAYOUTS}")

    def line(self, position: int | None = None) -> int:
        """The line of that place in the window, or else of the current record's start."""
        return self._first_line + self._window.count("\n", 0, self._position if position is None else position)

    def _peek(self) -> str:
        """Move to the next character that is not space, and return it; at the end, an empty string."""
        while not (match := NOT_SPACE.search(self._window, self._position)):
            self._position = len(self._window)
            if not self._extend():
                return ""
        self._position = match.start()
        return match.group()

    def _value(self) -> tuple[object, int]:
        while True:
            try:
                record, end = self._decode(self._window, self._position)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos >= len(self._window) - LONGEST_TOKEN
                if cut and len(self._window) - self._position > records.MAX_RECORD_CHARACTERS:
                    raise records.too_long(f"; {LAYOUTS}") from None
                if cut and self._extend():
                    continue
                raise self._invalid(error) from None
            except RecursionError:
                raise RecordError("the record is nested too deeply") from None
            if end - self._position > records.MAX_RECORD_CHARACTERS:
                raise records.too_long()
            return record, end

    def _extend(self) -> bool:
        """Drop what has been read and double the rest, so that a long record is decoded only a few times."""
        parts = [self._window[self._position :]]
        missing = min(len(parts[0]), records.MAX_RECORD_CHARACTERS - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) < 0:
                break
        if len(parts) == 1:
            return False
        self._first_line, self._window, self._position = self.line(), "".join(parts), 0
        return True

    def _invalid(self, error: json.JSONDecodeError) -> RecordError:
        reason = re.sub("( starting)? at$", "", error.msg)
        if self._window.startswith("\n", error.pos):
            reason = "a string is not closed, or holds a raw line break"
        line = self.line(error.pos)
        place = "" if line == self.line() else f" on line {line}"
        excerpt = self._window[error.pos : error.pos + 20].partition("\n")[0]
        return RecordError(f"not valid JSON: {reason}{place}" + (f", at {excerpt!r}" if excerpt else ""))
