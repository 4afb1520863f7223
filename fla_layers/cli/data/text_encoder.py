"""Encode a batch of texts as plain text: nothing added, nothing cut off, and no special token read from it."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

Encoder = Callable[[list[str]], list[np.ndarray]]

NONCHARACTER = "\U0010ffff"


def text_encoder(tokenizer: PreTrainedTokenizerBase) -> Encoder:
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
