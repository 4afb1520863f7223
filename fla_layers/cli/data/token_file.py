"""A corpus as one row of ids on disk, with a separator before, between and after its documents.

In a file of records, each id comes with its label. Where sequences cannot start just anywhere, an index of their starts
follows the ids.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fla_layers.cli.checksums import checksums
from fla_layers.cli.console import CommandError

if TYPE_CHECKING:
    from fla_layers.cli.data.examples import Example
    from fla_layers.cli.data.tokenizing import Tokens

SEPARATOR = -1
UNSCORED = -1  # as a label
PLACE = np.dtype("<i8")
BLOCK = 2**18  # ids or places


@dataclass(frozen=True)
class TokenFile:
    """Each id is stored plus one, so that the separator is zero in any unsigned type."""

    path: Path
    count: int
    dtype: str
    sha256: str = ""  # once it is `completed`
    records: int = 0  # none in a file of text
    scored: int = 0  # how many labels the records have
    sequences: int = 0  # in the index
    length: int = 0  # the most tokens in one of those
    packs: bool = True  # whether a sequence may hold several documents or records

    def is_on_disk(self) -> bool:
        size = self.count * self._entry.itemsize + self.sequences * PLACE.itemsize
        return self.path.is_file() and self.path.stat().st_size == size

    def read(self, start: int, stop: int) -> np.ndarray:
        """Ids, or from a file of records, rows of an id and its label."""
        return self._read(self._entry, stop - start, start * self._entry.itemsize).astype(np.int64) - 1

    def sequence_start(self, number: int) -> int:
        """The place of the first id that a sequence reads. Past the last sequence, where that one ends."""
        if number == self.sequences:
            return self.count - 1
        return int(self._read(PLACE, 1, self.count * self._entry.itemsize + number * PLACE.itemsize)[0])

    @property
    def _entry(self) -> np.dtype:
        return np.dtype((self.dtype, (2,) if self.records else ()))

    def _read(self, entry: np.dtype, count: int, offset: int) -> np.ndarray:
        # Not mapped: pages of a mapping count as the process's memory, and a lost file would be a bus error.
        stored = np.fromfile(self.path, entry, count, offset=offset)
        if len(stored) != count:
            raise CommandError(f"{self.path} was cut short during the run")
        return stored


def write_token_file(path: Path, tokens: Iterable["Tokens"], vocab_size: int, limit: int | None = None) -> TokenFile:
    """Stops reading after `limit` ids, separators included."""
    dtype, count = _dtype(vocab_size), 0
    with path.open("wb") as file:
        for ids in _with_separators(tokens):
            stored = (ids[: None if limit is None else limit - count] + 1).astype(dtype)
            file.write(stored.data)
            if (count := count + len(stored)) == limit:
                break
    return TokenFile(path, count, dtype)


def write_record_file(path: Path, examples: Iterable["Example"], vocab_size: int, limit: int | None) -> TokenFile:
    """Stops after the record that reaches `limit` ids, separators included."""
    dtype, count, records, scored = _dtype(vocab_size), 1, 0, 0
    separator = np.zeros(2, dtype).tobytes()
    with path.open("wb") as file:
        file.write(separator)
        for example in examples:
            rows = np.stack([example.ids, example.labels.clip(min=UNSCORED)], axis=1)
            file.write((rows + 1).astype(dtype).tobytes() + separator)
            count, records, scored = count + len(rows) + 1, records + 1, scored + int((rows[:, 1] != UNSCORED).sum())
            if limit is not None and count >= limit:
                break
    return TokenFile(path, count, dtype, records=records, scored=scored)


def add_index(file: TokenFile, length: int, packs: bool) -> TokenFile:
    """Records, which must fit `length`, stay whole. With `packs`, neighbours share a sequence while they fit."""
    starts, sequences = _record_starts(file, length, packs) if file.records else _document_starts(file, length), 0
    with file.path.open("ab") as opened:
        while block := list(islice(starts, BLOCK)):
            opened.write(np.array(block, PLACE).data)
            sequences += len(block)
    return replace(file, sequences=sequences, length=length, packs=packs)


def completed(file: TokenFile) -> TokenFile:
    """Safely on disk, and with its checksum."""
    with file.path.open("r+b") as opened:
        os.fsync(opened.fileno())
    return replace(file, sha256=checksums([file.path])[file.path])


def _record_starts(file: TokenFile, length: int, packs: bool) -> Iterator[int]:
    room = 0
    for start, stop in pairwise(_separators(file)):
        tokens = stop - start - 2  # the last id is predicted and not read
        if tokens > room or not packs:
            yield start
            room = length
        room -= tokens


def _document_starts(file: TokenFile, length: int) -> Iterator[int]:
    for start, stop in pairwise(chain(_separators(file), [file.count - 1])):  # a limit may have cut the last one
        yield from range(start, stop, length)


def _separators(file: TokenFile) -> Iterator[int]:
    for start in range(0, file.count, BLOCK):
        stored = file.read(start, min(start + BLOCK, file.count))
        yield from (start + np.flatnonzero((stored[:, 0] if file.records else stored) == SEPARATOR)).tolist()


def _dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size < 2**16 else "<u4"


def _with_separators(tokens: Iterable["Tokens"]) -> Iterator[np.ndarray]:
    separator = np.array([SEPARATOR])
    yield separator
    for part in tokens:
        yield part.ids
        if part.ends_document:
            yield separator
