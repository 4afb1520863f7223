"""Cheap copies of transformers' modules to compare on: the same code and options, with random float32 weights.

The real weights may be large, rounded, quantized, sharded or offloaded, or so close to zero that they hide a term.
"""

import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from fla_layers.integrations.patching.recognition import modeling_module
from fla_layers.integrations.patching.swaps import HOOKED_FORWARD, SWAPS

_RANK = 16
_LEFT_OUT = frozenset({*vars(nn.Module()), "forward", HOOKED_FORWARD, "_hf_hook", "_ran_plain", SWAPS})
_OWN_IN_EACH_LAYER = ("layer_idx", "_kernel_funcs")
_unbinding = RLock()


class LowRank(nn.Module):
    """In the place of any linear layer. It costs little at any size."""

    def __init__(self, linear: Any, random: torch.Generator) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._down = normal(random, self.in_features, _RANK) * self.in_features**-0.5
        self._up = normal(random, _RANK, self.out_features) * _RANK**-0.5
        # Some code reads these for their dtype, or for a fused kernel that is not there.
        self.weight, self.bias = self._up.new_zeros(()).expand(self.out_features, self.in_features), None

    def forward(self, x: Tensor) -> Tensor:
        return x @ self._down @ self._up


def normal(random: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=random, dtype=torch.float32)


def base_of(module: Any) -> Any:
    """The module inside PEFT's wrappers."""
    inner = module._modules.get("base_layer") or module._modules.get("original_module")
    return module if inner is None else base_of(inner)


def blank_twin(module: nn.Module) -> Any:
    """With the options of `module`, but without its tensors, children and hooks."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    vars(twin).update({name: value for name, value in vars(module).items() if name not in _LEFT_OUT})
    return twin


def twin_of(module: Any, random: torch.Generator) -> Any:
    module = base_of(module)
    if hasattr(module, "in_features"):
        return LowRank(module, random)
    twin = blank_twin(module)
    for tensors, own in ((module._parameters, twin._parameters), (module._buffers, twin._buffers)):
        own.update({name: None if x is None else normal(random, *x.shape) / 2 for name, x in tensors.items()})
    twin._modules.update({name: child and twin_of(child, random) for name, child in module._modules.items()})
    return twin


def likeness(module: Any) -> Hashable:
    """Equal for modules whose twins compute alike, so that one comparison serves all layers."""
    if module is None or hasattr(module := base_of(module), "in_features"):
        return None
    plain = (bool, int, float, str, tuple, list, type(None))
    options = [(x, y) for x, y in vars(module).items() if x not in _LEFT_OUT and x not in _OWN_IN_EACH_LAYER]
    shapes = [(name, x.shape) for name, x in module._parameters.items() if x is not None]
    children = [(name, likeness(child)) for name, child in module._modules.items()]
    return type(module), *[(x, repr(y) if isinstance(y, plain) else id(y)) for x, y in options], *shapes, *children


@contextmanager
def reference_functions(module: nn.Module) -> Iterator[None]:
    """transformers binds fla's and others' kernels at import, and older releases call them on a CPU too.

    Without those kernels it would warn of a slow path, which the patched model does not take.
    """
    names = vars(modeling_module(module))
    with _unbinding:
        bound = {name: value for name, value in names.items() if _reference_of(value) is not None}
        names.update({name: _reference_of(value) for name, value in bound.items()})
        try:
            yield
        finally:
            names.update(bound)


def _reference_of(function: Any) -> Any:
    if isinstance(function, nn.Module):  # the `kernels` package makes one of each function that it may replace
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    is_bound = getattr(getattr(function, "__code__", None), "co_filename", "").endswith("hub_kernels.py")
    return getattr(function, "__wrapped__", None) if is_bound else None
