"""Replays the decoding step as a CUDA graph: on a fast GPU, launching its kernels takes longer than running them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from transformers import StoppingCriteria

from fla_layers.layers import LayerCache
from fla_layers.layers.registry import is_shipped
from fla_layers.models.base import FLAPreTrainedModel
from fla_layers.models.block import FLABlock
from fla_layers.models.generation.cache_growth import CacheGrowth
from fla_layers.models.generation.graph_capture import DriverGraph, GraphCapture, obstacle_in_allocator
from fla_layers.runtime.backend import autocast_dtype
from fla_layers.runtime.checks import check_flags

MIN_STEPS = 8  # fewer would not repay the capture
DEVICE_TYPE = "cuda"
# Their modules do the same in every step.
_STATELESS_PACKAGES = ("torch", "transformers", "fla_layers")
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)

logger = logging.getLogger(__name__)


def wants_replay(cuda_graph: bool | None, find_obstacle: Callable[[], str | None]) -> bool:
    """Raises where `cuda_graph` is True and something stands in the way."""
    if cuda_graph is not None:
        check_flags(cuda_graph=cuda_graph)
    if cuda_graph is False:
        return False
    obstacle = find_obstacle()
    if cuda_graph and obstacle:
        raise ValueError(f"cuda_graph is True, but {obstacle}")
    return not obstacle


def obstacle_in_model(model: Any, is_inside_forward: bool = False) -> str | None:
    """What is known beforehand. A replay runs no Python, so nothing may depend on any but the model's own.

    A replay that `is_inside_forward` of the model leaves the wrappers of that method to run at each step.
    """
    device, elsewhere = model.device, "the model is not on one GPU"
    if device.type != DEVICE_TYPE:
        return elsewhere
    if model.training:
        return "the model is in training mode"
    if has_global_hooks():
        return "a forward hook is set on all modules"
    for name, module in model.named_modules():
        if any(weight is not None and weight.device != device for weight in module._parameters.values()):
            return elsewhere
        is_replaced = _has_replaced_forward(module) and not (is_inside_forward and module is model)
        if _has_hooks(module) or is_replaced or module._compiled_call_impl is not None:
            return f"{name or 'the model'} has a hook or a replaced forward"
        if isinstance(module, FLAPreTrainedModel) and _has_foreign_forward(module):
            return f"{type(module).__name__} overrides forward"
        if isinstance(module, FLABlock) and not getattr(module.mixer, "static_step", False):
            return f"{type(module.mixer).__name__} has no static_step"
    return obstacle_in_allocator(device)


def _has_replaced_forward(module: nn.Module) -> bool:
    """Other than by `patch`, which tells whether it calls someone else's."""
    forward: Any = vars(module).get("forward")
    is_patched = isinstance(forward, partial) and is_shipped(forward.func) and getattr(forward, "static_step", False)
    return forward is not None and not is_patched


def _has_foreign_forward(model: nn.Module) -> bool:
    """A subclass may give the decoder arguments of its own, which a replayed step would not see."""
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    return not is_shipped(owner)


def _has_hooks(module: nn.Module) -> bool:
    return any(map(is_foreign_hook, (*module._forward_hooks.values(), *module._forward_pre_hooks.values())))


def has_global_hooks() -> bool:
    return bool(all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks)


def is_foreign_hook(hook: Callable[..., Any]) -> bool:
    """transformers leaves idle hooks on a model that was once asked for its hidden states."""
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"


def _changeable_modules(model: nn.Module) -> list[nn.Module]:
    """Those whose attributes may decide what a step does. PEFT switches all its layers at once, so one of each kind."""
    found: dict[object, nn.Module] = {}
    for module in model.modules():
        package = type(module).__module__.partition(".")[0]
        if package not in _STATELESS_PACKAGES:
            found[type(module) if package == "peft" else id(module)] = module
    return list(found.values())


class _ModuleSnapshot:
    """The attributes of modules and caches by identity, and the items of their lists, sets and dicts."""

    def __init__(self, modules: Sequence[nn.Module], caches: Iterable[LayerCache] = ()) -> None:
        self._caches = list(caches)
        self._views: list[Iterable[Any]] = [vars(module).values() for module in modules]  # they follow later changes
        for owner in (*modules, *self._caches):
            for name, value in vars(owner).items():
                if isinstance(value, dict | list | set) and name not in _HOOKS:
                    self._views.append(value.values() if isinstance(value, dict) else value)
        self._before = self._values()

    def _values(self) -> list[Any]:
        of_caches = (value for cache in self._caches for name, value in vars(cache).items() if name != "_can_undo")
        return [*chain.from_iterable(self._views), *of_caches]

    def has_changed(self) -> bool:
        now = self._values()
        return len(now) != len(self._before) or not all(map(is_, now, self._before))


class StepReplay:
    """In each of the cache's reservations, one step is captured and the others replay it.

    The first of its kind runs as usual before that, as a warm-up.
    """

    def __init__(self, model: Any, max_steps: int, required: bool) -> None:
        self.device, self._growth, self._required = model.device, CacheGrowth(max_steps), required
        self._model, self._changeable = model, _changeable_modules(model)
        # Someone else's mixer may keep something in its cache on the host, where a replay would not advance it.
        self._watches_caches = any(hasattr(module, "static_step") for module in self._changeable)
        # Only a warm-up shows whether other code is fit for a capture.
        self._has_known_code = all(type(module).__module__.startswith("peft.") for module in self._changeable)
        self._capture: GraphCapture | None = None
        self._has_failed = self._is_ahead = False
        self._reservations = 0  # the cache's count, up to the present one
        self._start_reservation(0)

    def _start_reservation(self, steps: int) -> None:
        self._worthwhile = not self._has_failed and (self._required or steps >= MIN_STEPS)
        self._warm: _ModuleSnapshot | None = None  # the modules as the warm-up found them
        self._graph: DriverGraph | None = None
        self._inputs: dict[str, Tensor] = {}  # those that the graph reads

    def close(self) -> None:
        self._catch_up()
        self._start_reservation(0)
        if self._capture is not None:
            self._capture.give_back()
            self._capture = None

    def step(self, forward: Callable[..., Any], inputs: dict[str, Any], cache: Any) -> Any:
        """Returns `forward(**inputs)`, which advances `cache`. Between steps, only the values in tensors may differ."""
        if self._catch_up():
            self._growth.before_step(cache)
            with cache.replaying(inputs["input_ids"]):
                return self._output()
        # A logits processor or a stopping criterion may have forked the cache, reserved in it, or switched adapters.
        has_moved = cache.reservations != self._reservations
        if has_moved or (self._warm is not None and not all(layer.steps_in_place for layer in cache.layer_caches)):
            self._growth.give_up()
        has_changed = self._warm is not None and self._warm.has_changed()
        if has_changed:
            self._warm = self._graph = None
        if size := self._growth.before_step(cache):
            self._start_reservation(size)
            self._reservations = cache.reservations
        if not self._worthwhile:
            return forward(**inputs)
        capture = self._capture = self._capture or GraphCapture.borrow(self.device)
        if self._graph is not None:
            for name, fixed in self._inputs.items():
                fixed.copy_(inputs[name])
        else:
            known = capture.known_steps.setdefault(self._model, set())
            kind: Any = type(cache), inputs["input_ids"].shape, autocast_dtype(next(self._model.parameters()))
            is_steady = self._has_known_code and not has_changed and all(x.steps_in_place for x in cache.layer_caches)
            if self._warm is None and not (kind in known and is_steady):
                return self._warm_up(capture, partial(forward, **inputs), cache.layer_caches)
            known.discard(kind)
            self._graph = self._try_capture(capture, forward, inputs, cache)
            if self._graph is None:
                return forward(**inputs)
            known.add(kind)
        with cache.replaying(inputs["input_ids"]):
            self._graph.replay()
        return self._output()

    def run_ahead(self, tokens: Tensor) -> None:
        """Starts the next step on `tokens` [B, 1], one position on, before the host knows whether it is needed.

        So the GPU does not idle between steps. If the text ends here, the cache has read a token more than it says.
        """
        if self._graph is None or self._warm is None or self._capture is None or self._is_ahead:
            return
        if (
            self._growth.has_room
            and self._inputs.keys() <= {"input_ids", "position_ids"}
            and not self._warm.has_changed()
        ):
            self._inputs["input_ids"].copy_(tokens)
            if "position_ids" in self._inputs:
                self._inputs["position_ids"].add_(1)
            self._is_ahead = True
            self._capture.start(self._graph)

    def _catch_up(self) -> bool:
        was_ahead, self._is_ahead = self._is_ahead, False
        if was_ahead and self._capture is not None:
            self._capture.join()
        return was_ahead

    def _output(self) -> Any:
        output = self._graph.result  # type: ignore[union-attr]
        return type(output)(**{**output, **_copies(output)})

    def _warm_up(self, capture: GraphCapture, step: Callable[[], Any], caches: list[Any]) -> Any:
        self._warm = _ModuleSnapshot(self._changeable, caches if self._watches_caches else ())
        output = capture.warm_up(step)
        if self._required and self._warm.has_changed():
            raise ValueError("cuda_graph is True, but a module changes its attributes, or its cache's, in each step")
        if self._required and not all(cache.steps_in_place for cache in caches):
            raise ValueError("cuda_graph is True, but a mixer's cache does not step in place")
        return output

    def _try_capture(
        self, capture: GraphCapture, forward: Callable, inputs: dict[str, Any], cache: Any
    ) -> DriverGraph | None:
        self._inputs = _copies(inputs)
        was_warmed, self._warm = self._warm is not None, self._warm or _ModuleSnapshot(self._changeable)
        before = [(part, vars(part).copy()) for part in (cache, *cache.layer_caches)]
        try:
            return capture.capture(partial(forward, **inputs | self._inputs))
        except Exception as error:
            if not was_warmed:  # it may have met something new, so the next step warms up
                self._warm = None
                return None
            obstacle = "the step cannot be captured: it waits for the GPU, or another thread did, or memory ran out"
            if self._required:
                raise ValueError(f"cuda_graph is True, but {obstacle}") from error
            logger.info(f"generate goes on without a CUDA graph, since {obstacle}", exc_info=True)
            self._has_failed, self._worthwhile = True, False
            self._growth.give_up()  # each step in a reservation that was captured waits for the GPU
            return None
        finally:
            # Nothing ran, so nothing counts.
            for part, attributes in before:
                vars(part).update(attributes)


class RunAhead(StoppingCriteria):
    """The last of them: the first to see the new tokens once nothing else can change them or the model."""

    def __init__(self, replay: StepReplay) -> None:
        self._replay = replay

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self._replay.run_ahead(input_ids[:, -1:])
        return False


def _copies(values: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in values.items() if isinstance(value, Tensor)}
