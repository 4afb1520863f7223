"""Sends TRL's calls of `generate` through `shared_prefix_generate`, with nothing in the way of a CUDA graph."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import nn

from fla_layers.integrations.attributes import ABSENT, replaced
from fla_layers.integrations.shared_prefix.generate import shared_prefix_generate
from fla_layers.integrations.shared_prefix.refusals import all_modules, language_model
from fla_layers.integrations.trl.hooks import moved


@contextmanager
def sampling_shared(model: nn.Module) -> Iterator[None]:
    """Raises unless `model.generate` is called within this."""
    own, calls = vars(model).get("generate", ABSENT), list[None]()

    def generate(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        with replaced(model, "generate", own), _ready_for_replay(language_model(model)):
            return shared_prefix_generate(model, *args, **kwargs)

    with replaced(model, "generate", generate):
        yield
    if not calls:
        raise moved("_generate_single_turn never called the model's generate")


@contextmanager
def _ready_for_replay(model: nn.Module) -> Iterator[None]:
    """Sets aside what training has put on the model and sampling has no use for. Anything else stays."""
    with ExitStack() as stack:
        for module in all_modules(model):
            # Dropout has been refused, so the mode changes no result. `eval` might load other kernels.
            stack.enter_context(replaced(module, "training", False))
            if module._forward_hooks:
                hooks = OrderedDict(item for item in module._forward_hooks.items() if not _asks_for_gradients(item[1]))
                stack.enter_context(replaced(module, "_forward_hooks", hooks))
        forward = _without_wrappers(model, stack)
        is_plain = getattr(forward, "__func__", None) is type(model).forward
        stack.enter_context(replaced(model, "forward", ABSENT if is_plain else forward))
        yield


def _asks_for_gradients(hook: object) -> bool:
    """Gradient checkpointing leaves such hooks on the embedding."""
    return "enable_input_require_grads" in getattr(hook, "__qualname__", "")


def _without_wrappers(model: nn.Module, stack: ExitStack) -> Any:
    """`forward` inside the wrappers of TRL and accelerate, of which each earlier trainer has left its own.

    accelerate's autocast goes on `stack`. Under PEFT it is on the outer model, which `generate` bypasses in TRL too.
    """
    forward: Any = model.forward
    while isinstance(forward, MethodType):
        function: Any = forward.__func__
        in_autocast: Any = getattr(getattr(function, "__wrapped__", None), "model_forward", None)
        if (inside := _closure(function, "_fused_forward").get("original_forward")) is not None:
            forward = inside  # it hands on any call without `fused_lm_head`
        elif (autocast := _closure(in_autocast, "decorate_autocast").get("autocast_instance")) is not None:
            stack.enter_context(autocast)
            forward = MethodType(in_autocast.__wrapped__, model)
        else:
            break
    return forward


def _closure(function: Any, name: str) -> Mapping[str, Any]:
    """The variables that `function` has captured, if it was defined under this name."""
    is_named = inspect.isfunction(function) and function.__code__.co_name == name
    return inspect.getclosurevars(function).nonlocals if is_named else {}
