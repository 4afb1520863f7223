"""Find the assistant's turns in a rendered chat, whether or not the template marks them with `{% generation %}`.

A turn starts where the generation prompt would end, and ends with its end-of-turn token. Many templates rewrite earlier
turns, so a shorter chat's rendering need not be a prefix of the whole. Instead, a numbered mark is put at the end of
each message's text, and renderings are compared from the last mark on.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from fla_layers.cli.data.chat import ChatTemplate, Messages
from fla_layers.cli.data.formats import RecordError
from fla_layers.cli.data.records import text_of, tool_name

MARK = re.compile("\ufdd0(\\d+)\ufdd1")  # between noncharacters


class AssistantTurns:
    def __init__(self, template: ChatTemplate) -> None:
        """Learns from a short chat what the template writes around an answer."""
        self._template = template
        chat = _marked([{"role": role, "content": "x"} for role in ("user", "assistant", "user")])
        unprompted, prompted, answered, continued = (
            MARK.split(template.render(chat[:count], add_generation_prompt=prompt))[::2]
            for count, prompt in [(1, False), (1, True), (2, False), (3, False)]
        )
        if [*map(len, (unprompted, prompted, answered, continued))] != [2, 2, 3, 4]:
            raise RecordError("the chat template does not write each message of a plain chat once")
        prompt, header = prompted[1], continued[1].removesuffix("x")
        shared = _shared_length(prompt, header)
        if prompted != unprompted and header[shared:].strip() and shared <= _shared_length(prompt, unprompted[1]):
            raise RecordError("the chat template's generation prompt is not what it writes before an answer")
        self._prompt_only = prompt[shared:]  # as a <think> that finished turns lack
        # A template may ignore add_generation_prompt.
        self._header_only = header[shared:] if prompted == unprompted and header[shared:].strip() else ""
        self._ending = answered[2]
        self._ends_of_turn = [self._end_of_turn_in(self._ending)]
        if template.special_token.match(continued[2]):  # OLMo 3 and gpt-oss end only the last answer with end-of-text
            self._ends_of_turn.append(self._end_of_turn_in(continued[2]))

    def spans(self, messages: Messages, tools: Any, scored: Sequence[int], text: str) -> list[tuple[int, int]]:
        """Where the messages numbered in `scored` are in `text`, the rendering of all."""
        marked = _marked(messages)
        ends = self._content_ends(marked, tools, text)
        spans = []
        for number in scored:
            start = self._start(marked[:number], tools, text, ends)
            calls = messages[number].get("tool_calls", [])
            endings = self._ends_of_calls(messages[: number + 1], tools) if calls else self._ends_of_turn
            found = re.compile("|".join(map(re.escape, endings))).search(text, ends.get(number, start))
            stop = found.end() if found else start
            inside = {each for each, end in ends.items() if start < end <= stop}
            if not found or inside != ends.keys() & {number}:
                raise RecordError(f"cannot tell where the chat template ends message {number + 1}, the assistant's")
            if missing := [name for name in map(tool_name, calls) if name not in text[start:stop]]:
                raise RecordError(f"the chat template leaves out the call of {missing[0]!r} in message {number + 1}")
            spans.append((start, stop))
        return spans

    def _content_ends(self, marked: Messages, tools: Any, text: str) -> dict[int, int]:
        """By the number of the message."""
        parts = MARK.split(self._template.render(marked, tools))
        ends, place = {}, 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            ends[int(number)] = place = place + len(before)
        for number, message in enumerate(marked):
            if number not in ends and MARK.search(text_of(message)):
                raise RecordError(f"the chat template leaves out or alters message {number + 1} ({message['role']})")
        if "".join(parts[::2]) != text or len(ends) != len(parts) // 2:
            raise RecordError("cannot tell where the turns are: the chat template alters or repeats a message's end")
        return ends

    def _start(self, earlier: Messages, tools: Any, text: str, ends: Mapping[int, int]) -> int:
        if not earlier:
            raise RecordError("the assistant speaks first, and so has no prompt; put a system or user message before")
        *before, prompt = MARK.split(self._template.render(earlier, tools, add_generation_prompt=True))
        place = ends[int(before[-1])] if before else 0
        header = prompt.removesuffix(self._prompt_only) + self._header_only
        for lead in [header] if self._header_only else [prompt, header]:
            if text.startswith(lead, place):
                return place + len(lead)
        raise RecordError(
            f"cannot tell where message {len(earlier) + 1}, the assistant's, starts:"
            " the chat template does not write its generation prompt before it"
        )

    def _end_of_turn_in(self, ending: str) -> str:
        """Of what follows an answer, the part that the model must write for generation to stop."""
        if not ending:
            raise RecordError("the chat template writes nothing to end the assistant's turn")
        if not (first := self._template.special_token.search(ending)):
            return ending.rstrip() or ending
        end_of_text = self._template.tokenizer.eos_token or ""
        return ending[: first.end()] + (end_of_text if ending.startswith(end_of_text, first.end()) else "")

    def _ends_of_calls(self, messages: Messages, tools: Any) -> list[str]:
        """A turn that calls tools may end with a token of its own, as Llama 3.1's <|eom_id|>."""
        text = self._template.render(messages, tools)
        if text.endswith(self._ending) and self._ending.strip():
            return [ending.strip() for ending in self._ends_of_turn]
        tokens = self._template.special_token.findall(text)
        if not tokens or not text.rstrip().endswith(tokens[-1]):
            raise RecordError(f"the chat template writes no token to end the tool calls of message {len(messages)}")
        return tokens[-1:]


def _shared_length(a: str, b: str) -> int:
    return sum(takewhile(bool, map(eq, a, b)))


def _marked(messages: Messages) -> Messages:
    """Not text beside tool calls, which templates test for being empty once they have taken the thinking out."""
    return [
        message if message.get("tool_calls") else {**message, "content": _with_mark(message["content"], number)}
        for number, message in enumerate(messages)
    ]


def _with_mark(content: Any, number: int) -> Any:
    if isinstance(content, str):
        text = content.rstrip()  # so that a template still trims the rest
        return f"{text}\ufdd0{number}\ufdd1{content[len(text) :]}" if text else content
    last = max((index for index, part in enumerate(content) if part["text"].strip()), default=None)
    return [
        {**part, "text": _with_mark(part["text"], number)} if index == last else part
        for index, part in enumerate(content)
    ]
