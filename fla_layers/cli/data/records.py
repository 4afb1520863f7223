"""What every format of records shares: which column holds the text, and what counts as text."""

from collections.abc import Sequence

MAX_RECORD_CHARACTERS = 50_000_000
DEFAULT_COLUMN = "text"
CHAT_COLUMNS = {"messages", "conversation", "conversations"}
CHAT_ADVICE = "chat records must first be rendered into one text field, as a tokenizer's apply_chat_template does"
VALUE_KINDS = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


class RecordError(Exception):
    """A fault in one record. The reader, which knows the place, turns it into a CommandError."""


def too_long(advice: str = "; a text file may be of any length") -> RecordError:
    return RecordError(f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters{advice}")


def matching_columns(columns: Sequence[str], wanted: str | None) -> list[str]:
    """The columns of exactly that name, or failing that, of that name in any case and with spaces around it."""
    name = DEFAULT_COLUMN if wanted is None else wanted
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if column.strip().casefold() == name.strip().casefold()]


def choose_column(columns: Sequence[str], wanted: str | None) -> str:
    matches = matching_columns(columns, wanted)
    if len(matches) == 1:
        return matches[0]
    if matches:
        advice = "rename one" if len(set(matches)) == 1 else "pass the exact name to --text-column"
        raise RecordError(f"several columns that could be the text, {listed(matches)}; {advice}")
    advice = CHAT_ADVICE if CHAT_COLUMNS.intersection(columns) else "name the one with the text in --text-column"
    raise RecordError(f"no column {DEFAULT_COLUMN if wanted is None else wanted!r} among {listed(columns)}; {advice}")


def listed(names: Sequence[str]) -> str:
    shown = [repr(name if len(name) <= 40 else name[:40] + "...") for name in names[:20]]
    return f"[{', '.join(shown)}{', ...' if names[20:] else ''}]"


def checked_text(value: object, column: str) -> str:
    """The value as text. A null is blank: it is how tables write an empty cell."""
    if value is None:
        return ""
    if not isinstance(value, str):
        kind = VALUE_KINDS.get(type(value), f"a value of type {type(value).__name__}")
        raise RecordError(f"{column!r} holds {kind}, not text" + (f"; {CHAT_ADVICE}" if column in CHAT_COLUMNS else ""))
    if len(value) > MAX_RECORD_CHARACTERS:
        raise too_long()
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise RecordError(f"the text holds {value[error.start]!r}, half of a surrogate pair") from None
    return value
