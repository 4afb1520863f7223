"""Run `generate` on each prompt in turn."""

import argparse
import io
import sys
import time
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.loading import load_saved
from fla_layers.cli.streaming import ContinuationStreamer


def continue_prompts(options: argparse.Namespace) -> None:
    model, tokenizer = load_saved(options.model)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model.to(device)
    prompts = [_encode(prompt, tokenizer) for prompt in options.prompt]
    # A model may have more ids than its tokenizer, and those have no text.
    unknown_ids = list(range(len(tokenizer), model.config.vocab_size))
    if options.seed is None:
        torch.seed()
    else:
        torch.manual_seed(options.seed)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a legacy code page cannot hold all that a model may write

    for prompt in prompts:
        input_ids = torch.tensor([prompt], device=device)
        started = time.perf_counter()
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=options.max_new_tokens,
            num_beams=1,
            suppress_tokens=[*(model.generation_config.suppress_tokens or []), *unknown_ids] or None,
            streamer=ContinuationStreamer(tokenizer, sys.stdout),
            **_sampling_arguments(options),
        )
        seconds = time.perf_counter() - started
        new_tokens = output.shape[1] - len(prompt)
        report(f"{len(prompt):,} prompt tokens, {new_tokens:,} new, {new_tokens / seconds:,.1f} tokens/s on {device}")


def _encode(prompt: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    if ids := tokenizer.encode(prompt, split_special_tokens=True):
        return ids
    if tokenizer.eos_token_id is None:
        raise CommandError("a prompt is empty, and the tokenizer has no end-of-text token to start a document from")
    return [tokenizer.eos_token_id]  # in training, a document starts after this token


def _sampling_arguments(options: argparse.Namespace) -> dict[str, Any]:
    if not (options.sample or options.temperature or options.top_k or options.top_p):
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": options.temperature or 1.0,
        "top_k": options.top_k or 0,  # left out, transformers would keep only 50 tokens
        "top_p": options.top_p or 1.0,
    }
