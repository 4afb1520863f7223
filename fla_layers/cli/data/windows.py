"""Tokenize documents into one stream, split it, and cut each part into windows."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from fla_layers.cli.console import CommandError, with_progress

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 500_000
MIN_TOKENS = 40  # holds out two: one to read and one to predict
PIECE_CHARACTERS = 50_000  # while it works, a tokenizer takes some hundred bytes for each token


@dataclass(frozen=True)
class Windows(Dataset):
    """Examples of equal length, so that a mean over examples is also the mean over predicted tokens."""

    tokens: torch.Tensor
    starts: Sequence[int]
    length: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = self.starts[index]
        window = self.tokens[start : start + self.length].long()
        return {"input_ids": window, "labels": window}


def tokenize(documents: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """All documents in a row, each followed by the end-of-text token."""
    if tokenizer.eos_token_id is None:
        raise CommandError("the model's tokenizer has no end-of-text token to put between documents")
    pieces = [(text, start) for text in documents for start in range(0, len(text), PIECE_CHARACTERS)]
    tokens = array("i")
    for text, start in with_progress(pieces, "Tokenizing", "piece"):
        end = start + PIECE_CHARACTERS
        tokens.extend(
            tokenizer.encode(text[start:end], add_special_tokens=False, split_special_tokens=True, verbose=False)
        )
        if end >= len(text):
            tokens.append(tokenizer.eos_token_id)
    return torch.frombuffer(tokens, dtype=torch.int32)


def split_into_windows(tokens: torch.Tensor, length: int) -> tuple[Windows, Windows]:
    """Training and held-out windows. The stream is split first, so no token is in both."""
    if len(tokens) < MIN_TOKENS:
        raise CommandError(f"the data has {len(tokens)} tokens; training and holding some out takes {MIN_TOKENS}")
    held_out_count = min(int(len(tokens) * HELD_OUT_SHARE), MAX_HELD_OUT_TOKENS)
    training = _cut(tokens[:-held_out_count], length, keep_tail=True)
    # A window over the tail would score some held-out tokens twice.
    held_out = _cut(tokens[-held_out_count:], length, keep_tail=False)
    return training, held_out


def _cut(tokens: torch.Tensor, length: int, keep_tail: bool) -> Windows:
    length = min(length, len(tokens))
    last_start = len(tokens) - length
    # A window's first token is not predicted, so it repeats the last one of the window before.
    starts = list(range(0, last_start + 1, length - 1))
    if keep_tail and starts[-1] != last_start:
        starts.append(last_start)
    return Windows(tokens, starts, length)
