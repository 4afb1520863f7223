"""Cut a token file into a training and a held-out part, those into windows, and pack windows into batches."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch.utils.data import Dataset

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.records import IGNORED
from fla_layers.cli.data.token_file import SEPARATOR, UNSCORED, TokenFile

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 500_000
MIN_TOKENS = 40


@dataclass(frozen=True)
class Windows:
    """Predicts the `tokens` ids after place `start`, each once. A window begins with the last id of the one before."""

    file: TokenFile
    start: int
    tokens: int
    length: int

    @property
    def stop(self) -> int:
        """The place of the last id."""
        return self.start + self.tokens

    @property
    def scored(self) -> int:
        """How many of the tokens have a label."""
        return self.tokens

    @property
    def tokens_per_window(self) -> float:
        return self.length

    def __len__(self) -> int:
        return -(-self.tokens // self.length)

    def read(self, index: int) -> np.ndarray:
        """Up to `length + 1` ids. Past the last window there are blank ones, which fill a batch and predict nothing."""
        if index >= len(self):
            return np.empty(0, np.int64)
        first = index * self.length
        return self.file.read(self.start + first, self.start + min(first + self.length, self.tokens) + 1)


@dataclass(frozen=True)
class IndexedWindows(Windows):
    """The `sequences` of the file's index, as far as they lie between the places `start` and `stop`."""

    sequences: range
    records: int
    labels: int

    @property
    def stop(self) -> int:
        return self.start + self.tokens + 2 * self.records

    @property
    def scored(self) -> int:
        return self.labels

    @property
    def tokens_per_window(self) -> float:
        return self.tokens / len(self)

    def __len__(self) -> int:
        return len(self.sequences)

    def read(self, index: int) -> np.ndarray:
        """Records come with their labels, and between separators."""
        if index >= len(self):
            return np.empty(0, np.int64)
        first, last = (self.file.sequence_start(self.sequences[index] + step) for step in (0, 1))
        return self.file.read(max(first, self.start), min(last, self.stop) + 1)


def training_and_held_out(files: Sequence[TokenFile], length: int) -> tuple[Windows, Windows]:
    """From a file for each, or from one for both."""
    if len(files) == 1:
        return split_into_windows(files[0], length)
    return all_windows(files[0], length), all_windows(files[1], length)


def all_windows(file: TokenFile, length: int) -> Windows:
    return _windows(file, length, 0, file.count - 1, file.records, file.scored)


def split_into_windows(file: TokenFile, length: int) -> tuple[Windows, Windows]:
    """Training and held-out windows. No token is predicted in both, and each window has one to score."""
    end = file.count - 1
    if file.records == 1:
        raise CommandError("the data has one record; training and holding some out takes two")
    if not file.records and end < MIN_TOKENS:
        raise CommandError(f"the data has {end} tokens; training and holding some out takes {MIN_TOKENS}")
    split, records, scored = end - min(int(end * HELD_OUT_SHARE), MAX_HELD_OUT_TOKENS), 0, 0
    if file.records:
        split, records, scored = _last_records(file, split)
    training = _windows(file, length, 0, split, file.records - records, file.scored - scored)
    return training, _windows(file, length, split, end, records, scored)


def _last_records(file: TokenFile, place: int) -> tuple[int, int, int]:
    """The records from `place` on, or else the last one: where they start, how many they are, and their labels."""
    first = max(min(place, file.count - file.length - 2), 0)
    ids, labels = file.read(first, file.count).T
    starts = np.flatnonzero(ids[:-1] == SEPARATOR)
    starts = starts[starts >= min(place - first, starts[-1])]
    return first + int(starts[0]), len(starts), int((labels[starts[0] :] != UNSCORED).sum())


def _windows(file: TokenFile, length: int, start: int, stop: int, records: int, scored: int) -> Windows:
    tokens = stop - start - 2 * records  # a record's separator and last id are not read
    if not file.sequences:
        return Windows(file, start, tokens, min(length, tokens))
    if length != file.length:
        raise ValueError(f"length is {length}, expected the {file.length} that {file.path} was written for")
    numbers, key = range(file.sequences), file.sequence_start
    sequences = range(bisect_right(numbers, start, key=key) - 1, bisect_left(numbers, stop, key=key))
    return IndexedWindows(file, start, tokens, min(length, tokens), sequences, records, scored if records else tokens)


@dataclass(frozen=True)
class ShuffledSamples(Dataset):
    """A whole run's windows. What a step gets depends on its number alone, not on the processes or an earlier stop.

    No window comes twice in an epoch. The few that would not fill its last step wait for another epoch.
    """

    windows: Windows
    per_step: int
    steps: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return max(len(self.windows) // self.per_step, 1)

    @property
    def tokens_per_step(self) -> int:
        return min(round(self.per_step * self.windows.tokens_per_window), self.windows.tokens)

    def __len__(self) -> int:
        return self.steps * self.per_step

    def __getitem__(self, index: int) -> np.ndarray:
        epoch, place = divmod(index, self.steps_per_epoch * self.per_step)
        count = len(self.windows)
        return self.windows.read(shuffled(place, count, f"{self.seed} {epoch}") if place < count else place)


@dataclass(frozen=True)
class OrderedSamples(Dataset):
    """Each window once, and blank ones until all processes have as many full batches."""

    windows: Windows
    per_step: int

    def __len__(self) -> int:
        return -(-len(self.windows) // self.per_step) * self.per_step

    def __getitem__(self, index: int) -> np.ndarray:
        return self.windows.read(index)


@dataclass(frozen=True)
class Packer:
    """The model starts afresh at each separator. In text, one is read as `start_token` and predicted as `end_token`."""

    start_token: int
    end_token: int
    width: int = 1  # the least that rows are padded to

    def __call__(self, windows: Sequence[np.ndarray]) -> dict[str, torch.Tensor]:
        rows = [self._of_records(window) if window.ndim == 2 else self._of_text(window) for window in windows]
        shape = len(rows), max(*(row.shape[1] for row in rows), self.width)
        # No token looks ahead, so padding on the right needs no mask.
        inputs, targets = np.full(shape, self.start_token), np.full(shape, IGNORED)
        starts = np.zeros(shape, bool)
        for number, row in enumerate(rows):
            filled = np.s_[number, : row.shape[1]]
            inputs[filled], targets[filled], starts[filled] = row

        # The model goes by shift_labels, but the Trainer counts them only if there are labels too.
        batch: dict[str, np.ndarray] = {"input_ids": inputs, "labels": targets, "shift_labels": targets}
        if starts[:, 1:].any():
            starts[:, 0] = True
            batch["cu_seqlens"] = np.append(np.flatnonzero(starts), starts.size)
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _of_text(self, window: np.ndarray) -> np.ndarray:
        """The inputs, their targets, and whether each starts a document."""
        separators = window == SEPARATOR
        inputs, targets = np.where(separators, self.start_token, window), np.where(separators, self.end_token, window)
        return np.stack([inputs[:-1], targets[1:], separators[:-1]])

    @staticmethod
    def _of_records(window: np.ndarray) -> np.ndarray:
        ids, labels = window.T
        separators = ids == SEPARATOR
        read = np.flatnonzero(~separators[:-1] & ~separators[1:])
        return np.stack([ids[read], np.where(labels == UNSCORED, IGNORED, labels)[read + 1], separators[read - 1]])


ROUNDS = 6


def shuffled(index: int, count: int, seed: str) -> int:
    """The number at place `index` of a permutation of `range(count)`."""
    # A Feistel network permutes a range of an even number of bits. Repeating it leads back below `count`.
    half_bits = max(((count - 1).bit_length() + 1) // 2, 3)
    size = 2**half_bits
    while True:
        left, right = divmod(index, size)
        for turn in range(ROUNDS):
            noise = blake2b(f"{seed} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) % size
        if (index := left * size + right) < count:
            return index
