"""Makes transformers' `generate` use this package's cache, and replay its steps."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList

from fla_layers.layers.caches.static import refuse_other_use
from fla_layers.models.cache import ExportableCache, FLACache
from fla_layers.models.compat import CACHE_NAME, TOKENIZER_ARGUMENTS, either_cache
from fla_layers.models.generation.continuation import Prompt, fit_cache, start_over
from fla_layers.models.generation.replay import RunAhead, StepReplay, obstacle_in_model, wants_replay
from fla_layers.models.inputs import IGNORED_ARGUMENTS, check_other_arguments
from fla_layers.runtime.checks import check_integers

_PER_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
# A replayed step needs no others.
_USUAL_INPUTS = (*_PER_TOKEN_INPUTS, *TOKENIZER_ARGUMENTS, CACHE_NAME, "use_cache", "logits_to_keep")
_LOOP_ARGUMENTS = ("logits_processor", "stopping_criteria", "streamer")


class FLAGenerationMixin(GenerationMixin):
    if TYPE_CHECKING:
        device: Any

        def new_cache(self, rollback: int = 0) -> FLACache: ...

        def get_input_embeddings(self) -> Any: ...

        def __call__(self, **inputs: Any) -> Any: ...

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        others = {name: value for name, value in model_kwargs.items() if name not in ("cuda_graph", *IGNORED_ARGUMENTS)}
        super()._validate_model_kwargs(others)  # type: ignore[misc]

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"cache_implementation is {generation_config.cache_implementation!r}, expected None: "
                "this model brings its own cache"
            )
        check_other_arguments({name: model_kwargs.pop(name, None) for name in IGNORED_ARGUMENTS})
        cache = either_cache(model_kwargs.pop("cache", None), model_kwargs.pop("past_key_values", None))
        if isinstance(cache, ExportableCache):
            refuse_other_use()
        if cache is not None:
            if generation_config.use_cache is False:
                raise ValueError("use_cache is False, expected True when generate is given a cache")
            model_kwargs[CACHE_NAME] = cache
            super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        elif generation_config.use_cache is not False:
            model_kwargs[CACHE_NAME] = self.new_cache()
            model_kwargs[CACHE_NAME].is_private = not generation_config.return_dict_in_generate
        if generation_config.is_assistant and CACHE_NAME in model_kwargs:
            model_kwargs[CACHE_NAME].serves_assistant = True
            model_kwargs[CACHE_NAME].activate_past_recording((generation_config.max_new_tokens or 0) + 1)

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Positions would only mark packing, and searching them waits for the device."""

    def _sample(  # type: ignore[override]
        self, input_ids: Tensor, *, generation_config: GenerationConfig, cuda_graph: bool | None = None, **kwargs: Any
    ) -> Any:
        """Greedy search and sampling. transformers hands `step_replay` on to each step."""
        sample: Any = super()._sample  # type: ignore[misc]
        if not wants_replay(cuda_graph, lambda: obstacle_in_model(self) or _obstacle(generation_config, kwargs)):
            return sample(input_ids, generation_config=generation_config, **kwargs)
        max_steps = generation_config.max_length - input_ids.shape[1] - 1  # the last token is never fed back
        with closing(StepReplay(self, max_steps, required=bool(cuda_graph))) as replay:
            # A step too many would show in a cache that is kept, and a streamer might change the model.
            if kwargs[CACHE_NAME].is_private and kwargs.get("streamer") is None:
                kwargs["stopping_criteria"] = StoppingCriteriaList([*kwargs["stopping_criteria"], RunAhead(replay)])
            return sample(input_ids, generation_config=generation_config, step_replay=replay, **kwargs)

    def _embed_ids(self, ids: Tensor) -> Tensor:
        return self.get_input_embeddings()(ids.to(self.device))

    def _prefill(  # type: ignore[override]
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        is_first_iteration: bool = True,
    ) -> Any:
        """transformers' own chunks leave out embeddings and, in older releases, repeat the cached tokens."""
        cache = model_kwargs.get(CACHE_NAME)
        if not isinstance(cache, FLACache):
            return super()._prefill(input_ids, generation_config, model_kwargs, is_first_iteration)  # type: ignore[misc,arg-type]
        prompt = Prompt.of(input_ids, generation_config, model_kwargs)
        fit_cache(cache, prompt, self._embed_ids)
        inputs = self.prepare_inputs_for_generation(
            input_ids, prompt.length - cache.seen_tokens, is_first_iteration=is_first_iteration, **model_kwargs
        )
        for chunk in _chunks(inputs, generation_config.prefill_chunk_size):
            outputs = self(**chunk, return_dict=True)
        return outputs

    def _get_candidate_generator(  # type: ignore[override]
        self, generation_config: GenerationConfig, input_ids: Tensor, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """Starts assisted decoding, which has no prefill."""
        wants_replay(model_kwargs.pop("cuda_graph", None), lambda: "assisted decoding feeds several tokens at once")
        create: Any = super()._get_candidate_generator  # type: ignore[misc]
        generator = create(generation_config, input_ids, model_kwargs=model_kwargs, **kwargs)
        cache, guess = model_kwargs[CACHE_NAME], generator.get_candidates
        if not isinstance(cache, FLACache):
            return generator
        prompt = Prompt.of(input_ids, generation_config, model_kwargs)
        if prompt.tokens is not input_ids or not prompt.is_whole:
            raise ValueError(
                "assisted decoding got embeddings or only new tokens, expected the whole text as input_ids"
            )
        if generation_config.output_hidden_states and cache.seen_tokens:
            start_over(cache, "assisted decoding returns the hidden states of all tokens")
        fit_cache(cache, prompt, self._embed_ids)

        def guess_and_allow_rollback(text: Tensor, **options: Any) -> Any:
            longer, logits = guess(text, **options)
            cache.activate_past_recording(longer.shape[1] - text.shape[1])
            return longer, logits

        generator.get_candidates = guess_and_allow_rollback
        return generator

    def prepare_inputs_for_generation(  # type: ignore[override]
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,  # generate looks for this name in the signature
        cuda_graph: bool | None = None,
        step_replay: StepReplay | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        wants_replay(cuda_graph, lambda: "only greedy search and sampling replay their steps")  # `_sample` takes it
        for name in TOKENIZER_ARGUMENTS:
            kwargs.pop(name, None)
        if isinstance(cache := kwargs.get(CACHE_NAME), FLACache) and inputs_embeds is None:
            unread = input_ids.shape[1] - cache.seen_tokens
            # Assisted decoding's first call asks for all tokens, and a recurrent state would count some twice.
            if unread > 0 and next_sequence_length is None:
                next_sequence_length = unread
        if step_replay is not None and not kwargs.get("is_first_iteration"):
            # The GPU idles until the replay, so this does as little as it can.
            return {
                "input_ids": input_ids[:, -1:].to(step_replay.device),
                CACHE_NAME: cache,
                "step_replay": step_replay,
            }
        prepare: Any = super().prepare_inputs_for_generation  # type: ignore[misc]
        return prepare(input_ids, next_sequence_length=next_sequence_length, inputs_embeds=inputs_embeds, **kwargs)


def _obstacle(options: GenerationConfig, arguments: dict[str, Any]) -> str | None:
    """To replaying the steps of a call of `_sample`."""
    cache = arguments.get(CACHE_NAME)
    if not isinstance(cache, FLACache):
        return "there is no FLACache"
    if any(layer.rollback for layer in cache.layers):
        return "the cache has a rollback"
    if options.output_hidden_states:
        return "output_hidden_states is True"
    for name, value in arguments.items():
        if value is not None and value is not False and name not in (*_USUAL_INPUTS, *_LOOP_ARGUMENTS):
            return f"generate got {name}"
    return None


def _chunks(inputs: dict[str, Any], size: int | None) -> Iterator[dict[str, Any]]:
    if size is None:
        yield inputs
        return
    check_integers(1, prefill_chunk_size=size)
    per_token = {name: inputs[name] for name in _PER_TOKEN_INPUTS if inputs.get(name) is not None}
    time = min(x.shape[1] for x in per_token.values())  # the mask covers the cached tokens too
    for start in range(0, time, size):
        yield inputs | {name: x[:, -time:][:, start : start + size] for name, x in per_token.items()}
