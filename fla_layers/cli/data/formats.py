"""Tell a file's format from its name, and open it whether or not it is gzipped."""

import gzip
import re
import zlib
from enum import Enum
from io import BufferedIOBase, BufferedReader
from pathlib import Path


class Format(Enum):
    TEXT = "text"
    JSON = "JSON"
    CSV = "CSV"
    PARQUET = "Parquet"


FORMATS = {
    **dict.fromkeys([".txt", ".md"], Format.TEXT),
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], Format.JSON),
    **dict.fromkeys([".csv", ".tsv"], Format.CSV),
    **dict.fromkeys([".parquet", ".parq", ".pq"], Format.PARQUET),
}
# What to do about each kind of file that is not read.
REFUSED = {
    ending: advice
    for endings, advice in {
        ".zst .zstd .bz2 .xz .lz4 .br": "decompress it, or compress it with gzip instead",
        ".zip .tar .tgz .7z .rar": "unpack it",
        ".xlsx .xlsm .xls .ods": "save it as CSV in UTF-8",
        ".arrow .feather .orc .avro .sqlite .db .h5 .pkl .tfrecord": "export it as Parquet or JSON Lines",
        ".pdf .doc .docx .odt .rtf .epub": "save its text as a text file",
        ".bin .npy .npz .pt .safetensors": "--data takes text, not tokens or weights",
    }.items()
    for ending in endings.split()
}
# What follows the format in a.json.gz, a.jsonl.3 and a.csv-00001-of-00008.
PACKAGING = re.compile(r"(\.gz|\.gzip|[.-]\d+(-of-\d+)?)+$")
GZIP_MAGIC = b"\x1f\x8b"
GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)


def ending(file: Path) -> str:
    return Path(PACKAGING.sub("", file.name.lower())).suffix


def format_of(file: Path) -> Format:
    return FORMATS.get(ending(file), Format.TEXT)


def unzipped(stored: BufferedReader) -> BufferedIOBase:
    """By content and not by name: browsers unpack a.csv.gz and keep its name, and a.parquet.gzip is plain Parquet."""
    return gzip.GzipFile(fileobj=stored) if stored.peek().startswith(GZIP_MAGIC) else stored
