"""Turn records of ids and chats into ids with labels."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.assistant_turns import AssistantTurns
from fla_layers.cli.data.chat import ChatTemplate
from fla_layers.cli.data.formats import RecordError
from fla_layers.cli.data.records import IGNORED, ChatRecord, IdRecord, Record, text_of
from fla_layers.cli.data.round_trip import SAMPLING_INTERVAL, RoundTrip


class Example(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray  # each predicted from the ids before its place, or IGNORED, as the first is


class Labeller:
    """Labels records, and keeps what `check` needs to judge them as a whole."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, length: int | None, flag: str) -> None:
        """`length` is the most ids that a record may have, and `flag` what sets it."""
        self._tokenizer, self._vocab_size, self._length, self._flag = tokenizer, vocab_size, length, flag
        self._round_trip = RoundTrip(tokenizer)
        self._too_long, self._longest = 0, (0, "")

    def label(self, records: Iterable[Record]) -> Iterator[Example]:
        """Goes on past a record that is too long, so that `check` can name a length that all fit."""
        for record in records:
            try:
                ids, labels = (record.ids, record.labels) if isinstance(record, IdRecord) else self._of_chat(record)
                for column, highest in [("input_ids", max(ids)), ("labels", max(labels))]:
                    if highest >= self._vocab_size:
                        raise RecordError(
                            f"{column!r} holds {highest}, outside the model's vocabulary of {self._vocab_size:,} ids"
                        )
            except RecordError as error:
                raise CommandError(f"{record.place}: {error}") from None
            if self._length is not None and len(ids) > self._length:
                self._too_long += 1
                self._longest = max(self._longest, (len(ids), record.place), key=lambda pair: pair[0])
            yield Example(np.array(ids), np.array(labels))

    def check_lengths(self) -> None:
        if self._too_long:
            needed, place = self._longest
            others = f" (it is the longest of {self._too_long:,} that are too long)" if self._too_long > 1 else ""
            raise CommandError(
                f"{place}: the record has {needed:,} tokens and {self._flag} is {self._length:,}{others};"
                f" a record is never cut, so pass {self._flag} {needed} or shorten it"
            )

    def check(self) -> None:
        self.check_lengths()
        self._round_trip.check_suits("the data")

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _turns(self) -> AssistantTurns:
        return AssistantTurns(self._template)

    def _of_chat(self, record: ChatRecord) -> tuple[list[int], list[int]]:
        template = self._template
        text = template.render(record.messages, record.tools)
        if record.tools and text == template.render(record.messages):
            raise RecordError("the chat template leaves out 'tools'; remove them, or use a template that has tools")
        messages, tools = template.escape([record.messages, record.tools])
        escaped = text if (messages, tools) == (record.messages, record.tools) else template.render(messages, tools)
        encoding = template.encode(escaped, text)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        scored = np.zeros(len(starts), bool)
        for start, stop in self._turns.spans(messages, tools, record.scored, escaped):
            # A token may start in the header, as " Yes" after "Assistant: ". Trimmed offsets leave spaces no width.
            scored |= ((stops > start) | (starts >= start)) & (starts < stop)
        scored[:1] = False
        if not scored.any():
            raise RecordError("nothing to score: the assistant's turns give no tokens")
        self._round_trip.sample(" ".join(map(text_of, record.messages)), SAMPLING_INTERVAL)
        return encoding.ids, np.where(scored, encoding.ids, IGNORED).tolist()
