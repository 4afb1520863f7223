"""Sum a model's loss over a stream of tokens, a bounded number at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.tokenizing import Tokens
from fla_layers.models.compat import CACHE_NAME

PASSES_SORTED_TOGETHER = 16
MIN_ROW_COST = 64  # in tokens: however short a row is, it takes a recurrent state and a chunk
IGNORED = -100


@dataclass
class Totals:
    nats: float = 0.0
    tokens: int = 0
    text_bytes: int = 0
    documents: int = 0
    split_documents: int = 0


class _Stretch(NamedTuple):
    ids: np.ndarray  # the tokens to score, after the one that comes before them
    reads_cache: bool
    leaves_cache: bool


def tokens_per_pass(model: Any) -> int:
    """A power of two that keeps the activations small, and the float32 logits within 1 GiB on a GPU or else 128 MiB."""
    most_tokens, most_logits = (2**14, 2**28) if model.device.type == "cuda" else (2**11, 2**25)
    fitting = most_logits // model.config.get_text_config().vocab_size
    return min(most_tokens, 2 ** (max(fitting, 1).bit_length() - 1))


@torch.no_grad()
def check_streams(model: Any, start: int) -> None:
    """An encoder would see the answers, and Mamba's layers lose their state when a cache comes with several tokens."""
    cache = model(input_ids=torch.tensor([[start]], device=model.device), use_cache=True).get(CACHE_NAME)
    layers = getattr(cache, "layers", None)
    if not layers or any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers):
        raise CommandError(
            f"cannot evaluate a {type(model).__name__}: expected this package's or a Llama-style decoder"
        )


@torch.no_grad()
def score(model: Any, tokens: Iterable[Tokens], start: int, per_pass: int, context_length: int | None) -> Totals:
    """Scores each token once, given `start` and the earlier tokens of its document or part of `context_length`."""
    totals, cache = Totals(), None
    waiting: list[np.ndarray] = []
    waiting_cost = 0
    for stretch in _stretches(tokens, start, per_pass, context_length or math.inf, totals):
        if stretch.reads_cache or stretch.leaves_cache:
            cache = _add_loss(model, [stretch.ids], totals, cache, stretch.leaves_cache)
            continue
        waiting.append(stretch.ids)
        waiting_cost += _row_cost(stretch.ids)
        if waiting_cost >= PASSES_SORTED_TOGETHER * per_pass:
            _add_short_documents(model, waiting, per_pass, totals)
            waiting, waiting_cost = [], 0
    _add_short_documents(model, waiting, per_pass, totals)
    return totals


def _stretches(
    tokens: Iterable[Tokens], start: int, per_pass: int, context_length: float, totals: Totals
) -> Iterator[_Stretch]:
    """Cuts the documents to fit a pass, and counts them in `totals`."""
    beginning = np.array([start])
    ids, cached, was_split = beginning, 0, False
    for part in tokens:
        ids = np.concatenate([ids, part.ids])
        while len(ids) - 1 > (size := int(min(per_pass, context_length - cached))):
            has_room = cached + size < context_length
            yield _Stretch(ids[: size + 1].copy(), cached > 0, has_room)
            if has_room:
                ids, cached = ids[size:], cached + size
            else:
                ids, cached, was_split = np.concatenate([beginning, ids[size + 1 :]]), 0, True
        totals.tokens += len(part.ids)
        totals.text_bytes += part.text_bytes
        if part.ends_document:
            if len(ids) > 1:
                yield _Stretch(ids.copy(), cached > 0, False)
            totals.documents += 1
            totals.split_documents += was_split
            ids, cached, was_split = beginning, 0, False


def _row_cost(ids: np.ndarray) -> int:
    return max(len(ids) - 1, MIN_ROW_COST)


def _add_short_documents(model: Any, rows: list[np.ndarray], per_pass: int, totals: Totals) -> None:
    """Batches rows of similar length, so that little of a pass is padding."""
    rows = sorted(rows, key=len, reverse=True)
    while rows:
        count = max(per_pass // _row_cost(rows[0]), 1)
        _add_loss(model, rows[:count], totals)
        rows = rows[count:]


def _add_loss(model: Any, rows: list[np.ndarray], totals: Totals, cache: Any = None, keep_cache: bool = False) -> Any:
    """One pass over `rows`, of which the first is the longest. Returns the cache if asked to keep it."""
    padded = np.full((len(rows), len(rows[0])), IGNORED)
    for row, ids in zip(padded, rows, strict=True):
        row[: len(ids)] = ids
    batch = torch.from_numpy(padded).to(model.device)
    # No token looks ahead, so padding on the right needs no mask.
    inputs = torch.where(batch == IGNORED, batch[:, :1], batch)[:, :-1]
    past = {} if cache is None else {CACHE_NAME: cache}
    output = model(input_ids=inputs, use_cache=keep_cache or cache is not None, **past)
    logits, targets = output.logits.flatten(0, 1), batch[:, 1:].flatten()
    losses = F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, ignore_index=IGNORED, reduction="none"
    )
    totals.nats += losses.cpu().double().sum().item()  # Apple's GPUs have no float64
    if not math.isfinite(totals.nats):
        raise CommandError(f"the loss is {totals.nats}: the model's weights are damaged, or its activations overflow")
    return output[CACHE_NAME] if keep_cache else None
