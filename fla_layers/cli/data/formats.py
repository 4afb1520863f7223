"""A file's format and compression, and what all formats share: the text column, what counts as text, and errors."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, BinaryIO

from fla_layers.cli.console import CommandError

FORMATS = {
    **dict.fromkeys([".txt", ".md"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
}
REFUSED = {
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".br", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub"),
    *(".xlsx", ".xlsm", ".xls", ".ods", ".arrow", ".feather", ".orc", ".avro", ".sqlite", ".db", ".h5", ".pkl"),
    *(".tfrecord", ".bin", ".npy", ".npz", ".pt", ".safetensors"),
}
# What follows the format in a.json.gz, a.jsonl.3 and a.csv-00001-of-00008.
PACKAGING = re.compile(r"(?:\.(?P<compression>gz|gzip|bz2|xz|zstd?|lz4)|[.-]\d+(-of-\d+)?)+$")
OPENERS: dict[str, Any] = {"gz": gzip.open, "gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
MAX_RECORD_CHARACTERS = 50_000_000
CHAT_COLUMNS = {"messages", "conversation", "conversations"}
CHAT_ADVICE = "a chat is read from 'messages', each with 'role' and 'content', without --text-column"
COLUMN_ADVICE = (
    "name the one with the text in --text-column, or without that flag"
    " give 'input_ids', 'messages', or 'prompt' and 'completion'"
)


def ending(name: str | PurePath) -> str:
    return PurePath(PACKAGING.sub("", PurePath(name).name.lower())).suffix


def format_of(name: str | PurePath) -> str:
    return FORMATS.get(ending(name), "text")


def compression_of(name: str) -> str | None:
    packaging = PACKAGING.search(name.lower())
    return packaging["compression"] if packaging else None


def unpacked(stored: BinaryIO, name: str) -> Any:
    if not (compression := compression_of(name)):
        return stored
    if compression in OPENERS:
        return OPENERS[compression](stored)
    # Not `zstandard`, which fsspec would use: it reads a file that is cut short without complaint.
    require("pyarrow", f"reading {name}")
    import pyarrow

    return pyarrow.CompressedInputStream(stored, "lz4" if compression == "lz4" else "zstd")


def require(library: str, purpose: str, extra: str = "data") -> None:
    module = find_spec(library)
    if module is None or module.origin is None:  # a plain folder named `datasets` counts as a package with no origin
        raise CommandError(f"{purpose} needs {library}; in your clone of fla-layers, run: pip install '.[{extra}]'")


class RecordError(Exception):
    """A fault whose place `faults_at` adds."""


@contextmanager
def faults_at(place: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (CommandError, MemoryError):
        raise
    except RecordError as error:
        raise CommandError(f"{place()}: {error}") from None
    except Exception as error:  # codecs, parsers and the network share no narrower type
        advice = "the file may be cut short, damaged, or not what its name or --encoding says"
        raise CommandError(f"{place()} or soon after: cannot be read ({error}); {advice}") from error


def matching_columns(columns: Sequence[str], wanted: str) -> list[str]:
    """The columns of exactly that name, or failing that, of that name in any case and with spaces around it."""
    exact = [column for column in columns if column == wanted]
    return exact or [column for column in columns if column.strip().casefold() == wanted.strip().casefold()]


def choose_column(columns: Sequence[str], wanted: str) -> str:
    matches = matching_columns(columns, wanted)
    if len(matches) > 1:
        raise RecordError(f"several columns that could be the text, {matches}; pass the exact name, or rename one")
    if not matches:
        advice = CHAT_ADVICE if CHAT_COLUMNS.intersection(columns) else COLUMN_ADVICE
        raise RecordError(f"no column {wanted!r} among {list(columns)!s:.400}; {advice}")
    return matches[0]


def check_length(characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise RecordError(f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters, or never ends")


def checked_text(value: object, column: str) -> str:
    if value is None:  # how tables write an empty cell
        return ""
    if not isinstance(value, str):
        advice = f"; {CHAT_ADVICE}" if column in CHAT_COLUMNS else ""
        raise RecordError(f"{column!r} holds {value!r:.40}, not text{advice}")
    check_length(len(value))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RecordError(f"the text holds {value[error.start]!r}, half of a surrogate pair") from None
    return value
