"""How each kind of model is given a prefix tree, and then the tokens that follow it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from fla_layers.layers.parts.positions import has_gaps
from fla_layers.models.cache import FLACache
from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.generation.replay import StepReplay
from fla_layers.models.shared_prefix.attention import TreeAttention, cascade_attention_in, switch_for_recomputation
from fla_layers.models.shared_prefix.cache import SharedPrefixCache
from fla_layers.models.shared_prefix.refusals import check_llama_style, refusal
from fla_layers.models.shared_prefix.walk import TreeWalk


class FLARoute:
    """The blocks walk the tree themselves, and leave an ordinary `FLACache`."""

    def installed(self, replay: StepReplay | None = None) -> AbstractContextManager[None]:
        self._replay = replay
        return nullcontext()

    def tree_arguments(self, walk: TreeWalk, mask: Tensor, longest: int) -> dict[str, Any]:
        return {"tree_walk": walk, "use_cache": False}

    def prepare_backward(self) -> None:
        """The walk is among the arguments of a block that is run again."""

    def cache_after(self, walk: TreeWalk, input_ids: Tensor, mask: Tensor) -> FLACache:
        cache = FLACache(walk.caches)
        cache.record(input_ids, mask)
        return cache

    def step_arguments(self) -> dict[str, Any]:
        return {"attention_mask": None, "step_replay": self._replay}


class LlamaRoute:
    """The attention function walks the tree."""

    def __init__(self, model: Any) -> None:
        check_llama_style(model)
        self._model = model
        self._cache = SharedPrefixCache()

    @contextmanager
    def installed(self, replay: StepReplay | None = None) -> Iterator[None]:
        patched = vars(self._model).get("forward")
        with cascade_attention_in(self._model):
            if replay is not None:
                vars(self._model)["forward"] = self._replaying(self._model.forward, replay)
            try:
                yield
            finally:
                self._cache.is_open = False
                if replay is not None and patched is not None:
                    vars(self._model)["forward"] = patched
                elif replay is not None:
                    del vars(self._model)["forward"]

    def _replaying(self, forward: Callable[..., Any], replay: StepReplay) -> Callable[..., Any]:
        @wraps(forward)  # generate reads the signature
        def step(*args: Any, **inputs: Any) -> Any:
            if args or inputs.get("cascade") is not self._cache:
                return forward(*args, **inputs)
            return replay.step(forward, inputs)

        return step

    def tree_arguments(self, walk: TreeWalk, mask: Tensor, longest: int) -> dict[str, Any]:
        self._attention = TreeAttention(walk, longest, has_gaps=bool(has_gaps(mask)))
        arguments = {"position_ids": walk.positions, "cascade": self._attention, "use_cache": walk.keep_caches}
        # With neither a cache nor a mask, transformers would take each step back in position for a new document.
        if walk.keep_caches:
            return arguments | {CACHE_NAME: self._cache}
        return arguments | {"attention_mask": torch.ones_like(walk.positions)}

    def prepare_backward(self) -> None:
        self._check_all_layers_attended()
        switch_for_recomputation(self._attention)

    def cache_after(self, walk: TreeWalk, input_ids: Tensor, mask: Tensor) -> SharedPrefixCache:
        self._check_all_layers_attended()
        config = self._model.config.get_text_config(decoder=True)
        # Without layer types, transformers' own cache keeps only so many keys, whatever the masks say.
        windows = {rule.window for rule in self._attention.rules}
        for name in () if getattr(config, "layer_types", None) else ("sliding_window", "attention_chunk_size"):
            if (size := getattr(config, name, None)) and size < self._attention.longest and windows != {size}:
                raise refusal(self._model, f"its {name} of {size} limits its cache but not its masks")
        self._cache.layer_caches, self._cache.seen_tokens = walk.caches, mask.shape[1]
        return self._cache

    def step_arguments(self) -> dict[str, Any]:
        return {"attention_mask": None, "cascade": self._cache}

    def _check_all_layers_attended(self) -> None:
        layers = getattr(self._model.config.get_text_config(decoder=True), "num_hidden_layers", 1)
        if (calls := len(self._attention.callers)) < layers:
            raise refusal(self._model, f"only {calls} of its {layers} layers call the attention interface")


def route_for(model: Any) -> FLARoute | LlamaRoute:
    return FLARoute() if isinstance(model, FLAForCausalLM) else LlamaRoute(model)
