"""Write generated text as it arrives."""

from collections import deque
from dataclasses import dataclass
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


class BatchStreamer(BaseStreamer):
    """Writes the rows one after another. The first unfinished row streams, and the later ones wait for their turn."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, output: TextIO, end_ids: int | list[int] | None) -> None:
        self._tokenizer = tokenizer
        self._output = output
        self._end_ids = [end_ids] if isinstance(end_ids, int) else end_ids or []
        self._rows: deque[_Row] | None = None
        self.new_tokens = 0

    def put(self, value: torch.Tensor) -> None:
        if self._rows is None:  # the first call brings the prompts
            self._rows = deque(_Row(ContinuationStreamer(self._tokenizer, self._output), [prompt]) for prompt in value)
            return
        for row, token in zip(self._rows, value[len(value) - len(self._rows) :], strict=True):
            if not row.finished:  # after its end, a row gets padding
                row.waiting.append(token)
                row.finished = int(token) in self._end_ids
                self.new_tokens += 1
        self._write()

    def end(self) -> None:
        for row in self._rows or ():
            row.finished = True
        self._write()

    def _write(self) -> None:
        while self._rows:
            row = self._rows[0]
            for ids in row.waiting:
                row.streamer.put(ids)
            row.waiting.clear()
            if not row.finished:
                return
            self._rows.popleft().streamer.end()


@dataclass
class _Row:
    streamer: ContinuationStreamer
    waiting: list[torch.Tensor]
    finished: bool = False
