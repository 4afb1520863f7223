"""Checks and normalises the arguments of a model's forward pass."""

from typing import Any

from torch import Tensor
from transformers.utils import TransformersKwargs

from fla_layers.layers.checks import MASK_DTYPES, boolean_mask, check_none
from fla_layers.runtime.checks import check_dtype, check_shape

# Other models' training loops and tokenizers send these. They can be checked, but change nothing.
IDLE_ARGUMENTS = ("cache_position", "token_type_ids")


def mask_of_new_tokens(attention_mask: Tensor | None, x: Tensor, past_tokens: int) -> Tensor | None:
    """The mask may cover the cached tokens too, but only the columns of `x` matter."""
    if attention_mask is None:
        return None
    batch, time = x.shape[:2]
    check_dtype("attention_mask", attention_mask, MASK_DTYPES)
    if attention_mask.shape != (batch, time):
        check_shape("attention_mask", attention_mask, batch=batch, time=past_tokens + time)
        attention_mask = attention_mask[:, past_tokens:]
    return boolean_mask(attention_mask.to(x.device), x, may_wait=True)


def loss_mask(indexer_loss_mask: Tensor, x: Tensor) -> Tensor:
    check_dtype("indexer_loss_mask", indexer_loss_mask, MASK_DTYPES)
    return boolean_mask(indexer_loss_mask.to(x.device), x, "indexer_loss_mask", may_wait=True)


def check_other_arguments(kwargs: dict[str, Any]) -> None:
    """Lets through what transformers hands to every model, unless it asks for something this one cannot do."""
    for name, value in kwargs.items():
        if value is not None and name not in TransformersKwargs.__optional_keys__ and name not in IDLE_ARGUMENTS:
            raise TypeError(f"forward got the unknown argument {name!r}")
    if (types := kwargs.get("token_type_ids")) is not None:
        check_dtype("token_type_ids", types, MASK_DTYPES)
        check_none(types != 0, "token_type_ids is not all zeros, expected zeros or None: the model has no token types")
    if kwargs.get("output_attentions"):
        raise ValueError("output_attentions is True, expected False: the mixers never form an attention matrix")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal is False, expected True: the mixers only look back")
