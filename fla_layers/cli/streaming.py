"""Write generated text as it arrives."""

from typing import TextIO, cast

import torch
from transformers import PreTrainedTokenizerBase
from transformers.generation import BaseStreamer


class ContinuationStreamer(BaseStreamer):
    """Writes each character as soon as its last byte is known; transformers' own streamer may wait for a space."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, output: TextIO) -> None:
        self._tokenizer = tokenizer
        self._output = output
        # Some tokenizers drop a leading space, so new tokens are decoded behind the ones written last.
        self._context: list[int] = []
        self._pending: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        ids = value.flatten().tolist()
        if not self._context:  # the first call brings the prompt
            self._context = ids
            return
        self._pending += ids
        text = self._pending_text()
        if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            print(text, end="", file=self._output, flush=True)
            self._context, self._pending = self._pending, []

    def end(self) -> None:
        print(self._pending_text(), file=self._output, flush=True)

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _decode(self, ids: list[int]) -> str:
        return cast(str, self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
