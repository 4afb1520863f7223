"""What is known to stand in the way of sharing prefixes before the model has run."""

import inspect
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation import GenerationMode

from fla_layers.integrations.patching.recognition import ATTENDING, RECURRENT
from fla_layers.layers.checks import MASK_DTYPES, check_mask_values
from fla_layers.models.shared_prefix.errors import CannotSharePrefixes, refusal
from fla_layers.runtime.checks import INDEX_DTYPES, check_dtype, check_shape

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
# The arguments of `generate` that change nothing in how the prompt is read.
_LOOP_ARGUMENTS = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "tokenizer",
    "logits_to_keep",
)

_IN_HYBRIDS = (*RECURRENT, "mlp", "moe")

_NO_GUESSES = "guessed tokens are not checked against a shared cache"
_NO_ROWS = "the prompt is not computed row by row"
_CALLS_THE_MODEL = "it calls the model on other text"
# Each option's harmless values, and what is wrong with the others.
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "use_cache": ((True,), "the cache is what the rows share. Passing use_cache=True overrides a saved False"),
    "cache_implementation": ((None, "dynamic"), "shared prefixes need their own cache"),
    "prefill_chunk_size": ((None,), "the prompt is read in one pass"),
    "output_attentions": ((None, False), "no attention matrix is formed"),
    "output_hidden_states": ((None, False), _NO_ROWS),
    "prompt_lookup_num_tokens": ((None,), _NO_GUESSES),
    "assistant_early_exit": ((None,), _NO_GUESSES),
    "use_mtp": ((None, False), _NO_GUESSES),
    "guidance_scale": ((None, 1), _CALLS_THE_MODEL),
    "token_healing": ((None, False), _CALLS_THE_MODEL),
}


def all_modules(model: Any) -> list[Any]:
    """Several times as fast as `model.modules()`, whose generators nest."""
    found, seen = [model], {model, None}
    for module in found:
        for part in module._modules.values():
            if part not in seen:
                seen.add(part)
                found.append(part)
    return found


def language_model(model: Any) -> Any:
    """`model` itself, or the one inside a wrapper such as PEFT's."""
    for module in model.modules() if hasattr(model, "modules") else ():
        if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
            return module
    raise TypeError(f"model is a {type(model).__name__}, expected a transformers model that can generate")


def check_adapters(model: Any) -> None:
    adapters = vars(language_model(model)).get("peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        raise refusal(model, "its adapter looks for alora_invocation_tokens in each row")


def check_batch(input_ids: Tensor, attention_mask: Tensor | None) -> None:
    check_dtype("input_ids", input_ids, INDEX_DTYPES)
    check_shape("input_ids", input_ids, batch=None, time=None)
    if input_ids.numel() == 0:
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}, expected at least one row and one token")
    if (lowest := int(input_ids.min())) < 0:
        raise ValueError(f"input_ids holds {lowest}, expected ids of at least 0")
    if attention_mask is not None:
        check_dtype("attention_mask", attention_mask, MASK_DTYPES)
        check_shape("attention_mask", attention_mask, batch=input_ids.shape[0], time=input_ids.shape[1])
        check_mask_values(attention_mask)


def checked_options(model: Any, generate_kwargs: dict[str, Any]) -> GenerationConfig:
    """The options in force, whether they come as arguments, in `generation_config` or from the model."""
    arguments = {name: value for name, value in generate_kwargs.items() if name not in _LOOP_ARGUMENTS}
    options, others = model._prepare_generation_config(arguments.pop("generation_config", None), **arguments)
    for name, (harmless, reason) in _OPTIONS.items():
        if (value := getattr(options, name, None)) not in harmless:
            raise CannotSharePrefixes(f"{name} is {value!r}, expected {harmless[-1]!r}: {reason}")
    for name, value in others.items():
        if value is not None and value is not False:
            raise CannotSharePrefixes(f"got {name}, expected only input_ids, attention_mask and options of decoding")
    if (mode := options.get_generation_mode()) not in _MODES:
        raise CannotSharePrefixes(f"the options ask for {mode.value}, expected greedy search, sampling or beam search")
    return options


def check_architecture(model: Any, is_hybrid: bool) -> None:
    """Tokens must meet only in causal softmax attention and, if `is_hybrid`, in a recurrence that `patch` knows.

    What only a forward pass shows is refused there.
    """
    if model.config.is_encoder_decoder:
        raise refusal(model, "it is an encoder-decoder")
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention", *(_IN_HYBRIDS if is_hybrid else ())}:
        raise refusal(model, f"it has layers of type {', '.join(sorted(others))}")
    if getattr(model, "_is_stateful", False) and not is_hybrid:
        raise refusal(model, "it has recurrent layers that patch does not know")
    if is_hybrid and kinds.isdisjoint(ATTENDING):
        return
    if getattr(config, "alibi", False):
        raise refusal(model, "it uses ALiBi")
    if getattr(config, "attn_temperature_tuning", False):
        raise refusal(model, "it scales queries by their index in the row (attn_temperature_tuning)")
    if not model.base_model._can_set_attn_implementation():
        raise refusal(model, "its layers do not call transformers' attention interface")
    arguments = inspect.signature(model.forward).parameters
    for name in ("position_ids", "logits_to_keep"):
        if name not in arguments:
            raise refusal(model, f"its forward takes no {name}")
