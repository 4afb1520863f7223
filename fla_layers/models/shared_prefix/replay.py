"""Replays the decoding step as a CUDA graph: on a fast GPU, launching its kernels takes longer than running them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from threading import Lock, get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from fla_layers.models.shared_prefix.cache import SharedPrefixCache

MIN_STEPS = 8  # fewer would not repay the capture
_WAIT = "called a synchronizing"
# The side stream and the watch for waits belong to the whole process.
_exclusive = Lock()


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Any]
    output: Any


def obstacle_to_replay(model: nn.Module, beams: int) -> str | None:
    """What is known beforehand. A replay runs no Python, so nothing may depend on any but the model's own."""
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or devices.pop().type != "cuda":
        return "the model is not on one GPU"
    if beams > 1:
        return "beam search changes the cache at every step"
    if model.training:
        return "the model is in training mode"
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return "a forward hook is set on all modules"
    for name, module in model.named_modules():
        hooks = () if module is model else (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        # transformers leaves idle hooks on a model that was once asked for its hidden states.
        has_hooks = any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)
        if has_hooks or "forward" in vars(module) or module._compiled_call_impl is not None:
            return f"{name or 'the model'} has a hook or a replaced forward"
    return None


class StepReplay:
    """In each room that the cache reserves, the first step runs as usual, the second is captured and all replay it."""

    def __init__(self, required: bool) -> None:
        self._required = required
        self.start_room(0)

    def start_room(self, steps: int) -> None:
        self._worthwhile = self._required or steps >= MIN_STEPS
        self._rehearsed = False
        self._captured: _Captured | None = None

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        forward = model.forward

        @wraps(forward)  # generate reads the signature
        def replaying(*args: Any, **inputs: Any) -> Any:
            if args or not self._worthwhile or not isinstance(inputs.get("cascade"), SharedPrefixCache):
                return forward(*args, **inputs)
            with torch.cuda.device_of(inputs["input_ids"]):
                return self._step(forward, inputs)

        vars(model)["forward"] = replaying
        try:
            yield
        finally:
            del vars(model)["forward"]
            self._captured = None

    def _step(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if not self._rehearsed:
            return self._rehearse(forward, inputs)
        if self._captured is None:
            self._captured = _capture(forward, inputs)
        else:
            inputs["cascade"].seen_tokens += 1
        graph, fixed_inputs, output = self._captured
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                fixed_inputs[name].copy_(value)
        graph.replay()
        return type(output)(**{**output, "logits": output.logits.clone()})

    def _rehearse(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """Compiles the kernels, and shows whether the model reads a tensor on the host, which a graph cannot."""
        with _exclusive, _on_side_stream(), _watching_for_waits() as waits:
            output = forward(**inputs)
        if waits and self._required:
            raise ValueError(f"cuda_graph is True, but the model's step waits for the GPU at {waits[0]}")
        self._rehearsed, self._worthwhile = True, not waits
        return output


def _capture(forward: Callable[..., Any], inputs: dict[str, Any]) -> _Captured:
    inputs = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    try:
        # A capture that fails does not restore the caller's stream by itself.
        with _exclusive, _on_side_stream(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return _Captured(graph, inputs, forward(**inputs))
    except RuntimeError as error:
        raise RuntimeError("the model's step could not be captured as a CUDA graph; pass cuda_graph=False") from error


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all calls, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream() -> Iterator[None]:
    current, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


@contextmanager
def _watching_for_waits() -> Iterator[list[str]]:
    """Collects the lines of code at which this thread waits for the GPU."""
    waits: list[str] = []
    mode, thread, show = torch.cuda.get_sync_debug_mode(), get_ident(), warnings.showwarning

    def note(message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if not str(message).startswith(_WAIT):
            show(message, category, filename, lineno, *rest)
        elif get_ident() == thread:
            waits.append(f"{filename}:{lineno}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WAIT)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
