"""The differences between the supported releases of transformers."""

from dataclasses import fields
from inspect import signature
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

# The name under which `generate` passes the cache in, and looks for it in the output.
CACHE_NAME = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"
# generate takes these for stop strings and assistants, and then hands them on to the model.
TOKENIZER_ARGUMENTS = ("tokenizer", "assistant_tokenizer")


def cache_name(model: PreTrainedModel) -> str:
    """In older releases, Mamba's models have a name of their own."""
    is_mamba = CACHE_NAME != "cache" and "cache_params" in signature(type(model).forward).parameters
    return "cache_params" if is_mamba else CACHE_NAME


def either_cache(cache: Any, past_key_values: Any) -> Any:
    if cache is not None and past_key_values is not None:
        raise ValueError("got both cache and past_key_values, expected one: they are two names for the same argument")
    return past_key_values if cache is None else cache


def mask_length(mask: Tensor | None, options: GenerationConfig, default: int) -> int:
    """Newer releases of `generate` drop a mask of all ones, and keep only its length."""
    return getattr(options, "_mask_length", default) if mask is None else mask.shape[1]


def enable_checkpointing(model: PreTrainedModel) -> None:
    """Newer releases have renamed the method, and warn at the old name."""
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
