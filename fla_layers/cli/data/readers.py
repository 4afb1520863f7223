"""One reader for a file, whether it lies on disk or on the Hub."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, pairwise, repeat
from typing import Any, BinaryIO

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import records
from fla_layers.cli.data.csv_files import csv_texts
from fla_layers.cli.data.json_files import json_texts
from fla_layers.cli.data.parquet_files import parquet_texts
from fla_layers.cli.data.text_files import check_encoding, decode

Texts = Iterator[tuple[str, bool]]  # and whether each ends a document: records come whole, a text file in parts
# An object that fills the first line, or one with a text field.
JSON_RECORDS = re.compile(r'[\s\[]*\{(?=\s*"[^"\n]+"\s*:)(.*\}[] ]*$|[\s\S]*"text"\s*:\s*")', re.MULTILINE)


def read_file(
    name: str, open_file: Callable[[], BinaryIO], kind: str, encoding: str, column: str | None, **card: Any
) -> Texts:
    """`card` is what a data set's card asks of the format's reader."""
    with open_file() as stored:
        if kind == "Parquet":
            yield from zip(parquet_texts(stored, name, column, **card), repeat(True))
            return
        check_encoding(open_file, name, encoding)
        chunks = decode(stored, name, encoding, records.MAX_RECORD_CHARACTERS + 1 if kind == "CSV" else None)
        if kind != "text":
            yield from zip((json_texts if kind == "JSON" else csv_texts)(chunks, name, column, **card), repeat(True))
            return
        start = ""
        while not start.strip() and (chunk := next(chunks, None)):
            start += chunk
        if JSON_RECORDS.match(start):
            raise CommandError(f"{name} holds JSON records but is named as plain text; name it .jsonl")
        if start.strip():
            yield from ((chunk, not following) for chunk, following in pairwise(chain([start], chunks, [""])))
