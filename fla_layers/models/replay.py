"""Replays the decoding step as a CUDA graph: on a fast GPU, launching its kernels takes longer than running them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock, get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from fla_layers.layers import CascadeAttention, GatedLinearAttention
from fla_layers.models.base import FLAPreTrainedModel
from fla_layers.models.block import FLABlock
from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.recorder import Recorder
from fla_layers.models.rooms import Rooms
from fla_layers.ops._common.checks import check_flags

MIN_STEPS = 8  # fewer would not repay the capture
DEVICE_TYPE = "cuda"
# A capture and the watch for waits affect the whole process.
_exclusive = RLock()
_generating: list[int] = []  # the thread of each call that is under way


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


def obstacle_in_model(model: Any) -> str | None:
    """What is known beforehand. A replay runs no Python, so nothing may depend on any but the model's own."""
    device, elsewhere = model.device, "the model is not on one GPU"
    if device.type != DEVICE_TYPE:
        return elsewhere
    if model.training:
        return "the model is in training mode"
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return "a forward hook is set on all modules"
    for name, module in model.named_modules():
        if any(weight is not None and weight.device != device for weight in module._parameters.values()):
            return elsewhere
        if _has_hooks(module) or "forward" in vars(module) or module._compiled_call_impl is not None:
            return f"{name or 'the model'} has a hook or a replaced forward"
        if isinstance(module, FLAPreTrainedModel) and _has_foreign_forward(module):
            return f"{type(module).__name__} overrides forward"
        if isinstance(module, FLABlock) and not isinstance(module.attn, GatedLinearAttention | CascadeAttention):
            return f"the steps of {type(module.attn).__name__} change their shapes"
    return None


def _has_foreign_forward(model: nn.Module) -> bool:
    """A subclass may give the decoder arguments of its own, which a replayed step would not see."""
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    return not owner.__module__.startswith("fla_layers.")


def _has_hooks(module: nn.Module) -> bool:
    # transformers leaves idle hooks on a model that was once asked for its hidden states.
    return any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


@contextmanager
def generating() -> Iterator[None]:
    """Meanwhile other threads capture only if they must: a capture can make this thread's random draws fail."""
    with _exclusive:
        _generating.append(get_ident())
    try:
        yield
    finally:
        _generating.remove(get_ident())


class StepReplay:
    """In each room that the cache reserves, the first step runs as usual, the second is captured and all replay it."""

    def __init__(self, device: torch.device, max_steps: int, required: bool) -> None:
        self.device, self._rooms, self._required = device, Rooms(max_steps), required
        self._recorder: Recorder | None = None
        self._start_room(0)

    def _start_room(self, steps: int) -> None:
        self._worthwhile = self._required or steps >= MIN_STEPS
        self._rehearsed = False
        self._inputs: dict[str, Tensor] = {}  # those that the graph reads
        self._output: Any = None  # and what it writes

    def close(self) -> None:
        self._start_room(0)
        if self._recorder is not None:
            self._recorder.give_back()
            self._recorder = None

    def step(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """Returns `forward(**inputs)`. From one step to the next, only the values in tensors may differ."""
        cache = inputs[CACHE_NAME]
        # A logits processor or a stopping criterion may have forked the cache.
        if self._rehearsed and not all(layer.steps_in_place for layer in cache.layer_caches):
            self._rooms.give_up()
        if room := self._rooms.before_step(cache):
            self._start_room(room)
        if self._recorder is not None and self._output is not None:
            for name, fixed in self._inputs.items():
                fixed.copy_(inputs[name])
            cache.seen_tokens += 1
            return self._replay(self._recorder)
        if self._worthwhile:
            with _exclusive:
                if self._required or set(_generating.copy()) <= {get_ident()}:
                    return self._prepare(forward, inputs)
        return forward(**inputs)

    def _prepare(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        recorder = self._recorder = self._recorder or Recorder.borrow(self.device)
        if not self._rehearsed:
            output, waits = recorder.rehearse(partial(forward, **inputs))
            if waits and self._required:
                raise ValueError(f"cuda_graph is True, but the model's step waits for the GPU at {waits[0]}")
            self._rehearsed, self._worthwhile = True, not waits
            return output
        self._inputs = _copies(inputs)
        try:
            self._output = recorder.capture(partial(forward, **inputs | self._inputs))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError("the model's step cannot be captured as a CUDA graph; pass cuda_graph=False") from error
        return self._replay(recorder)

    def _replay(self, recorder: Recorder) -> Any:
        recorder.replay()
        return type(self._output)(**{**self._output, **_copies(self._output)})


def _copies(values: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in values.items() if isinstance(value, Tensor)}
