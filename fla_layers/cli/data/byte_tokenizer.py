"""A tokenizer that needs no training: an id is a byte of UTF-8, and 256 ends a document."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

END_OF_TEXT = "<|endoftext|>"


def byte_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def ids_are_bytes(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether `tokenizer` encodes plain text as the byte tokenizer does, wherever it was loaded from."""
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or tokenizer.vocab_size != 256:
        return False
    given, ours = (json.loads(each.backend_tokenizer.to_str()) for each in (tokenizer, byte_tokenizer()))
    same_steps = all(given[step] == ours[step] for step in ("normalizer", "pre_tokenizer", "model"))
    return same_steps and all(token["special"] for token in given["added_tokens"])
