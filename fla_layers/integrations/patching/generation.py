"""`generate` with its steps replayed as a CUDA graph. The loop, the prompt and the cache remain transformers' own."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from fla_layers.integrations.patching.layout import CACHE_NAMES, cache_among
from fla_layers.integrations.patching.recognition import fixed_rope_length, unpatched_layer
from fla_layers.integrations.patching.step_cache import StepCache, obstacle_in_cache
from fla_layers.integrations.patching.swaps import Swap, foreign_method, is_patched
from fla_layers.models.compat import CACHE_NAME, TOKENIZER_ARGUMENTS
from fla_layers.models.generation.replay import MIN_STEPS, StepReplay, obstacle_in_model, wants_replay

# A step needs no other arguments than the token, its position and the cache. Images count only in the prompt.
_USUAL_INPUTS = (
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict",
    "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "mm_token_type_ids",
    "mm_encoder_outputs", *CACHE_NAMES, *TOKENIZER_ARGUMENTS,
)  # fmt: skip
_STEP_METHODS = ("forward", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_AUTOCAST_WRAPPER = "accelerate.utils.operations"
_decoding: ContextVar["Decoding | None"] = ContextVar("decoding", default=None)


def generate(swap: Swap, /, *args: Any, cuda_graph: bool | None = None, **kwargs: Any) -> Any:
    """The settings are the model's `Family`."""
    decoding, recurrence = None, swap.settings.recurrence
    if wants_replay(cuda_graph, lambda: _obstacle_in_code(swap.module, kwargs)):
        decoding = Decoding(swap.module, cuda_graph, is_transposed=bool(recurrence and recurrence.is_transposed))
    before = _decoding.set(decoding)
    try:
        return swap.original(*args, **kwargs)
    finally:
        _decoding.reset(before)
        if decoding is not None:
            decoding.close()


def prefill(swap: Swap, /, *args: Any, **kwargs: Any) -> Any:
    """Here the options are final, and after it each call on the same cache is a step."""
    decoding = current_decoding(swap.module)
    if decoding is None or decoding.has_begun:
        return swap.original(*args, **kwargs)
    inputs, decoding.has_begun = swap.by_name(args, kwargs), True
    options, arguments = inputs["generation_config"], inputs["model_kwargs"]
    steps = options.max_length - inputs["input_ids"].shape[1] - 1  # the last token is never fed back
    is_wanted = wants_replay(decoding.cuda_graph, lambda: _obstacle_in_call(options, arguments))
    output = swap.original(*args, **kwargs)
    if is_wanted and (decoding.cuda_graph or steps >= MIN_STEPS):
        decoding.follow(cache_among(output), steps, arguments.get("attention_mask"))
    return output


def prepare_inputs(swap: Swap, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The GPU idles until the next replay, so this does as little as it can for one."""
    decoding = current_decoding(swap.module)
    if decoding is None or not decoding.is_stepping(kwargs):
        return swap.original(*args, **kwargs)
    ids, positions = (x[..., -1:].to(decoding.device) for x in (args[0], kwargs["position_ids"]))
    return {"input_ids": ids, "position_ids": positions, decoding.cache_name: cache_among(kwargs)}


def current_decoding(model: Any) -> "Decoding | None":
    decoding = None if torch.compiler.is_compiling() else _decoding.get()
    return decoding if decoding is not None and decoding.model is model else None


def _obstacle_in_code(model: Any, arguments: dict[str, Any]) -> str | None:
    """A replayed step gets only a token and its position, so no code but transformers' may prepare it."""
    if arguments.get("custom_generate") is not None:
        return "generate got custom_generate"
    decoder, forward = model.get_decoder(), vars(model).get("forward")
    for module, name in ((decoder, "forward"), *((model, name) for name in _STEP_METHODS)):
        is_theirs = getattr(type(module), name).__module__.startswith("transformers.")
        if not is_theirs or (name != "forward" and foreign_method(module, name) is not None):
            return f"{type(module).__name__} has its own {name}"
    if fixed_rope_length(decoder) is not None:
        return "the rotary frequencies change with the length"
    # accelerate's wrapper for mixed precision changes no input.
    inner = vars(model).get("_original_forward") if getattr(forward, "__module__", "") == _AUTOCAST_WRAPPER else None
    obstacle = obstacle_in_model(model, is_inside_forward=getattr(inner, "static_step", False))
    return obstacle or (unpatched_layer(decoder) if is_patched(decoder) else "the decoder is not patched")


def _obstacle_in_call(options: GenerationConfig, arguments: dict[str, Any]) -> str | None:
    if options.get_generation_mode().value not in ("greedy_search", "sample") or options.is_assistant:
        return "only greedy search and sampling replay their steps"
    for name, value in arguments.items():
        if value is not None and value is not False and name not in _USUAL_INPUTS:
            return f"generate got {name}"
    mask = arguments.get("attention_mask")
    if mask is not None and (mask.ndim != 2 or (mask[:, :-1] > mask[:, 1:]).any()):
        return "attention_mask hides other tokens than left padding"
    return None


class Decoding:
    """One call of `generate`."""

    def __init__(self, model: Any, cuda_graph: bool | None, is_transposed: bool) -> None:
        self.model, self.cuda_graph, self._is_transposed = model, cuda_graph, is_transposed
        self.has_begun = False
        self._cache: Any = None  # transformers', for as long as its steps are replayed
        self._running: tuple[StepReplay, StepCache] | None = None
        self._steps = 0
        self._mask: Tensor | None = None
        self.device, self.cache_name = model.device, CACHE_NAME

    def follow(self, cache: Any, steps: int, mask: Tensor | None) -> None:
        if wants_replay(self.cuda_graph, lambda: obstacle_in_cache(cache)):
            self._cache, self._steps, self._mask = cache, steps, mask

    def is_stepping(self, arguments: dict[str, Any]) -> bool:
        """Whether these arguments of `prepare_inputs_for_generation` ask for a further step."""
        is_step = arguments.get("next_sequence_length") == 1 and arguments.get("position_ids") is not None
        return self._running is not None and is_step and cache_among(arguments) is self._cache

    def claim(self, inputs: dict[str, Any]) -> bool:
        """Whether a call is a step to replay: a logits processor may call the model too. Others on the cache end it."""
        if not self.has_begun:
            self._give_up("assisted decoding feeds several tokens at once")
        if self._cache is None or cache_among(inputs) is not self._cache:
            return False
        ids = inputs.get("input_ids")
        if ids is not None and ids.shape[1] == 1 and inputs.get("position_ids") is not None:
            return True
        self._give_up("a step came without one token and its position for each row")
        return False

    def _give_up(self, obstacle: str) -> None:
        self.close()
        if self.cuda_graph:
            raise ValueError(f"cuda_graph is True, but {obstacle}")

    def step(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        ids = inputs["input_ids"]
        if self._running is None:
            padding = ids.new_zeros(len(ids)) if self._mask is None else (self._mask == 0).sum(1).to(ids.device)
            cache = StepCache(self._cache, padding.long(), self._is_transposed)
            self._running = StepReplay(self.model, self._steps, required=bool(self.cuda_graph)), cache
            self.cache_name = next(name for name in CACHE_NAMES if inputs.get(name) is not None)
        replay, cache = self._running
        step = {"input_ids": ids, "position_ids": inputs["position_ids"], self.cache_name: cache}
        output = replay.step(partial(self._forward, forward), step, cache)
        cache.seen_tokens += 1
        return output

    def _forward(self, forward: Callable[..., Any], **step: Any) -> Any:
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            step["output_router_logits"] = False
        step[self.cache_name].begin_step()
        output = forward(**step, use_cache=True, return_dict=True)
        return type(output)(logits=output.logits, **{name: self._cache for name in output if name in CACHE_NAMES})

    def close(self) -> None:
        if self._running is not None:
            replay, cache = self._running
            replay.close()
            cache.give_back()
        self._cache = self._running = None
