"""Tells when a model would no longer compute what a `PrefixCache` has kept."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from enum import Enum
from functools import partial
from threading import get_ident
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fla_layers.models.generation.replay import has_global_hooks, is_foreign_hook
from fla_layers.models.shared_prefix.errors import refusal
from fla_layers.ops.fused import checksums
from fla_layers.runtime.backend import autocast_dtype

# Attributes that calls themselves write.
_BOOKKEEPING = frozenset({*vars(nn.Module()), "_ran_plain", "_output_capturing_hooks_installed", "rope_deltas"}) - {
    "training"
}
_SCALARS = (int, float, str, torch.dtype)
_FUNCTIONS = (FunctionType, MethodType, partial)


def fingerprint(model: Any, modules: list[nn.Module]) -> list[Any]:
    """The checksums of the tensors of `modules`, which are the model's, and all that PEFT and users set on them.

    Counting the writes to a weight is not enough: fused optimizers, and anything that goes through `.data`, leave no
    trace there.
    """
    tensors = defaultdict[torch.device, list[Tensor]](list)
    facts = [_described(vars(config), tensors) for config in (model.config, model.config.get_text_config(decoder=True))]
    facts.append(autocast_dtype(torch.empty(0, dtype=torch.float32, device=model.device)))
    for module in modules:
        attributes = vars(module)
        options = {name: attributes[name] for name in sorted(attributes.keys() - _BOOKKEEPING)}
        facts += type(module), _described({**module._parameters, **module._buffers, **options}, tensors)
    if torch.device("meta") in tensors:
        raise refusal(model, "it has offloaded weights, in which prefix_cache would not notice a change")
    return [*facts, {device: checksums(parts).tolist() for device, parts in tensors.items()}]


def _described(value: Any, tensors: dict[torch.device, list[Tensor]]) -> Any:
    """By value, or None for an object of another kind. The tensors in it join `tensors`."""
    if value is None or isinstance(value, _SCALARS):
        return value
    if isinstance(value, dict):
        return {key: fact for key, item in value.items() if (fact := _described(item, tensors)) is not None}
    if isinstance(value, Tensor):
        for part in _plain_tensors(value):
            tensors[part.device].append(part)
        return value.dtype, value.shape, 0 if value.is_inference() else value._version
    if isinstance(value, _FUNCTIONS):
        return weakref.ref(value)  # an address could come again
    if isinstance(value, list | tuple):
        return [_described(item, tensors) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return copy(value) if isinstance(value, set | Enum) else None


def _plain_tensors(x: Any) -> list[Tensor]:
    """Those inside a sharded or a quantized one."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in _plain_tensors(part)]


@contextmanager
def refusing_hooks_that_intervene(model: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
    """What a hook will do cannot be known, so one that changes a value is refused. A module's own may only look."""
    if has_global_hooks():
        raise refusal(model, "a forward hook is set on all modules, and prefix_cache would not notice what it changes")
    thread, seen = get_ident(), list[list[Tensor]]()

    def tensors(values: tuple) -> list[Tensor]:
        return [x for x in tree_leaves(values) if isinstance(x, Tensor)]

    def note(module: nn.Module, *values: Any) -> None:
        if get_ident() == thread:
            seen.append([x.clone() for x in tensors(values)])

    def compare(module: nn.Module, *values: Any) -> None:
        if get_ident() != thread:
            return
        before, after = seen.pop(), tensors(values)
        if len(before) != len(after) or not all(map(_is_same, before, after)):
            raise refusal(model, f"a hook on {type(module).__name__} changes values, which prefix_cache would outlive")

    with ExitStack() as hooks:
        for module in modules:
            for existing, register in (
                (module._forward_pre_hooks, module.register_forward_pre_hook),
                (module._forward_hooks, module.register_forward_hook),
            ):
                if module is not model and any(map(is_foreign_hook, existing.values())):
                    hooks.enter_context(register(note, prepend=True, with_kwargs=True))
                    hooks.enter_context(register(compare, with_kwargs=True))
        yield


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.nan_to_num(), b.to(a).nan_to_num())
