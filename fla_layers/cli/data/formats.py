"""Tell a file's format from its name, and its compression from its first bytes."""

import bz2
import gzip
import lzma
import re
import zlib
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, BinaryIO

from fla_layers.cli.console import CommandError

FORMATS = {
    **dict.fromkeys([".txt", ".md"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "JSON"),
    **dict.fromkeys([".csv", ".tsv"], "CSV"),
    **dict.fromkeys([".parquet", ".parq", ".pq"], "Parquet"),
}
# What to do about each kind of file that is not read.
REFUSED = {
    ending: advice
    for endings, advice in {
        ".zip .tar .tgz .7z .rar .br": "unpack it",
        ".xlsx .xlsm .xls .ods": "save it as CSV in UTF-8",
        ".arrow .feather .orc .avro .sqlite .db .h5 .pkl .tfrecord": "export it as Parquet or JSON Lines",
        ".pdf .doc .docx .odt .rtf .epub": "save its text as a text file",
        ".bin .npy .npz .pt .safetensors": "--data takes text, not tokens or weights",
    }.items()
    for ending in endings.split()
}
COMPRESSED = r"\.(gz|gzip|zstd?|bz2|xz|lz4)"
# What follows the format in a.json.gz, a.jsonl.3 and a.csv-00001-of-00008.
PACKAGING = re.compile(rf"({COMPRESSED}|[.-]\d+(-of-\d+)?)+$")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def ending(file: PurePath) -> str:
    return PurePath(PACKAGING.sub("", file.name.lower())).suffix


def format_of(file: PurePath) -> str:
    return FORMATS.get(ending(file), "text")


def require(library: str, purpose: str) -> None:
    module = find_spec(library)
    if module is None or module.origin is None:  # a plain folder named `datasets` counts as a package with no origin
        raise CommandError(f"{purpose} needs {library}; in your clone of fla-layers, run: pip install '.[data]'")


def decompressed(stored: BinaryIO, name: str) -> Any:
    """By content and not by name: browsers unpack a.csv.gz and keep its name, and a.parquet.gzip is plain Parquet."""
    start = stored.read(10)
    stored.seek(0)
    for magic, module in {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ": lzma}.items():
        if re.match(magic, start):
            return module.open(stored)
    for magic, codec in {rb"\(\xb5/\xfd|P\*M\x18": "zstd", rb'\x04"M\x18': "lz4"}.items():
        if re.match(magic, start):
            require("pyarrow", f"reading {name}")
            import pyarrow

            return pyarrow.CompressedInputStream(stored, codec)
    return stored
