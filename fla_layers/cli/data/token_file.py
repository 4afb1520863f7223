"""A corpus as one row of ids on disk, with a separator before, between and after its documents."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fla_layers.cli.console import CommandError

if TYPE_CHECKING:
    from fla_layers.cli.data.tokenizing import Tokens

SEPARATOR = -1


@dataclass(frozen=True)
class TokenFile:
    """Each id is stored plus one, so that the separator is zero in any unsigned type."""

    path: Path
    count: int
    dtype: str
    sha256: str

    def is_on_disk(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.count * np.dtype(self.dtype).itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        # Not mapped: pages of a mapping count as the process's memory, and a lost file would be a bus error.
        stored = np.fromfile(self.path, self.dtype, stop - start, offset=start * np.dtype(self.dtype).itemsize)
        if len(stored) != stop - start:
            raise CommandError(f"{self.path} was cut short during the run")
        return stored.astype(np.int64) - 1


def write_token_file(path: Path, tokens: Iterable["Tokens"], vocab_size: int, limit: int | None = None) -> TokenFile:
    """Stops reading after `limit` ids, separators included."""
    dtype = "<u2" if vocab_size < 2**16 else "<u4"
    count, digest = 0, hashlib.sha256()
    with path.open("wb") as file:
        for ids in _with_separators(tokens):
            stored = (ids[: None if limit is None else limit - count] + 1).astype(dtype)
            file.write(stored.data)
            digest.update(stored.data)
            if (count := count + len(stored)) == limit:
                break
        file.flush()
        os.fsync(file.fileno())
    return TokenFile(path, count, dtype, digest.hexdigest())


def _with_separators(tokens: Iterable["Tokens"]) -> Iterator[np.ndarray]:
    separator = np.array([SEPARATOR])
    yield separator
    for part in tokens:
        yield part.ids
        if part.ends_document:
            yield separator
