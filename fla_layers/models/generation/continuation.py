"""Decides how much of a prompt `generate` can take from the cache that it was given."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from fla_layers.layers.caches.base import FAILED_MIDWAY
from fla_layers.models.cache import FLACache
from fla_layers.models.compat import mask_length
from fla_layers.models.transcript import OTHER_MASK, Embed

logger = logging.getLogger(__name__)


class Prompt(NamedTuple):
    """What `generate` starts from, with each row repeated already for beams and samples."""

    tokens: Tensor  # ids [B, T] or embeddings [B, T, D]
    mask: Tensor | None
    length: int  # more than T if only the tokens after the cached ones came
    repeats: int

    @classmethod
    def of(cls, input_ids: Tensor, options: GenerationConfig, model_kwargs: dict[str, Any]) -> "Prompt":
        embeddings, mask = model_kwargs.get("inputs_embeds"), model_kwargs.get("attention_mask")
        tokens = input_ids if embeddings is None or options.is_assistant else embeddings
        repeats = max(options.num_beams or 1, options.num_return_sequences or 1)
        return cls(tokens, mask, mask_length(mask, options, tokens.shape[1]), repeats)

    @property
    def is_whole(self) -> bool:
        return self.length == self.tokens.shape[1]


def fit_cache(cache: FLACache, prompt: Prompt, embed: Embed) -> None:
    """Leaves `cache` holding the start of each row of `prompt`, or else empty."""
    given, seen = prompt.tokens.shape[1], cache.seen_tokens
    if not prompt.is_whole and prompt.length != seen + given:
        expected = f"{given}, or {seen + given} with the cached tokens" if seen else given
        raise ValueError(f"attention_mask has {prompt.length} columns, expected {expected}")
    if not seen and not cache.is_midway:
        return
    if cache.serves_assistant and cache.transcript is not None:
        # With two tokenizers, transformers does not always take back the right number of guesses.
        cache.crop(cache.transcript.common_length(prompt.tokens[:, :-1], prompt.mask, embed) - seen)
    elif prompt.length <= seen and not cache.is_midway:
        raise ValueError(f"input_ids does not continue the cache, expected its {seen} tokens, then new ones")
    elif obstacle := _obstacle(cache, prompt, embed):
        if not prompt.is_whole:
            raise ValueError(f"cache cannot be continued: {obstacle}. Pass the whole text, not only its new tokens")
        start_over(cache, obstacle)
    elif cache.batch_size != len(prompt.tokens):
        cache.batch_repeat_interleave(len(prompt.tokens) // cache.batch_size)


def start_over(cache: FLACache, obstacle: str) -> None:
    logger.warning(f"generate reads the whole text again, because the cache cannot be continued: {obstacle}")
    cache.reset()


def _obstacle(cache: FLACache, prompt: Prompt, embed: Embed) -> str | None:
    """Why continuing from `cache` would differ from starting afresh."""
    if cache.is_midway:
        return FAILED_MIDWAY
    if cache.was_captured or cache.transcript is None:
        return "it does not know its tokens, as after the replays of a CUDA graph of your own"
    if cache.holds_beams:
        return "it holds the running beams of a search, not the sequences returned"
    rows, seen = len(prompt.tokens), cache.seen_tokens
    if cache.batch_size not in (1, rows // prompt.repeats, rows):
        return f"it has {cache.batch_size} rows, not {rows // prompt.repeats}"
    mask = torch.ones(rows, seen, dtype=torch.bool, device="cpu") if prompt.mask is None else prompt.mask
    if not cache.transcript.has_mask(mask):
        return OTHER_MASK
    if prompt.is_whole and cache.transcript.common_length(prompt.tokens, prompt.mask, embed) < seen:
        return "it has read other tokens than those that the text starts with"
    return None
