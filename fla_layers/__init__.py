"""Linear recurrences, cascade attention and sparse attention as PyTorch layers and Hugging Face models.

Names load on first use, so a program that needs only ops and layers never imports transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fla_layers._import_hook import import_alongside

if TYPE_CHECKING:
    from fla_layers.integrations import convert_model, patch, shared_prefix_generate, shared_prefix_logprobs, unpatch
    from fla_layers.layers import (
        CascadeAttention,
        CompressedSparseAttention,
        ContextGroup,
        GatedDeltaNet,
        GatedLinearAttention,
        GatedRMSNorm,
        HeavilyCompressedAttention,
        KimiDeltaAttention,
        Mamba2,
        MiniMaxSparseAttention,
        Mixer,
        NeighborhoodAttention,
        RecurrentMixer,
        ShortConvolution,
        register_mixer,
    )
    from fla_layers.models import (
        FLACache,
        FLAConfig,
        FLAForCausalLM,
        FLAForSequenceClassification,
        FLAForTokenClassification,
        FLAModel,
        PrefixCache,
        load_fla_checkpoint,
    )

__all__ = [
    "CascadeAttention",
    "CompressedSparseAttention",
    "ContextGroup",
    "FLACache",
    "FLAConfig",
    "FLAForCausalLM",
    "FLAForSequenceClassification",
    "FLAForTokenClassification",
    "FLAModel",
    "GatedDeltaNet",
    "GatedLinearAttention",
    "GatedRMSNorm",
    "HeavilyCompressedAttention",
    "KimiDeltaAttention",
    "Mamba2",
    "MiniMaxSparseAttention",
    "Mixer",
    "NeighborhoodAttention",
    "PrefixCache",
    "RecurrentMixer",
    "ShortConvolution",
    "convert_model",
    "load_fla_checkpoint",
    "patch",
    "register_mixer",
    "shared_prefix_generate",
    "shared_prefix_logprobs",
    "unpatch",
]


def __getattr__(name: str) -> Any:
    if name in ("ops", "layers", "models"):
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        packages = (import_module(f"{__name__}.{package}") for package in ("layers", "models", "integrations"))
        return getattr(next(package for package in packages if name in package.__all__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Importing the models registers them with the Auto classes.
import_alongside(f"{__name__}.models", trigger="transformers")
