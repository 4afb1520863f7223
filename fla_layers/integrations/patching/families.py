"""The models that `patch` knows, by their `model_type`."""

from typing import Any, NamedTuple

from fla_layers.integrations.patching.delta_rules import GATED_DELTA, INTERLEAVED_GATED_DELTA, JOINED_GATED_DELTA, KDA
from fla_layers.integrations.patching.mixers import Recurrence
from fla_layers.integrations.patching.state_spaces import MAMBA2, SCALED_MAMBA2


class Family(NamedTuple):
    """What cannot be read from a model's modules.

    Attributes:
        recurrence: That of the modules with a `conv1d`. None for Llama-style models.
        logits_factor, logits_divisor: The decoder's attribute, or the config's, that scales the logits.
        drops_keywords: Whether the head may keep other keyword arguments than its own from the decoder.
    """

    recurrence: Recurrence | None = None
    logits_factor: str | None = None
    logits_divisor: str | None = None
    drops_keywords: bool = False

    def logits_scale(self, model: Any) -> float:
        factor = 1 if self.logits_factor is None else getattr(model.base_model, self.logits_factor)
        return factor if self.logits_divisor is None else factor / getattr(model.config, self.logits_divisor)


_LLAMA_STYLE = (
    "gemma", "gemma2", "gemma3_text", "llama", "ministral", "mistral", "mixtral", "olmo2", "olmo3", "phi3", "qwen2",
    "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip

FAMILIES = {
    "qwen3_5": Family(JOINED_GATED_DELTA),
    "qwen3_5_text": Family(JOINED_GATED_DELTA),
    "qwen3_5_moe": Family(JOINED_GATED_DELTA),
    "qwen3_5_moe_text": Family(JOINED_GATED_DELTA),
    "lara_mini": Family(JOINED_GATED_DELTA),
    "qwen3_next": Family(INTERLEAVED_GATED_DELTA),
    "olmo_hybrid": Family(GATED_DELTA),
    "kimi_linear": Family(KDA),
    "bailing_hybrid": Family(KDA),
    "granitemoehybrid": Family(MAMBA2, logits_divisor="logits_scaling"),
    "nemotron_h": Family(MAMBA2),
    "bamba": Family(MAMBA2),
    "zamba2": Family(MAMBA2),
    "mamba2": Family(MAMBA2, drops_keywords=True),
    "falcon_h1": Family(SCALED_MAMBA2, logits_factor="lm_head_multiplier"),
    "granite": Family(logits_divisor="logits_scaling"),
    **dict.fromkeys(_LLAMA_STYLE, Family()),
}


def is_hybrid(model: Any) -> bool:
    """Whether `model` is of a family with recurrent layers."""
    return FAMILIES.get(model.config.model_type, Family()).recurrence is not None
