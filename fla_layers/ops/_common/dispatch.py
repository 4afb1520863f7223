"""Tells when a registered op may skip torch's dispatcher, which takes as long on the host as the rest of a launch."""

from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

_torch: Any = torch._C
_ORDINARY_KEYS = ["ADInplaceOrView", "BackendSelect", "CPU", "CUDA"]
_ORDINARY_KEYS += ["AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"]
_ORDINARY = reduce(or_, (_torch.DispatchKeySet(_torch._parse_dispatch_key(key)) for key in _ORDINARY_KEYS)).raw_repr()


def needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """False only if it would pass `arguments` straight on: no gradient, tracing, mode, subclass or lazy view."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(arguments):
        return True
    keys = _torch._dispatch_tls_local_include_set().raw_repr()
    for x in arguments:
        if isinstance(x, Tensor):
            if x.requires_grad and torch.is_grad_enabled():
                return True
            keys |= _torch._dispatch_keys(x).raw_repr()
    return bool(keys & ~_ORDINARY)
