"""Cut a token file into a training and a held-out part, those into windows, and pack windows into batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch.utils.data import Dataset

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.token_file import SEPARATOR, TokenFile

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 500_000
MIN_TOKENS = 40
IGNORED = -100


@dataclass(frozen=True)
class Windows:
    """Predicts the `tokens` ids after place `start`, each once. A window begins with the last id of the one before."""

    file: TokenFile
    start: int
    tokens: int
    length: int

    def __len__(self) -> int:
        return -(-self.tokens // self.length)

    def read(self, index: int) -> np.ndarray:
        """Up to `length + 1` ids. Past the last window there are blank ones, which fill a batch and predict nothing."""
        if index >= len(self):
            return np.empty(0, np.int64)
        first = index * self.length
        return self.file.read(self.start + first, self.start + min(first + self.length, self.tokens) + 1)


def split_into_windows(file: TokenFile, length: int) -> tuple[Windows, Windows]:
    """Training and held-out windows. No token is predicted in both."""
    tokens = file.count - 1
    if tokens < MIN_TOKENS:
        raise CommandError(f"the data has {tokens} tokens; training and holding some out takes {MIN_TOKENS}")
    held_out = min(int(tokens * HELD_OUT_SHARE), MAX_HELD_OUT_TOKENS)
    training = tokens - held_out
    return Windows(file, 0, training, min(length, training)), Windows(file, training, held_out, min(length, held_out))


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
        return min(self.per_step * self.windows.length, self.windows.tokens)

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
    """A separator is read as `start_token` and predicted as `end_token`, and the model starts afresh at each one."""

    start_token: int
    end_token: int

    def __call__(self, windows: Sequence[np.ndarray]) -> dict[str, torch.Tensor]:
        shape = len(windows), max(*map(len, windows), 2) - 1
        # No token looks ahead, so padding on the right needs no mask.
        inputs, targets = np.full(shape, self.start_token), np.full(shape, IGNORED)
        for row, window in enumerate(windows):
            inputs[row, : len(window[1:])], targets[row, : len(window[1:])] = window[:-1], window[1:]
        starts = inputs == SEPARATOR
        inputs[starts], targets[targets == SEPARATOR] = self.start_token, self.end_token

        # The model goes by shift_labels, but the Trainer counts them only if there are labels too.
        batch: dict[str, np.ndarray] = {"input_ids": inputs, "labels": targets, "shift_labels": targets}
        if starts[:, 1:].any():
            starts[:, 0] = True
            batch["cu_seqlens"] = np.append(np.flatnonzero(starts), starts.size)
        return {name: torch.from_numpy(values) for name, values in batch.items()}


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
