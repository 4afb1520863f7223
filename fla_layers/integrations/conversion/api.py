"""Builds our model around copies of a source model's weights."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor, nn

from fla_layers.integrations.conversion.entries import entry_for
from fla_layers.integrations.conversion.refusals import check_source, refusal
from fla_layers.integrations.conversion.source import attention_layers, model_options, weights_outside_attention
from fla_layers.integrations.conversion.starts import start_mixer
from fla_layers.layers.registry import MixerEntry
from fla_layers.models import FLAConfig, FLAForCausalLM


def convert_model(model: nn.Module, mixers: Sequence[MixerEntry] = ("cascade",)) -> FLAForCausalLM:
    """Makes an `FLAForCausalLM` of a Llama-style model of transformers, which stays as it is.

    The result has copies of the weights, with their dtype, device and ties, and the token ids and generation config.
    With only `"cascade"` it gives the source's logits. A recurrent mixer starts from the projections of the attention
    that it replaces, and needs training.

    Args:
        model: A language model of the type llama, mistral, ministral, qwen2, qwen3 or smollm3. It may be patched.
        mixers: As in `FLAConfig`, of "cascade", "neighborhood", "gla", "gated_delta", "kda" and "mamba2". Options that
            an entry leaves out follow the source.

    Raises:
        ValueError: It names the option, the module or the mixer that cannot be converted.
    """
    source: Any = model
    check_source(source)
    options, attentions = model_options(source), attention_layers(source)
    FLAConfig(**options, mixers=cast(Any, mixers))  # checks the entries
    try:
        entries = [entry_for(mixers[index % len(mixers)], attention) for index, attention in enumerate(attentions)]
        with torch.device("meta"):
            converted = FLAForCausalLM(FLAConfig(**options, mixers=_shortest_period(entries)))
        for block, attention in zip(converted.model.layers, attentions, strict=True):
            start_mixer(block.attn, attention)
        _copy_weights(weights_outside_attention(source), converted)
    except ValueError as error:
        raise refusal(source, str(error)) from None
    for weight in converted.parameters():
        vars(weight)["_is_hf_initialized"] = True  # as after loading, so that `init_weights` leaves it alone
    converted.generation_config = deepcopy(source.generation_config)
    converted.generation_config.cache_implementation = None  # it names a cache of transformers, and we have our own
    return converted.train(source.training)


def _shortest_period(entries: list[MixerEntry]) -> list[MixerEntry]:
    """A config's list repeats to the depth."""
    return next(entries[:n] for n in range(1, len(entries) + 1) if entries[n:] == entries[:-n])


def _copy_weights(weights: dict[str, Tensor], model: Any) -> None:
    shapes = {name: list(weight.shape) for name, weight in model.state_dict().items()}
    for name, weight in weights.items():
        if shapes.get(name) != list(weight.shape):
            raise ValueError(
                f"{name} has the shape {list(weight.shape)}, expected {shapes.get(name, 'no such weight')}"
            )
    is_tied = model.config.tie_word_embeddings
    copies = {name: x.detach().clone() for name, x in weights.items() if not (is_tied and name == "lm_head.weight")}
    model.load_state_dict(copies, strict=False, assign=True)
    if is_tied:
        model.lm_head.weight = model.model.embeddings.weight
