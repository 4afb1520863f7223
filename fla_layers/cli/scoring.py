"""Sum a model's loss over a stream of tokens, a bounded number at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.tokenizing import Tokens
from fla_layers.cli.data.windows import IGNORED
from fla_layers.models.compat import CACHE_NAME

PASSES_SORTED_TOGETHER = 16
MIN_ROW_COST = 64  # in tokens: however short a row is, it takes a recurrent state and a chunk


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
def score(
    model: Any,
    tokens: Iterable[Tokens],
    start: int,
    per_pass: int,
    context_length: int | None,
    on_pass: Callable[[int], object] = lambda tokens: None,
) -> Totals:
    """Scores each token once, given `start` and the earlier tokens of its document or part of `context_length`."""
    totals, cache = Totals(), None
    for batch in _batches(_stretches(tokens, start, per_pass, context_length or math.inf, totals), per_pass):
        nats, cache = _run(model, batch, cache)
        if not math.isfinite(nats):
            raise CommandError(f"the loss is {nats}: the model's weights are damaged, or its activations overflow")
        scored = sum(len(stretch.ids) - 1 for stretch in batch)
        totals.nats += nats
        totals.tokens += scored
        on_pass(scored)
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
            fits = cached + size < context_length
            yield _Stretch(ids[: size + 1].copy(), cached > 0, fits)
            if fits:
                ids, cached = ids[size:], cached + size
            else:
                ids, cached, was_split = np.concatenate([beginning, ids[size + 1 :]]), 0, True
        totals.text_bytes += part.text_bytes
        if part.ends_document:
            if len(ids) > 1:
                yield _Stretch(ids.copy(), cached > 0, False)
            totals.documents += 1
            totals.split_documents += was_split
            ids, cached, was_split = beginning, 0, False


def _batches(stretches: Iterable[_Stretch], per_pass: int) -> Iterator[list[_Stretch]]:
    """The stretches of a long document, alone and in order; between documents, batches of short ones."""
    waiting, cost = [], 0
    for stretch in stretches:
        if stretch.reads_cache or stretch.leaves_cache:
            yield [stretch]
            continue
        waiting.append(stretch)
        cost += _row_cost(stretch)
        if cost >= PASSES_SORTED_TOGETHER * per_pass:
            yield from _of_similar_length(waiting, per_pass)
            waiting, cost = [], 0
    yield from _of_similar_length(waiting, per_pass)


def _of_similar_length(rows: list[_Stretch], per_pass: int) -> Iterator[list[_Stretch]]:
    rows = sorted(rows, key=lambda row: len(row.ids), reverse=True)
    while rows:
        count = max(per_pass // _row_cost(rows[0]), 1)
        yield rows[:count]
        rows = rows[count:]


def _row_cost(row: _Stretch) -> int:
    return max(len(row.ids) - 1, MIN_ROW_COST)


def _run(model: Any, batch: list[_Stretch], cache: Any) -> tuple[float, Any]:
    """The summed loss of one pass, and the cache if the document goes on."""
    padded = np.full((len(batch), max(len(stretch.ids) for stretch in batch)), IGNORED)
    for row, stretch in zip(padded, batch, strict=True):
        row[: len(stretch.ids)] = stretch.ids
    ids = torch.from_numpy(padded).to(model.device)
    # No token looks ahead, so padding on the right needs no mask.
    inputs = torch.where(ids == IGNORED, ids[:, :1], ids)[:, :-1]
    goes_on = batch[0].leaves_cache
    output = model(input_ids=inputs, use_cache=goes_on or cache is not None, **{CACHE_NAME: cache})
    logits = output.logits.flatten(0, 1).to(torch.promote_types(output.logits.dtype, torch.float32))
    losses = F.cross_entropy(logits, ids[:, 1:].flatten(), ignore_index=IGNORED, reduction="none")
    nats = losses.cpu().double().sum().item()  # Apple's GPUs have no float64
    return nats, output[CACHE_NAME] if goes_on else None
