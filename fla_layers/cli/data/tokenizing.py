"""Turn a stream of text into a stream of ids, in bounded memory.

A long document is encoded in overlapping spans, many at a time. An encoding can be wrong near a span's edges, so
neighbours are spliced in the middle of their overlap, at a token on which they agree.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.byte_tokenizer import ids_are_bytes
from fla_layers.cli.data.corpus import Piece

# In characters.
SPAN = 2**15
OVERLAP = 2**9
MAX_JOINED_SPAN = 2**19
BATCH = 2**20
MAX_SPANS_IN_BATCH = 2**12

NONCHARACTER = "\U0010ffff"
Encoder = Callable[[list[str]], list[np.ndarray]]


class Tokens(NamedTuple):
    ids: np.ndarray  # 1-D int32, without start or end tokens
    text_bytes: int  # in UTF-8; exact over a document, whose parts may trade up to OVERLAP characters
    ends_document: bool


class _Span(NamedTuple):
    text: str
    overlap: str  # the end of `text`, with which the next span starts; empty at the end of a document


_Encoded = tuple[_Span, np.ndarray, np.ndarray]  # with the ids of its text, and of its overlap alone


def start_token(tokenizer: PreTrainedTokenizerBase) -> int:
    """The token that a document follows."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise CommandError("the tokenizer has neither a start-of-text nor an end-of-text token to start a document from")


def tokenize(pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase) -> Iterator[Tokens]:
    """The ids that each document would get if encoded whole. Reads about BATCH characters ahead."""
    if ids_are_bytes(tokenizer):
        for piece in pieces:
            data = piece.text.encode()
            yield Tokens(np.frombuffer(data, np.uint8).astype(np.int32), len(data), piece.ends_document)
    else:
        encode = text_encoder(tokenizer)
        yield from _splice(_encode_spans(_cut_into_spans(pieces), encode), encode)


def _cut_into_spans(pieces: Iterable[Piece]) -> Iterator[_Span]:
    text = ""
    for piece in pieces:
        text += piece.text
        while len(text) > SPAN:
            yield _Span(text[:SPAN], text[SPAN - OVERLAP : SPAN])
            text = text[SPAN - OVERLAP :]
        if piece.ends_document:
            yield _Span(text, "")
            text = ""
    if text:
        raise ValueError("the last piece does not end its document")


def _batches(spans: Iterable[_Span]) -> Iterator[list[_Span]]:
    batch, characters = [], 0
    for span in spans:
        batch.append(span)
        characters += len(span.text)
        if characters >= BATCH or len(batch) == MAX_SPANS_IN_BATCH:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _encode_spans(spans: Iterable[_Span], encode: Encoder) -> Iterator[_Encoded]:
    for batch in _batches(spans):
        overlaps = iter(encode([span.overlap for span in batch if span.overlap]))
        for span, ids in zip(batch, encode([span.text for span in batch]), strict=True):
            yield span, ids, next(overlaps) if span.overlap else ids[:0]


def _splice(encoded: Iterator[_Encoded], encode: Encoder) -> Iterator[Tokens]:
    warned = False
    for span, ids, overlap_ids in encoded:
        given = 0  # how many of `ids` the span before has stood in for
        while span.overlap:
            following, following_ids, next_overlap_ids = next(encoded)
            own_text = span.text.removesuffix(span.overlap)
            seam = _find_seam(ids, overlap_ids, following_ids)
            if seam is not None:
                yield Tokens(ids[given : len(ids) - len(overlap_ids) + seam], len(own_text.encode()), False)
                span, ids, given = following, following_ids, seam
            elif len(span.text) < MAX_JOINED_SPAN:
                # As in a long run of one character, whose tokens depend on where the run began.
                span = following._replace(text=own_text + following.text)
                (ids,) = encode([span.text])
            else:
                if not warned:
                    report(f"warning: a repetitive run of {len(span.text):,} characters is tokenized in parts")
                    warned = True
                yield Tokens(encode([own_text])[0][given:], len(own_text.encode()), False)
                span, ids, given = following, following_ids, 0
            overlap_ids = next_overlap_ids
        yield Tokens(ids[given:], len(span.text.encode()), True)


def _find_seam(before: np.ndarray, overlap: np.ndarray, after: np.ndarray) -> int | None:
    """Where in `overlap` to change from `before`, which ends like it, to `after`, which starts like it."""
    first_agreed = len(overlap) - _common_prefix(before[::-1], overlap[::-1])
    agreed = _common_prefix(after, overlap) - first_agreed
    return first_agreed + agreed // 2 if 2 * agreed > len(overlap) else None


def _common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def text_encoder(tokenizer: PreTrainedTokenizerBase) -> Encoder:
    """Encodes a batch of texts as plain text: nothing added, nothing cut off, and no special token read from it."""

    def encode_in_python(texts: list[str]) -> list[np.ndarray]:
        plain: dict[str, Any] = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return [np.array(tokenizer.encode(text, **plain), np.int32) for text in texts]

    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return encode_in_python
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.model, models.Unigram):
        backend = _with_unspellable_special_tokens(backend)

    def encode_on_all_cores(texts: list[str]) -> list[np.ndarray]:
        # transformers sets these three at each call of its own, too.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    return encode_on_all_cores


@lru_cache(maxsize=1)  # it takes up to seconds, and each pass over a corpus asks again
def _with_unspellable_special_tokens(backend: Tokenizer) -> Tokenizer:
    """A Unigram model such as T5's has `</s>` among its pieces, and would find it in the text by itself."""
    saved = json.loads(backend.to_str())
    pieces = saved["model"]["vocab"]
    for token in saved["added_tokens"]:
        if token["special"] and token["id"] < len(pieces):
            token["content"] = pieces[token["id"]][0] = NONCHARACTER + token["content"]
    return Tokenizer.from_str(json.dumps(saved))
