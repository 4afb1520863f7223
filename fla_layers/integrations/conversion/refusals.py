"""Finds what a source model does that its conversion would not."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fla_layers.integrations.patching.swaps import HUB_KERNEL, foreign_method
from fla_layers.layers.parts.rotary import ROPE_SCALINGS
from fla_layers.models.generation.replay import is_foreign_hook
from fla_layers.runtime.checks import FLOAT_DTYPES

# By `model_type`, how the names of its classes start. Their blocks differ from ours only in attention's options.
FAMILIES = {
    "llama": "Llama",
    "ministral": "Ministral",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
}
# By the last part of a module's name, how that of its class ends.
_OWN_CLASSES = {
    "": "ForCausalLM",
    "model": "Model",
    "self_attn": "Attention",
    "mlp": "MLP",
    "rotary_emb": "RotaryEmbedding",
}
_TORCH_CLASSES = {"embed_tokens": nn.Embedding, "layers": nn.ModuleList, "lm_head": nn.Linear}
# With any other value, the source computes something that our model has no option for.
_ONLY_VALUES = {"mlp_bias": False, "attention_dropout": 0.0, "is_causal": True}
_MERGE = "merge adapters first, with merge_and_unload()"


def refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"cannot convert {type(model).__name__}: {reason}")


def check_source(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        advice = f": {_MERGE}" if hasattr(model, "peft_config") else ""
        raise TypeError(f"model is a {type(model).__name__}, expected a language model of transformers{advice}")
    if reason := _obstacle_in_config(model.config) or _obstacle_in_modules(model) or _obstacle_in_weights(model):
        raise refusal(model, reason)


def _obstacle_in_config(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"its model_type is {config.model_type!r}, expected one of {', '.join(FAMILIES)}"
    if getattr(config, "quantization_config", None) is not None:
        return "it has a quantization_config, expected weights that are not quantized"
    if config.hidden_act not in ("silu", "swish"):
        return f"its hidden_act is {config.hidden_act!r}, expected 'silu'"
    for name, only in _ONLY_VALUES.items():
        if getattr(config, name, only) != only:
            return f"its {name} is {getattr(config, name)!r}, expected {only!r}"
    if (kind := config.rope_parameters["rope_type"]) not in ("default", *ROPE_SCALINGS):
        return f"its rope_type is {kind!r}, expected one of default, {', '.join(ROPE_SCALINGS)}"
    attention = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)  # None for "eager"
    if attention is not None and not _is_from_transformers(attention):
        return f"its attn_implementation is {config._attn_implementation!r}, expected one that comes with transformers"
    return None


def _obstacle_in_modules(model: Any) -> str | None:
    for path, module in model.named_modules():
        name, kind = path or "the model", type(module)
        if (expected := _other_class(model.config.model_type, path, kind)) is not None:
            advice = f": {_MERGE}" if kind.__module__.startswith("peft.") else ""
            return f"{name} is a {kind.__module__}.{kind.__name__}, expected {expected}{advice}"
        # The Hub's kernels and accelerate's autocast compute the same, as do the forwards of `patch`.
        if foreign_method(module) is not None and not vars(module).keys() & {HUB_KERNEL, "_original_forward"}:
            return f"the forward of {name} has been replaced, expected that of its class"
        if any(map(_may_change_values, (*module._forward_pre_hooks.values(), *module._forward_hooks.values()))):
            return f"{name} has a forward hook, expected none: the result would not have it"
    return None


def _other_class(family: str, path: str, kind: type) -> str | None:
    """The class that the module at `path` should have, unless it is `kind`."""
    name, start = path.rpartition(".")[2], FAMILIES[family]
    if name == "act_fn":
        is_silu = kind is nn.SiLU or (_is_from_transformers(kind) and kind.__name__ == "SiLUActivation")
        return None if is_silu else "SiLU"
    if plain := nn.Linear if name.endswith("_proj") else _TORCH_CLASSES.get(name):
        return None if kind is plain else f"torch.nn.{plain.__name__}"
    end = "DecoderLayer" if name.isdigit() else "RMSNorm" if name.endswith("norm") else _OWN_CLASSES.get(name)
    if end is None:
        return "no module of that name"
    return None if _is_from_transformers(kind) and kind.__name__ == start + end else f"transformers' {start}{end}"


def _obstacle_in_weights(model: nn.Module) -> str | None:
    for name, weight in model.named_parameters():
        if type(weight) is not nn.Parameter or weight.dtype not in FLOAT_DTYPES:
            found = f"a {type(weight).__name__} of {weight.dtype}"
            return f"{name} is {found}, expected a weight that is neither quantized nor sharded"
        if weight.is_meta:
            return f"{name} is on the meta device, expected weights that are loaded and not offloaded"
    if len(devices := sorted({str(weight.device) for weight in model.parameters()})) > 1:
        return f"its weights are on {' and '.join(devices)}, expected one device"
    return None


def _is_from_transformers(code: Any) -> bool:
    return getattr(code, "__module__", "").startswith("transformers.")


def _may_change_values(hook: Callable[..., Any]) -> bool:
    """Gradient checkpointing leaves a hook on the embeddings that only asks for gradients."""
    asks_for_gradients = _is_from_transformers(hook) and getattr(hook, "__name__", "") == "make_inputs_require_grads"
    return is_foreign_hook(hook) and not asks_for_gradients
