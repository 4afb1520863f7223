"""Keep the ids in a model's configs in step with its tokenizer."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from fla_layers.cli.data.tokenizing import start_token

OPTIONS_WITH_IDS = (
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
)


def record_training_tokens(model: Any, tokenizer: PreTrainedTokenizerBase, new_vocabulary: bool) -> None:
    """Name in both configs the tokens that training starts and ends a document with."""
    if new_vocabulary:
        model.config.eos_token_id = None
        for option in OPTIONS_WITH_IDS:
            setattr(model.generation_config, option, None)
    for config in (model.config, model.generation_config):
        config.bos_token_id = start_token(tokenizer)
        if tokenizer.pad_token_id is not None or new_vocabulary:
            config.pad_token_id = tokenizer.pad_token_id
        # A list that has it is meant for this tokenizer, as a chat model's with its end of turn.
        if tokenizer.eos_token_id not in _as_list(config.eos_token_id):
            config.eos_token_id = tokenizer.eos_token_id


def end_ids(model: Any, tokenizer: PreTrainedTokenizerBase, own_tokenizer: bool) -> list[int]:
    """What ends a generated text: the tokenizer's end-of-text token, and those that the model names."""
    ids = _as_list(model.generation_config.eos_token_id)
    if not own_tokenizer:  # fla's default of 2 is "#" to GPT-2's tokenizer
        ids = [each for each in ids if each in tokenizer.added_tokens_decoder]
    return list(dict.fromkeys(ids + _as_list(tokenizer.eos_token_id)))


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])
