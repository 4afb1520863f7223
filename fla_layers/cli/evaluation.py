"""One evaluation: set the model up, feed it the corpus, and turn the sums into figures."""

import argparse
import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fla_layers.cli.console import CommandError, progress_bar, report
from fla_layers.cli.data.corpus import Corpus, Piece
from fla_layers.cli.data.tokenizing import start_token, tokenize
from fla_layers.cli.loading import best_device, load_saved, load_trained_length, resolve_precision, set_backend
from fla_layers.cli.round_trip import RoundTrip
from fla_layers.cli.scoring import Totals, check_streams, score, tokens_per_pass
from fla_layers.models import FLAForCausalLM

NEGLIGIBLE_SHARE = 0.001  # of the text's bytes, for a tokenizer to lose


def evaluate_corpus(corpus: Corpus, options: argparse.Namespace, softmax_context_length: int) -> dict[str, Any]:
    device = best_device()
    precision = resolve_precision(options.precision, device)
    model, tokenizer = load_saved(
        options.model, options.tokenizer, dtype=torch.float32 if precision == "float32" else "auto"
    )
    if model.dtype != torch.bfloat16:
        model.float()
    model.to(device)
    set_backend(model, options.backend)
    start = start_token(tokenizer)
    if not isinstance(model, FLAForCausalLM):
        check_streams(model, start)
    context_length = _context_length(model, options, softmax_context_length)
    report(f"{model.num_parameters():,} parameters, on {model.device} in {precision}")

    pieces = corpus.pieces("Reading")
    if options.max_bytes is not None:
        pieces = first_bytes(pieces, options.max_bytes)
    round_trip = RoundTrip(tokenizer)
    tokens = tokenize(round_trip.measuring(pieces), tokenizer)
    started = time.perf_counter()
    # Reading runs ahead by what a large model may need many minutes for, so the passes get a bar of their own.
    with (
        progress_bar("Scoring", None, " tokens") as bar,
        torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"),
    ):
        totals = score(model, tokens, start, tokens_per_pass(model), context_length, bar.update)
    if not totals.tokens:
        raise CommandError(f"there is nothing to score: {totals.text_bytes:,} bytes of text gave no tokens")
    round_trip.check_suits("the data")
    report(f"{totals.tokens:,} tokens at {totals.tokens / (time.perf_counter() - started):,.0f} tokens/s")
    figures = _figures(totals) | {"context_length": context_length, "precision": precision}
    if round_trip.lost_share > NEGLIGIBLE_SHARE:
        report(f"bits_per_byte is null: the tokenizer loses {round_trip.lost_share:.1%} of the bytes, unscored")
        figures["bits_per_byte"] = None
    return figures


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
        "bits_per_byte": totals.nats / math.log(2) / totals.text_bytes,
        "tokens": totals.tokens,
        "bytes": totals.text_bytes,
        "documents": totals.documents,
        "split_documents": totals.split_documents,
    }


def _context_length(model: Any, options: argparse.Namespace, softmax_default: int) -> int | None:
    asked = options.context_length
    if isinstance(model, FLAForCausalLM):
        span = _attention_span(model)
        # Softmax attention fails at distances that it was not trained on.
        if asked is None and span and (trained := load_trained_length(options.model)) and trained < span:
            return min(trained, softmax_default)
        if span < math.inf:  # then the cache has a constant size
            return asked
    limit = _position_limit(model.config.get_text_config())
    if asked is not None and asked > limit:
        raise CommandError(f"--context-length is {asked:,}; the model's limit is {limit:,}")
    return asked or int(min(softmax_default, limit))


def _attention_span(model: FLAForCausalLM) -> float:
    """The most tokens that a softmax block looks across, or 0 if there is none."""
    spans: list[float] = [0]
    for kind, block in zip(model.config.layer_types, model.model.layers, strict=True):
        if kind == "sliding_attention":
            spans.append(getattr(block.mixer, "window", None) or math.inf)
        elif kind != "linear_attention":
            spans.append(math.inf)
    return max(spans)


def _position_limit(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # further on, it rotates by other angles than the cached keys have
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None) or math.inf
