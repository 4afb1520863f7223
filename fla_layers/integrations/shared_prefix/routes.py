"""How each kind of model is given a prefix tree, and then the tokens that follow it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from fla_layers.integrations.attributes import replaced
from fla_layers.integrations.patching.recognition import ATTENDING, RECURRENT, count_layers
from fla_layers.integrations.shared_prefix.attention import TreePass, cascade_attention_in, switching_for_recomputation
from fla_layers.integrations.shared_prefix.cache import SharedPrefixCache
from fla_layers.integrations.shared_prefix.hybrids import keeping_their_forward, recurrent_layers, taking_trees
from fla_layers.integrations.shared_prefix.refusals import check_architecture
from fla_layers.layers.parts.positions import has_gaps
from fla_layers.models.cache import FLACache
from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.compat import CACHE_NAME, cache_name
from fla_layers.models.generation.replay import StepReplay
from fla_layers.models.shared_prefix.errors import refusal
from fla_layers.models.shared_prefix.walk import TreeWalk


class FLARoute:
    """The blocks walk the tree themselves, and leave an ordinary `FLACache`."""

    cache_name = CACHE_NAME
    is_continued = True  # whether the cache can be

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


class TransformersRoute:
    """The attention function walks the tree, and so do a hybrid's recurrent layers."""

    is_continued = False

    def __init__(self, model: Any) -> None:
        self._model, self._recurrent = model, recurrent_layers(model)
        check_architecture(model, is_hybrid=bool(self._recurrent))
        self._cache, self._thread = SharedPrefixCache(), get_ident()
        self.cache_name = cache_name(model)

    @contextmanager
    def installed(self, replay: StepReplay | None = None) -> Iterator[None]:
        with ExitStack() as changes:
            changes.enter_context(cascade_attention_in(self._model))
            changes.enter_context(taking_trees(self._model, self._recurrent))
            if self.cache_name != CACHE_NAME:  # that head also keeps other keywords from its decoder
                decoder = self._model.get_decoder()
                changes.enter_context(decoder.register_forward_pre_hook(self._hand_down, with_kwargs=True))
            if replay is not None:
                changes.enter_context(replaced(self._model, "forward", self._replaying(self._model.forward, replay)))
            changes.callback(setattr, self._cache, "is_open", False)
            yield

    def _hand_down(self, decoder: Any, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        if get_ident() != self._thread:
            return None
        return args, inputs | {"cascade": self._cache if self._cache.layer_caches else self._pass}

    def _replaying(self, forward: Callable[..., Any], replay: StepReplay) -> Callable[..., Any]:
        @wraps(forward)  # generate reads the signature
        def step(*args: Any, **inputs: Any) -> Any:
            if args or inputs.get("cascade") is not self._cache:
                return forward(*args, **inputs)
            return replay.step(forward, inputs, self._cache)

        return step

    def tree_arguments(self, walk: TreeWalk, mask: Tensor, longest: int) -> dict[str, Any]:
        self._pass = TreePass(walk, longest, has_gaps=bool(has_gaps(mask)))
        arguments = {"position_ids": walk.positions, "cascade": self._pass, "use_cache": walk.keep_caches}
        # With neither a cache nor a mask, transformers would take each step back in position for a new document.
        if walk.keep_caches:
            return arguments | {self.cache_name: self._cache}
        return arguments | {"attention_mask": torch.ones_like(walk.positions)}

    def prepare_backward(self) -> None:
        """For as long as a checkpoint keeps the pass alive."""
        self._check_all_layers_mixed()
        changes = ExitStack()
        changes.enter_context(taking_trees(self._model, self._recurrent))
        changes.enter_context(keeping_their_forward(self._recurrent))
        changes.enter_context(switching_for_recomputation(self._pass.callers))
        weakref.finalize(self._pass, changes.close)

    def cache_after(self, walk: TreeWalk, input_ids: Tensor, mask: Tensor) -> SharedPrefixCache:
        self._check_all_layers_mixed()
        config = self._model.config.get_text_config(decoder=True)
        # Without layer types, transformers' own cache keeps only so many keys, whatever the masks say.
        windows = {rule.window for rule in self._pass.rules}
        for name in () if getattr(config, "layer_types", None) else ("sliding_window", "attention_chunk_size"):
            if (size := getattr(config, name, None)) and size < self._pass.longest and windows != {size}:
                raise refusal(self._model, f"its {name} of {size} limits its cache but not its masks")
        self._cache.layer_caches, self._cache.seen_tokens = walk.caches, mask.shape[1]
        return self._cache

    def step_arguments(self) -> dict[str, Any]:
        return {"attention_mask": None, "cascade": self._cache}

    def _check_all_layers_mixed(self) -> None:
        config = self._model.config.get_text_config(decoder=True)
        layers, recurrent = getattr(config, "num_hidden_layers", 1), 0
        if self._recurrent:
            layers, recurrent = (count_layers(self._model.get_decoder(), kinds) for kinds in (ATTENDING, RECURRENT))
        if (calls := len(self._pass.callers)) < layers:
            raise refusal(self._model, f"only {calls} of its {layers} layers call the attention interface")
        if (calls := self._pass.recurrences) < recurrent:
            raise refusal(self._model, f"only {calls} of its {recurrent} recurrent layers get its keyword arguments")


def route_for(model: Any) -> FLARoute | TransformersRoute:
    return FLARoute() if isinstance(model, FLAForCausalLM) else TransformersRoute(model)
