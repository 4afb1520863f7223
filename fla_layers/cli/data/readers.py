"""One reader for a file, whether it lies on disk or on the Hub."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import BinaryIO

from fla_layers.cli.data.csv_files import csv_texts
from fla_layers.cli.data.json_files import json_texts
from fla_layers.cli.data.parquet_files import parquet_texts
from fla_layers.cli.data.text_files import document_parts, open_text

Texts = Iterator[tuple[str, bool]]  # and whether each ends a document: records come whole, a text file in parts
Sources = Iterator[tuple[str, Texts]]  # each with its name


def read_file(
    name: str, open_file: Callable[[], BinaryIO], kind: str, encoding: str, column: str, cast_to_text: bool = False
) -> Texts:
    if kind == "parquet":
        yield from zip(parquet_texts(name, open_file, column), repeat(True))
        return
    with open_text(name, open_file, encoding) as text:
        texts = json_texts(text, column, cast_to_text) if kind == "json" else csv_texts(text, column)
        yield from document_parts(text) if kind == "text" else zip(texts, repeat(True))
