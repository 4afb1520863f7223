"""Run `generate` on each prompt in turn, or on all at once behind a shared prefix, and write the text as it arrives."""

import argparse
import io
import math
import sys
import time
from typing import Any, TextIO, cast

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.tokenizing import start_token, text_encoder
from fla_layers.cli.loading import best_device, end_ids, load_saved, patch_if_hybrid
from fla_layers.cli.round_trip import RoundTrip
from fla_layers.integrations import shared_prefix_generate
from fla_layers.models.shared_prefix import CannotSharePrefixes


class FiniteLogitsCheck(LogitsProcessor):
    """Greedy search would take NaN for the likeliest token, and sampling would crash."""

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        if not scores.amax(-1).isfinite().all():  # a suppressed token has -inf
            raise CommandError(
                "the logits are not finite: the model's weights are damaged, or its activations overflow"
            )
        return scores


def continue_prompts(options: argparse.Namespace, prefix: str | None) -> None:
    model, tokenizer = load_saved(options.model, options.tokenizer)
    if type(model.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(model.config, "is_decoder", False):
        raise CommandError(f"cannot generate with {options.model}: it holds an encoder, which predicts no next token")
    model.to(best_device())
    model.generation_config.eos_token_id = end_ids(model, tokenizer, options.tokenizer is None) or None
    # Joined before they are encoded, since a token may span the joint.
    texts = [(prefix or "") + prompt for prompt in options.prompt]
    for number, text in enumerate(texts, start=1):
        round_trip = RoundTrip(tokenizer)
        round_trip.add(text)
        round_trip.check_suits(f"prompt {number}")
    prompts = [_encode(text, tokenizer) for text in texts]
    # A model may have more ids than its tokenizer, and those have no text.
    unknown_ids = sorted(set(range(model.config.get_text_config().vocab_size)) - set(tokenizer.get_vocab().values()))
    arguments = {
        "max_new_tokens": options.max_new_tokens,
        "num_beams": 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "remove_invalid_values": False,
        "logits_processor": LogitsProcessorList([FiniteLogitsCheck()]),
        "suppress_tokens": [*(model.generation_config.suppress_tokens or []), *unknown_ids] or None,
        **_sampling_arguments(options),
    }
    if options.seed is None:
        torch.seed()
    else:
        torch.manual_seed(options.seed)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a legacy code page cannot hold all that a model may write

    if prefix is None:
        _continue_in_turn(model, tokenizer, prompts, arguments)
    else:
        _check_length(model, max(map(len, prompts)), options)
        patch_if_hybrid(model)
        _continue_together(model, tokenizer, prompts, arguments)


def _continue_in_turn(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], arguments: dict[str, Any]
) -> None:
    limit = _position_limit(model)
    for number, prompt in enumerate(prompts, start=1):
        if len(prompt) >= limit:
            raise CommandError(f"prompt {number} has {len(prompt):,} tokens; the model's limit is {limit:,} in all")
    for number, prompt in enumerate(prompts, start=1):
        allowed = min(arguments["max_new_tokens"], limit - len(prompt))
        input_ids = torch.tensor([prompt], device=model.device)
        streamer = ContinuationStreamer(tokenizer, sys.stdout)
        started = time.perf_counter()
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            streamer=streamer,
            **arguments | {"max_new_tokens": allowed},
        )
        _report_speed(len(prompt), output.shape[1] - len(prompt), started, model.device)
        ended = output[0, -1].item() in (model.generation_config.eos_token_id or [])
        if output.shape[1] == limit and allowed < arguments["max_new_tokens"] and not ended:
            raise CommandError(f"the text of prompt {number} is cut off at the model's limit of {limit:,} tokens")


def _continue_together(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], arguments: dict[str, Any]
) -> None:
    width = max(map(len, prompts))
    # A repetition penalty reads the padding too, so it is a token that the row has anyway.
    input_ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.arange(width, 0, -1) <= torch.tensor([[len(prompt)] for prompt in prompts])
    streamer = BatchStreamer(ContinuationStreamer(tokenizer, sys.stdout), model.generation_config.eos_token_id or [])
    own_cache: dict[str, Any] = {"use_cache": True, "cache_implementation": None}  # whatever the model was saved with
    started = time.perf_counter()
    try:
        shared_prefix_generate(model, input_ids, mask.to(input_ids), streamer=streamer, **own_cache, **arguments)
    except CannotSharePrefixes as error:
        raise CommandError(f"--prefix-file: {error}") from error
    _report_speed(sum(map(len, prompts)), streamer.new_tokens, started, model.device)


def _position_limit(model: Any) -> float:
    """Beyond it, learned positions do not exist and rotary ones give nonsense, unless they are scaled to reach on."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    scale = rope["factor"] if rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor") else 1
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return int(limit * scale) if limit and limit > 0 else math.inf


def _check_length(model: Any, tokens: int, options: argparse.Namespace) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and tokens + options.max_new_tokens > limit:
        raise CommandError(
            f"{options.prefix_file} and the longest prompt make {tokens:,} tokens, and --max-new-tokens adds "
            f"{options.max_new_tokens:,}; the model's limit is {limit:,} in all"
        )


def _report_speed(prompt_tokens: int, new_tokens: int, started: float, device: torch.device) -> None:
    speed = new_tokens / (time.perf_counter() - started)
    report(f"{prompt_tokens:,} prompt tokens, {new_tokens:,} new, {speed:,.1f} tokens/s on {device}")


def _encode(prompt: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    (ids,) = text_encoder(tokenizer)([prompt])
    if not len(ids):
        return [start_token(tokenizer)]
    # What the tokenizer puts before a text is kept; what it puts after would end the document.
    framed = tokenizer(prompt, split_special_tokens=True, return_special_tokens_mask=True)
    return framed["input_ids"][: framed["special_tokens_mask"].index(0)] + ids.tolist()


def _sampling_arguments(options: argparse.Namespace) -> dict[str, Any]:
    if not (options.sample or options.temperature or options.top_k or options.top_p):
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": options.temperature or 1.0,
        "top_k": options.top_k or 0,  # left out, transformers would keep only 50 tokens
        "top_p": options.top_p or 1.0,
    }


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
        self._context, self._pending = [], []  # ready for another prompt

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _decode(self, ids: list[int]) -> str:
        return cast(str, self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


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
