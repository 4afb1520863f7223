"""Tells when a registered op may skip torch's dispatcher, which takes as long on the host as the rest of a launch."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Result = TypeVar("_Result")
_torch: Any = torch._C
_ORDINARY_KEYS = ["ADInplaceOrView", "BackendSelect", "CPU", "CUDA"]
_ORDINARY_KEYS += ["AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"]
_ORDINARY = reduce(or_, (_torch.DispatchKeySet(_torch._parse_dispatch_key(key)) for key in _ORDINARY_KEYS)).raw_repr()


def needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """False only if it would pass `arguments` straight on: no gradient, tracing, mode, subclass or lazy view."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(arguments) or forward_ad._current_level >= 0:
        return True
    keys = _torch._dispatch_tls_local_include_set().raw_repr()
    for x in arguments:
        if isinstance(x, Tensor):
            if x.requires_grad and torch.is_grad_enabled():
                return True
            keys |= _torch._dispatch_keys(x).raw_repr()
    return bool(keys & ~_ORDINARY)


def shortest_way(op: Callable[..., Any], compute: Callable[..., _Result]) -> Callable[..., _Result]:
    """`op` is `compute`, registered. Its tensors are all arguments of their own, not in lists."""

    def call(*arguments: Any) -> _Result:
        return (op if needs_dispatcher(arguments) else compute)(*arguments)

    return call
