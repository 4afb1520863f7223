"""One evaluation: set the model up, sum its loss a bounded number of tokens at a time, and report the figures."""

import argparse
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from fla_layers.cli.console import CommandError, progress_bar, report
from fla_layers.cli.data.corpus import Corpus, Piece
from fla_layers.cli.data.examples import Example, Labeller
from fla_layers.cli.data.records import IGNORED, Record
from fla_layers.cli.data.round_trip import RoundTrip
from fla_layers.cli.data.tokenizing import Tokens, start_token, tokenize
from fla_layers.cli.loading import (
    attention_span,
    declared_positions,
    load_saved,
    load_trained_length,
    looks_ahead,
    patch_if_hybrid,
    resolve_backend,
    resolve_device,
    resolve_precision,
)
from fla_layers.integrations.patching.families import is_hybrid
from fla_layers.models import FLAForCausalLM
from fla_layers.models.compat import cache_name

NEGLIGIBLE_SHARE = 0.001  # of the text's bytes, for a tokenizer to lose
PASSES_SORTED_TOGETHER = 16
MIN_ROW_COST = 64  # in tokens: however short a row is, it takes a recurrent state and a chunk


@dataclass
class Totals:
    nats: float = 0.0
    tokens: int = 0
    text_bytes: int = 0  # records have none
    documents: int = 0
    split_documents: int = 0


class _Segment(NamedTuple):
    ids: np.ndarray  # the tokens to score, after the one that comes before them
    labels: np.ndarray  # as many; for text, the ids again
    reads_cache: bool
    leaves_cache: bool


def evaluate_corpus(corpus: Corpus, options: argparse.Namespace, softmax_context_length: int) -> dict[str, Any]:
    device = resolve_device(options.device)
    precision = resolve_precision(options.precision, device)
    model, tokenizer = load_saved(
        options.model, options.tokenizer, dtype=torch.float32 if precision == "float32" else "auto"
    )
    if model.dtype != torch.bfloat16:
        model.float()
    start = start_token(tokenizer)
    if isinstance(model, FLAForCausalLM):
        resolve_backend(options.backend, device)
        model.set_backend(options.backend)
    elif options.backend != "auto":
        raise CommandError(f"--backend applies to this package's models, and --model holds a {type(model).__name__}")
    else:
        patch_if_hybrid(model)
        _check_is_decoder(model, start)  # before it moves: a GPU would compile a backward pass just for this
    model.to(device)
    context_length = _context_length(model, options, softmax_context_length)
    report(f"{model.num_parameters():,} parameters, on {model.device} in {precision}")

    (pieces, records), per_pass = corpus.read("Reading"), tokens_per_pass(model)
    round_trip = RoundTrip(tokenizer)
    if records:
        if options.max_bytes is not None:
            raise CommandError("--max-bytes counts text, and --data holds ids or chats; pass fewer records instead")
        labeller = Labeller(tokenizer, model.config.get_text_config().vocab_size, context_length, "--context-length")
        if not corpus.streams_from_hub:  # so that a fault in the last record costs no scoring
            deque(labeller.label(records), maxlen=0)
            labeller.check()
            records = corpus.read("Reading").records
        examples = _checked_examples(records, labeller)
    else:
        pieces = pieces if options.max_bytes is None else first_bytes(pieces, options.max_bytes)
        tokens = tokenize(round_trip.measuring(pieces), tokenizer)
    started = time.perf_counter()
    # Reading runs ahead by what a large model may need many minutes for, so the passes get a bar of their own.
    with (
        progress_bar("Scoring", None, " tokens") as bar,
        torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"),
    ):
        if records:
            totals = score_examples(model, examples, per_pass, bar.update)
        else:
            totals = score(model, tokens, start, per_pass, context_length, bar.update)
    if not totals.tokens:
        raise CommandError(f"there is nothing to score: {totals.text_bytes:,} bytes of text gave no tokens")
    round_trip.check_suits("the data")
    report(f"{totals.tokens:,} tokens at {totals.tokens / (time.perf_counter() - started):,.0f} tokens/s")
    figures = _figures(totals) | {"context_length": context_length, "precision": precision}
    if round_trip.lost_share > NEGLIGIBLE_SHARE:
        report(f"bits_per_byte is null: the tokenizer loses {round_trip.lost_share:.1%} of the bytes, unscored")
        figures["bits_per_byte"] = None
    return figures


def _checked_examples(records: Iterable[Record], labeller: Labeller) -> Iterator[Example]:
    for example in labeller.label(records):
        labeller.check_lengths()
        yield example
    labeller.check()


def first_bytes(pieces: Iterable[Piece], limit: int) -> Iterator[Piece]:
    """The whole characters that fit in `limit` bytes of UTF-8."""
    in_document = False
    for piece in pieces:
        data = piece.text.encode()
        if len(data) >= limit:
            text = data[:limit].decode(errors="ignore")
            if text or in_document:
                yield Piece(text, True)
            return
        yield piece
        limit -= len(data)
        in_document = not piece.ends_document


def _figures(totals: Totals) -> dict[str, Any]:
    loss = totals.nats / totals.tokens
    return {
        "loss": loss,
        "perplexity": math.exp(loss) if loss < math.log(sys.float_info.max) else None,
        "bits_per_byte": totals.nats / math.log(2) / totals.text_bytes if totals.text_bytes else None,
        "tokens": totals.tokens,
        "bytes": totals.text_bytes or None,
        "documents": totals.documents,
        "split_documents": totals.split_documents,
    }


def _context_length(model: Any, options: argparse.Namespace, softmax_default: int) -> int | None:
    asked = options.context_length
    if isinstance(model, FLAForCausalLM):
        span = attention_span(model)
        # Softmax attention fails at distances that it was not trained on.
        if asked is None and span and (trained := load_trained_length(options.model)) and trained < span:
            return min(trained, softmax_default)
        if span < math.inf:  # then the cache has a constant size
            return asked
    limit = _position_limit(model)
    if asked is not None and asked > limit:
        raise CommandError(f"--context-length is {asked:,}; the model's limit is {limit:,}")
    return asked or int(min(softmax_default, limit))


def _position_limit(model: Any) -> float:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # further on, it rotates by other angles than the cached keys have
        return rope["original_max_position_embeddings"]
    return declared_positions(model)


def tokens_per_pass(model: Any) -> int:
    """A power of two that keeps the activations small, and the float32 logits within 1 GiB on a GPU or else 128 MiB."""
    most_tokens, most_logits = (2**14, 2**28) if model.device.type == "cuda" else (2**11, 2**25)
    fitting = most_logits // model.config.get_text_config().vocab_size
    return min(most_tokens, 2 ** (max(fitting, 1).bit_length() - 1))


@torch.no_grad()
def _check_is_decoder(model: Any, start: int) -> None:
    """An encoder would see the answers, and unpatched recurrences may drop a cache that meets several tokens."""
    cache = model(input_ids=torch.tensor([[start]], device=model.device), use_cache=True).get(cache_name(model))
    layers = getattr(cache, "layers", None)
    is_recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers or ())
    if not layers or (is_recurrent and not is_hybrid(model)):
        raise CommandError(
            f"cannot evaluate a {type(model).__name__}: expected a decoder of ours, a Llama-style one or one for patch"
        )
    if looks_ahead(model):
        raise CommandError(f"cannot evaluate a {type(model).__name__} that looks ahead: it would see the answers")


def score(
    model: Any,
    tokens: Iterable[Tokens],
    start: int,
    per_pass: int,
    context_length: int | None,
    on_pass: Callable[[int], object] = lambda tokens: None,
) -> Totals:
    """Scores each token once, given `start` and the earlier tokens of its document or part of `context_length`."""
    totals = Totals()
    _add_losses(
        model, _segments(tokens, start, per_pass, context_length or math.inf, totals), per_pass, totals, on_pass
    )
    return totals


def score_examples(
    model: Any, examples: Iterable[Example], per_pass: int, on_pass: Callable[[int], object] = lambda tokens: None
) -> Totals:
    """Scores each label once, given all the earlier ids of its record."""
    totals = Totals()

    def segments() -> Iterator[_Segment]:
        for ids, labels in examples:
            totals.documents += 1
            for first in range(0, len(ids) - 1, per_pass):
                stop = first + per_pass + 1
                yield _Segment(ids[first:stop], labels[first:stop], first > 0, stop < len(ids))

    _add_losses(model, segments(), per_pass, totals, on_pass)
    return totals


@torch.no_grad()
def _add_losses(
    model: Any, segments: Iterable[_Segment], per_pass: int, totals: Totals, on_pass: Callable[[int], object]
) -> None:
    cache = None
    for batch in _batches(segments, per_pass):
        nats, cache = _run(model, batch, cache)
        if not math.isfinite(nats):
            raise CommandError(f"the loss is {nats}: the model's weights are damaged, or its activations overflow")
        scored = sum(int((segment.labels[1:] != IGNORED).sum()) for segment in batch)
        totals.nats += nats
        totals.tokens += scored
        on_pass(scored)


def _segments(
    tokens: Iterable[Tokens], start: int, per_pass: int, context_length: float, totals: Totals
) -> Iterator[_Segment]:
    """Cuts the documents to fit a pass, and counts them in `totals`."""
    beginning = np.array([start])
    ids, cached, was_split = beginning, 0, False
    for part in tokens:
        ids = np.concatenate([ids, part.ids])
        while len(ids) - 1 > (size := int(min(per_pass, context_length - cached))):
            fits = cached + size < context_length
            yield _text_segment(ids[: size + 1], cached > 0, fits)
            if fits:
                ids, cached = ids[size:], cached + size
            else:
                ids, cached, was_split = np.concatenate([beginning, ids[size + 1 :]]), 0, True
        totals.text_bytes += part.text_bytes
        if part.ends_document:
            if len(ids) > 1:
                yield _text_segment(ids, cached > 0, False)
            totals.documents += 1
            totals.split_documents += was_split
            ids, cached, was_split = beginning, 0, False


def _text_segment(ids: np.ndarray, reads_cache: bool, leaves_cache: bool) -> _Segment:
    own = ids.copy()  # a view would keep the rest of the document in memory
    return _Segment(own, own, reads_cache, leaves_cache)


def _batches(segments: Iterable[_Segment], per_pass: int) -> Iterator[list[_Segment]]:
    """The segments of a long document, alone and in order; between documents, batches of short ones."""
    waiting, cost = [], 0
    for segment in segments:
        if segment.reads_cache or segment.leaves_cache:
            yield [segment]
            continue
        waiting.append(segment)
        cost += _row_cost(segment)
        if cost >= PASSES_SORTED_TOGETHER * per_pass:
            yield from _of_similar_length(waiting, per_pass)
            waiting, cost = [], 0
    yield from _of_similar_length(waiting, per_pass)


def _of_similar_length(rows: list[_Segment], per_pass: int) -> Iterator[list[_Segment]]:
    rows = sorted(rows, key=lambda row: len(row.ids), reverse=True)
    while rows:
        count = max(per_pass // _row_cost(rows[0]), 1)
        yield rows[:count]
        rows = rows[count:]


def _row_cost(row: _Segment) -> int:
    return max(len(row.ids) - 1, MIN_ROW_COST)


def _run(model: Any, batch: list[_Segment], cache: Any) -> tuple[float, Any]:
    """The summed loss of one pass, and the cache if the document goes on."""
    padded = np.full((2, len(batch), max(len(segment.ids) for segment in batch)), IGNORED)
    for row, segment in enumerate(batch):
        padded[:, row, : len(segment.ids)] = segment.ids, segment.labels
    ids, labels = torch.from_numpy(padded).to(model.device)
    # No token looks ahead, so padding on the right needs no mask.
    inputs = torch.where(ids == IGNORED, ids[:, :1], ids)[:, :-1]
    goes_on = batch[0].leaves_cache
    others = {cache_name(model): cache}
    if cache is not None and is_hybrid(model) and "position_ids" in signature(type(model).forward).parameters:
        # Bamba would count from zero again.
        others["position_ids"] = cache.get_seq_length() + torch.arange(inputs.shape[1], device=model.device)[None]
    output = model(input_ids=inputs, use_cache=goes_on or cache is not None, **others)
    logits = output.logits.flatten(0, 1).to(torch.promote_types(output.logits.dtype, torch.float32))
    losses = F.cross_entropy(logits, labels[:, 1:].flatten(), ignore_index=IGNORED, reduction="none")
    nats = losses.cpu().double().sum().item()  # Apple's GPUs have no float64
    return nats, output[cache_name(model)] if goes_on else None
