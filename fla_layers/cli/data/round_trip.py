"""Measure how much text a tokenizer loses, by decoding what it encodes."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.byte_tokenizer import ids_are_bytes
from fla_layers.cli.data.corpus import Piece
from fla_layers.cli.data.tokenizing import text_encoder

ALWAYS_MEASURED_BYTES = 2**20
SAMPLING_INTERVAL = 64  # decoding everything would more than double the time to tokenize
NOT_SPACE = np.array([not bytes([value]).isspace() for value in range(256)])


class RoundTrip:
    """Compares counts of each byte value, which needs no alignment and overlooks the spaces that decoding adds."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._encode = text_encoder(tokenizer)
        self._unknown = _unknown_ids(tokenizer)
        # A byte-level decoder garbles the accents of added tokens, which are stored as plain text.
        self._added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        self._lossless, self._offered = ids_are_bytes(tokenizer), 0
        self._given, self._lost = np.zeros((2, 256), np.int64)
        self._given_folded, self._lost_folded = np.zeros((2, 256), np.int64)

    @property
    def lost_share(self) -> float:
        return float(self._lost.sum() / max(self._given.sum(), 1))

    def add(self, text: str) -> None:
        if self._lossless:
            return
        (ids,) = self._encode([text])
        known = [each for each in ids.tolist() if each not in self._unknown]
        plain = [each for each in known if each not in self._added]
        decoded = cast(str, self._tokenizer.decode(plain, clean_up_tokenization_spaces=False))
        decoded += "".join(f" {self._added[each]}" for each in known if each in self._added)
        text = text.removeprefix(" ")  # SentencePiece takes that space for the one it adds itself
        for fold, given, lost in (_composed, self._given, self._lost), (_folded, self._given_folded, self._lost_folded):
            counts = _byte_counts(fold(text))
            given += counts
            lost += (counts - _byte_counts(fold(decoded))).clip(min=0)

    def sample(self, text: str, every: int) -> None:
        """After the first megabyte, adds one text in `every`."""
        if self._offered % every == 0 or (not self._lossless and self._given.sum() < ALWAYS_MEASURED_BYTES):
            self.add(text)
        self._offered += 1

    def measuring(self, pieces: Iterable[Piece], every: int = 1) -> Iterator[Piece]:
        """Passes the pieces on, and samples them."""
        for piece in pieces:
            self.sample(piece.text, every)
            yield piece

    def check_suits(self, what: str) -> None:
        """Unknown tokens are easy to predict, so a model would look perfect on text that it never saw."""
        share = self._lost_folded[NOT_SPACE].sum() / max(self._given_folded[NOT_SPACE].sum(), 1)
        if share > 0.5:
            raise CommandError(
                f"the tokenizer does not suit {what}: {share:.0%} of it becomes unknown tokens or is lost in"
                " encoding and decoding"
            )


def _byte_counts(text: str) -> np.ndarray:
    return np.bincount(np.frombuffer(text.encode(), np.uint8), minlength=256)


def _composed(text: str) -> str:
    """Qwen's tokenizer and others compose accents, which leaves the text the same."""
    return unicodedata.normalize("NFC", text)


def _folded(text: str) -> str:
    """A tokenizer that drops case or width loses bits, but the model still sees the words."""
    return unicodedata.normalize("NFKC", text).casefold()


def _unknown_ids(tokenizer: PreTrainedTokenizerBase) -> set[int | None]:
    ids = {tokenizer.unk_token_id}
    if isinstance(tokenizer, PreTrainedTokenizerFast):  # whose model may have one that transformers was not told of
        backend = tokenizer.backend_tokenizer
        ids.add(backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>"))
    return ids
