"""Makes transformers' `generate` use this package's cache."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from fla_layers.models.cache import FLACache
from fla_layers.models.compat import CACHE_NAME, TOKENIZER_ARGUMENTS, either_cache


class FLAGenerationMixin(GenerationMixin):
    if TYPE_CHECKING:

        def new_cache(self, rollback: int = 0) -> FLACache: ...

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"cache_implementation is {generation_config.cache_implementation!r}, expected None: "
                "this model brings its own cache"
            )
        cache = either_cache(model_kwargs.pop("cache", None), model_kwargs.pop("past_key_values", None))
        if isinstance(cache, FLACache) and cache.seen_tokens and not generation_config.is_assistant:
            obstacle = _obstacle_to_reuse(cache, model_kwargs.get("attention_mask"), generation_mode)
            if obstacle:
                raise ValueError(f"cache cannot be continued: {obstacle}. Pass the whole text without it")
        if cache is not None:
            if generation_config.use_cache is False:
                raise ValueError("use_cache is False, expected True when generate is given a cache")
            model_kwargs[CACHE_NAME] = cache
            super()._prepare_cache_for_generation(generation_config, model_kwargs, generation_mode, *args, **kwargs)  # type: ignore[misc]
        elif generation_config.use_cache is not False:
            model_kwargs[CACHE_NAME] = self.new_cache()
            if generation_config.is_assistant:
                model_kwargs[CACHE_NAME].activate_past_recording()

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Positions would only mark packing, and searching them waits for the device."""

    def prepare_inputs_for_generation(  # type: ignore[override]
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,  # generate looks for this name in the signature
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Refuses to feed tokens that the cache holds already: a recurrent state would count them twice."""
        for name in TOKENIZER_ARGUMENTS:
            kwargs.pop(name, None)
        prepare: Any = super().prepare_inputs_for_generation  # type: ignore[misc]
        inputs = prepare(input_ids, next_sequence_length=next_sequence_length, inputs_embeds=inputs_embeds, **kwargs)
        cache, mask = inputs.get(CACHE_NAME), inputs.get("attention_mask")
        if isinstance(cache, FLACache):
            tokens = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
            nothing_new = next_sequence_length is not None and next_sequence_length < 1
            if nothing_new or (mask is not None and mask.shape[1] != cache.seen_tokens + tokens.shape[1]):
                raise ValueError(
                    f"input_ids does not continue the cache, expected its {cache.seen_tokens} tokens, then new ones"
                )
        return inputs


def _obstacle_to_reuse(cache: FLACache, mask: Tensor | None, mode: GenerationMode) -> str | None:
    """Why continuing from `cache` would differ from starting afresh."""
    if cache.holds_beams:
        return "it holds the running beams of a search, not the sequences returned"
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"{mode.value} cannot start from a cache"
    if mask is not None and len(mask) != cache.batch_size:
        return f"it has {cache.batch_size} rows, not {len(mask)}"
    none = [0] * cache.batch_size
    hidden = none if mask is None else (mask[:, : cache.seen_tokens] == 0).sum(1).tolist()
    if hidden != (none if cache.masked_tokens is None else cache.masked_tokens.tolist()):
        return "attention_mask differs from the one it was made with, and a state cannot forget padding it has read"
    return None
