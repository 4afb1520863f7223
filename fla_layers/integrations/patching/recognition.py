"""Tells what a module of transformers' models is."""

import sys
from typing import Any

from torch import nn

from fla_layers.integrations.patching.swaps import is_patched

# Among a config's `layer_types`.
ATTENDING = ("full_attention", "sliding_attention", "hybrid")
RECURRENT = ("linear_attention", "hybrid")


def count_layers(decoder: Any, kinds: tuple[str, ...]) -> int:
    return sum(kind in kinds for kind in (getattr(decoder.config, "layer_types", None) or ())[: len(decoder.layers)])


def modeling_module(module: nn.Module) -> Any:
    """The Python module of transformers' model that defines its class or a base of it, or None."""
    names = (base.__module__ for base in type(module).__mro__)
    return next((sys.modules[name] for name in names if name.startswith("transformers.models.")), None)


def is_mixer(module: nn.Module) -> bool:
    return "conv1d" in module._modules


def is_attention(module: nn.Module) -> bool:
    return "config" in vars(module) and any(base.__name__.endswith("Attention") for base in type(module).__mro__)


def unpatched_layer(decoder: nn.Module) -> str | None:
    """One that was put in since `patch`, or whose forward was, would not know of masks and documents."""
    for module in decoder.modules():
        if (is_mixer(module) or is_attention(module)) and not is_patched(module):
            return f"a {type(module).__name__} is new or has lost its patch, as happens when use_kernels is set"
    return None


def fixed_rope_length(decoder: Any) -> int | None:
    """The length beyond which the rotary frequencies follow a call's longest sequence, or None if they never do."""
    parameters = getattr(decoder.config, "rope_parameters", None) or {}
    by_layer_type = [parameters] if "rope_type" in parameters else parameters.values()
    lengths = [
        x["original_max_position_embeddings"]
        if x["rope_type"] == "longrope"
        else decoder.config.max_position_embeddings
        for x in by_layer_type
        if isinstance(x, dict) and x.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(lengths) if lengths else None
