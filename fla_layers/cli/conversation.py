"""Run `chat`. Each turn passes the whole templated conversation, and a `PrefixCache` supplies what has been read."""

import argparse
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.chat import ChatTemplate, conversation_ids
from fla_layers.cli.data.formats import RecordError
from fla_layers.cli.decoding import (
    SHARED_CACHE,
    check_encodable,
    load_generator,
    report_speed,
    start_decoding,
)
from fla_layers.cli.loading import position_limit, resolve_device, tokenizer_for
from fla_layers.cli.standard_input import MessageReader
from fla_layers.cli.streaming import ReplyStreamer
from fla_layers.integrations import shared_prefix_generate
from fla_layers.models import PrefixCache
from fla_layers.models.shared_prefix import CannotSharePrefixes

SPARE_CACHE_BYTES = 2**31  # for recurrent states, beside the keys and values
Messages = list[dict[str, str]]


class EndOfTurn(NamedTuple):
    token: int | None = None
    text: str | None = None  # where the template has no token for it


def converse(options: argparse.Namespace, reader: MessageReader) -> None:
    device = resolve_device(options.device)
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    end = _check_template(options, system)  # before the weights, which may be a long download
    conversation = Conversation(*load_generator(options, device), system, end, options)
    if reader.is_interactive:
        report("A line is a message. Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    while True:
        try:
            if (message := reader.read()) is None:
                return
            prompt = conversation.add(message)
        except CommandError as error:
            if not reader.is_interactive:
                raise
            report(f"Not sent: {error}")  # a bad paste should not cost the conversation
        else:
            conversation.reply(prompt, may_interrupt=reader.is_interactive)


def _check_template(options: argparse.Namespace, system: Messages) -> EndOfTurn:
    source = options.model if options.tokenizer is None else options.tokenizer
    tokenizer = tokenizer_for(options.model, options.tokenizer)
    if not tokenizer.chat_template:
        raise CommandError(
            f"the tokenizer of {source} has no chat template; --tokenizer can name one that has, and"
            " `fla-layers generate` continues plain text"
        )
    question = {"role": "user", "content": "Hello"}
    if system and "SystemMessage" not in _render(tokenizer, [{"role": "system", "content": "SystemMessage"}, question]):
        raise CommandError(f"--system: the chat template of {source} leaves a system message out")
    conversation_ids(tokenizer, [*system, question], add_generation_prompt=True)
    return end_of_turn(tokenizer, system)


def end_of_turn(tokenizer: PreTrainedTokenizerBase, system: Messages) -> EndOfTurn:
    """What the template writes behind the last reply or, failing that, between a reply and the next message."""
    turns = [("user", "Hello"), ("assistant", "FirstReply"), ("user", "SecondMessage")]
    messages = [{"role": role, "content": content} for role, content in turns]
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    for count in (2, 3):
        text = _render(tokenizer, system + messages[:count])
        behind = text.partition("FirstReply")[2].partition("SecondMessage")[0]
        if found := [token for token in added if token in behind]:
            return EndOfTurn(token=added[min(found, key=lambda token: (behind.index(token), -len(token)))])
        if behind.strip():
            return EndOfTurn(text=behind.rstrip())
    return EndOfTurn()


class Conversation:
    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        system: Messages,
        end: EndOfTurn,
        options: argparse.Namespace,
    ) -> None:
        self._model, self._tokenizer, self._messages, self._end_text = model, tokenizer, system, end.text
        self._end_ids = list(model.generation_config.eos_token_id or [])
        if end.token is not None and end.token not in self._end_ids:
            self._end_ids.append(end.token)
        self._arguments = start_decoding(model, tokenizer, options)
        self._arguments["eos_token_id"] = self._end_ids or None
        self._limit = position_limit(model)
        self._cache: PrefixCache | None = PrefixCache()

    def add(self, message: str) -> list[int]:
        """Returns the prompt for the reply. A message that is refused changes nothing."""
        check_encodable(message, self._tokenizer, "the message")
        messages = [*self._messages, {"role": "user", "content": message}]
        prompt = conversation_ids(self._tokenizer, messages, add_generation_prompt=True)
        if len(prompt) >= self._limit:
            raise CommandError(
                f"with this message the conversation has {len(prompt):,} tokens; the model's limit is"
                f" {self._limit:,} in all"
            )
        self._messages = messages
        return prompt

    def reply(self, prompt: list[int], may_interrupt: bool) -> None:
        wanted = self._arguments["max_new_tokens"]
        allowed = int(min(wanted, self._limit - len(prompt)))
        streamer = ReplyStreamer(self._tokenizer, sys.stdout, self._end_ids, self._end_text)
        stop, started = _Stop(streamer), time.perf_counter()
        with stop.on_interrupt() if may_interrupt else nullcontext():
            cached = self._generate(prompt, allowed, streamer, stop)
        self._messages.append({"role": "assistant", "content": streamer.text})
        report_speed(len(prompt), len(streamer.ids), started, self._model.device, cached)
        if streamer.has_ended or len(streamer.ids) < allowed:
            return
        if allowed < wanted:
            raise CommandError(f"the reply is cut off at the model's limit of {self._limit:,} tokens in all")
        report(f"The reply is cut off at --max-new-tokens {wanted}")

    def _generate(self, prompt: list[int], allowed: int, streamer: ReplyStreamer, stop: "_Stop") -> int:
        """Returns how many of the prompt's tokens came from the cache."""

        def arguments() -> dict[str, Any]:
            """A model may be refused the cache in the middle of a reply, which then goes on."""
            ids, streamer.expects_prompt = torch.tensor([prompt + streamer.ids], device=self._model.device), True
            return self._arguments | {
                "input_ids": ids,
                "attention_mask": torch.ones_like(ids),
                "max_new_tokens": allowed - len(streamer.ids),
                "streamer": streamer,
                "stopping_criteria": StoppingCriteriaList([stop]),
            }

        if (cache := self._cache) is not None:
            # A fixed size would drop the end of a long conversation, and none would keep every turn's states.
            cache.max_bytes = SPARE_CACHE_BYTES + (len(prompt) + allowed) * _most_bytes_per_token(self._model)
            before = cache.hit_tokens
            try:
                shared_prefix_generate(self._model, prefix_cache=cache, **SHARED_CACHE, **arguments())
                return cache.hit_tokens - before
            except CannotSharePrefixes as error:
                report(f"Each turn will read the whole conversation again: {error}")
        self._cache = cache = None  # frees its memory
        self._model.generate(**arguments())
        return 0


class _Stop(StoppingCriteria):
    """Ends a reply in good order. After an exception, the cache would keep nothing of the turn."""

    def __init__(self, streamer: ReplyStreamer) -> None:
        self._streamer = streamer
        self._interrupted = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        return input_ids.new_full([1], self._interrupted or self._streamer.has_ended, dtype=torch.bool)

    @contextmanager
    def on_interrupt(self) -> Iterator[None]:
        """A second Ctrl-C, as during a long prompt, ends the command."""
        before = signal.getsignal(signal.SIGINT)
        if before is not signal.default_int_handler or threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupt(*_: object) -> None:
            self._interrupted = True
            signal.signal(signal.SIGINT, before)

        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def _most_bytes_per_token(model: Any) -> int:
    """Of keys and values, if every layer had attention and no heads shared them. Latent attention's are wider."""
    config = model.config.get_text_config()
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "qk_head_dim"
    layers, width, heads, latent_head = (getattr(config, name, None) or 0 for name in names)
    return 2 * layers * max(width, heads * latent_head) * model.dtype.itemsize


def _render(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> str:
    try:
        return ChatTemplate(tokenizer).render(messages)
    except RecordError as error:
        raise CommandError(str(error)) from None
