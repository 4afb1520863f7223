"""Tell a file's format and compression from its name."""

import bz2
import gzip
import lzma
import re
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


def require(library: str, purpose: str) -> None:
    module = find_spec(library)
    if module is None or module.origin is None:  # a plain folder named `datasets` counts as a package with no origin
        raise CommandError(f"{purpose} needs {library}; in your clone of fla-layers, run: pip install '.[data]'")
