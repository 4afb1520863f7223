"""Run `generate` on each prompt in turn, or on all at once behind a shared prefix, and write the text as it arrives."""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.tokenizing import start_token, text_encoder
from fla_layers.cli.decoding import (
    SHARED_CACHE,
    check_encodable,
    load_generator,
    report_speed,
    start_decoding,
)
from fla_layers.cli.loading import declared_positions, position_limit, resolve_device
from fla_layers.cli.streaming import BatchStreamer, ContinuationStreamer
from fla_layers.integrations import shared_prefix_generate
from fla_layers.models.shared_prefix import CannotSharePrefixes


def continue_prompts(options: argparse.Namespace, endings: list[str], prefix: str | None) -> None:
    model, tokenizer = load_generator(options, resolve_device(options.device))
    # Joined before they are encoded, since a token may span the joint.
    texts = [(prefix or "") + ending for ending in endings]
    for number, text in enumerate(texts, start=1):
        check_encodable(text, tokenizer, f"prompt {number}")
    prompts = [_encode(text, tokenizer) for text in texts]
    if prefix is not None:
        _check_length(model, max(map(len, prompts)), options)
    arguments = start_decoding(model, tokenizer, options)
    (_continue_in_turn if prefix is None else _continue_together)(model, tokenizer, prompts, arguments)


def _continue_in_turn(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], arguments: dict[str, Any]
) -> None:
    limit = position_limit(model)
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
        report_speed(len(prompt), output.shape[1] - len(prompt), started, model.device)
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
    started = time.perf_counter()
    try:
        shared_prefix_generate(model, input_ids, mask.to(input_ids), streamer=streamer, **SHARED_CACHE, **arguments)
    except CannotSharePrefixes as error:
        raise CommandError(f"--prefix-file: {error}") from error
    report_speed(sum(map(len, prompts)), streamer.new_tokens, started, model.device)


def _check_length(model: Any, tokens: int, options: argparse.Namespace) -> None:
    if tokens + options.max_new_tokens > (limit := declared_positions(model)):
        raise CommandError(
            f"{options.prefix_file} and the longest prompt make {tokens:,} tokens, and --max-new-tokens adds "
            f"{options.max_new_tokens:,}; the model's limit is {limit:,} in all"
        )


def _encode(prompt: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    (ids,) = text_encoder(tokenizer)([prompt])
    if not len(ids):
        return [start_token(tokenizer)]
    # What the tokenizer puts before a text is kept; what it puts after would end the document.
    framed = tokenizer(prompt, split_special_tokens=True, return_special_tokens_mask=True)
    return framed["input_ids"][: framed["special_tokens_mask"].index(0)] + ids.tolist()
