"""Write generated tokens as text while they arrive."""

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
        if self._context:
            self._add(value.flatten().tolist())
        else:  # the first call brings the prompt
            self._context = value.flatten().tolist()

    def _add(self, ids: list[int]) -> None:
        self._pending += ids
        text = self._pending_text()
        if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            self._write(text)
            self._context, self._pending = self._pending, []

    def end(self) -> None:
        print(self._pending_text(), file=self._output, flush=True)
        self._context, self._pending = [], []  # ready for another prompt

    def _write(self, text: str) -> None:
        print(text, end="", file=self._output, flush=True)

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _decode(self, ids: list[int]) -> str:
        return cast(str, self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class ReplyStreamer(ContinuationStreamer):
    """Writes a reply without what ends it: one of `end_ids`, or `end_text`, whose start is held back meanwhile."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, output: TextIO, end_ids: list[int], end_text: str | None
    ) -> None:
        super().__init__(tokenizer, output)
        self._end_ids, self._end_text = end_ids, end_text
        self._held = ""
        self.expects_prompt = True
        self.ids: list[int] = []
        self.text = ""  # what has been written
        self.has_ended = False

    def put(self, value: torch.Tensor) -> None:
        """The prompt is no context here: a reply is a text of its own, with no space from its first token."""
        for token in [] if self.expects_prompt else value.flatten().tolist():
            if not self.has_ended:
                self.ids.append(token)
                self.has_ended = token in self._end_ids
                self._add([] if self.has_ended else [token])
        self.expects_prompt = False

    def end(self) -> None:
        self._write(self._pending_text())
        self.text += self._held
        print(self._held, file=self._output, flush=True)

    def _write(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if (end := self._end_text) and end in text:
            text, self.has_ended = text.partition(end)[0], True
        elif end:
            cut = next(cut for cut in range(len(text) + 1) if end.startswith(text[cut:]))
            text, self._held = text[:cut], text[cut:]
        self.text += text
        super()._write(text)


class BatchStreamer(BaseStreamer):
    """Writes the rows one after another. The first unfinished row streams, and the later ones wait for their turn."""

    def __init__(self, streamer: ContinuationStreamer, end_ids: list[int]) -> None:
        self._streamer = streamer
        self._end_ids = end_ids
        self._unwritten: dict[int, list[torch.Tensor]] = {}  # by row
        self._running: list[int] = []  # after its end, a row gets padding
        self.new_tokens = 0

    def put(self, value: torch.Tensor) -> None:
        if not self._unwritten and not self.new_tokens:  # the first call brings the prompts
            self._unwritten = {row: [prompt] for row, prompt in enumerate(value)}
            self._running = list(self._unwritten)
            return
        for row in self._running:
            self._unwritten[row].append(value[row])
        self.new_tokens += len(self._running)
        self._running = [row for row in self._running if int(value[row]) not in self._end_ids]
        self._write()

    def end(self) -> None:
        self._running = []
        self._write()

    def _write(self) -> None:
        for row in list(self._unwritten):
            for ids in self._unwritten[row]:
                self._streamer.put(ids)
            if row in self._running:
                self._unwritten[row] = []
                return
            del self._unwritten[row]
            self._streamer.end()
