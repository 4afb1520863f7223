"""Turn a conversation into ids with the tokenizer's chat template. Only the template writes special tokens."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

from tokenizers import Encoding, Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.formats import RecordError
from fla_layers.cli.data.tokenizing import NONCHARACTER

Messages = Sequence[Mapping[str, Any]]


def conversation_ids(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, *, add_generation_prompt: bool
) -> list[int]:
    """What `apply_chat_template` gives, except that a special token which a message spells stays text."""
    try:
        template = ChatTemplate(tokenizer)
        text = template.render(messages, add_generation_prompt=add_generation_prompt)
        escaped = template.escape(messages)
        if escaped == messages:
            return template.encode_ids(text)
        return template.encode(template.render(escaped, add_generation_prompt=add_generation_prompt), text).ids
    except RecordError as error:
        raise CommandError(str(error)) from None


class ChatTemplate:
    """Rendering and encoding as separate steps. Faults are RecordErrors.

    `escape` breaks up a spelled special token with a noncharacter. A tokenizer looks for special tokens before it
    normalizes, so one whose normalizer drops that character encodes the spelling as text, in its context.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise RecordError("the tokenizer has no chat template; pass a --tokenizer that has one")
        self.tokenizer = tokenizer
        self._special = {
            number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        longest_first = sorted(self._special.values(), key=len, reverse=True)
        self.special_token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render(self, messages: Messages, tools: Any = None, *, add_generation_prompt: bool = False) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                cast(Any, list(messages)), tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RecordError(f"the chat template fails on these messages: {error}") from error
        return cast(str, text)

    def escape(self, value: Any) -> Any:
        """A copy of messages or tools in which no string spells a special token."""
        if isinstance(value, str):
            while found := self.special_token.search(value):
                if len(found[0]) == 1:
                    raise _unescapable(found[0])
                value = value.replace(found[0], found[0][0] + NONCHARACTER + found[0][1:])
            return value
        if isinstance(value, Mapping):
            return {self.escape(name): self.escape(each) for name, each in value.items()}
        return [self.escape(each) for each in value] if isinstance(value, list | tuple) else value

    def encode_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)

    def encode(self, escaped: str, text: str) -> Encoding:
        """Takes the renderings of the escaped messages and of the given ones. Offsets are places in the former."""
        if not isinstance(self.tokenizer, PreTrainedTokenizerFast):
            raise RecordError(f"a {type(self.tokenizer).__name__} gives no offsets; use one that has a tokenizer.json")
        if escaped == text:
            plain: dict[str, Any] = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
            return cast(Any, self.tokenizer(text, **plain)).encodings[0]
        if escaped.replace(NONCHARACTER, "") != text:
            raise RecordError("a message spells a special token, and the chat template does not leave it as text")
        encoding = _dropping_escapes(self.tokenizer.backend_tokenizer).encode(escaped, add_special_tokens=False)
        for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if number in self._special and self._special[number] in _unescaped(escaped[start:end]):
                raise _unescapable(self._special[number])
        return encoding


def _unescapable(token: str) -> RecordError:
    return RecordError(f"a message spells {token}, which this tokenizer cannot keep as text")


def _unescaped(text: str) -> str:
    """Empty for text that had no escape."""
    return text.replace(NONCHARACTER, "") if NONCHARACTER in text else ""


@lru_cache(maxsize=1)  # a copy takes up to seconds
def _dropping_escapes(backend: Tokenizer) -> Tokenizer:
    copy = Tokenizer.from_str(backend.to_str())
    own = [] if copy.normalizer is None else [copy.normalizer]
    copy.normalizer = normalizers.Sequence([normalizers.Replace(NONCHARACTER, ""), *own])
    copy.no_truncation()
    copy.no_padding()
    return copy
