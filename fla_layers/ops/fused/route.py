"""Chooses how a fused op runs.

A model calls these ops hundreds of times in a step, so their kernels sit behind plain autograd functions, which cost
the host far less than registered ops. A tracer gets the PyTorch expression, which it can fuse with its neighbours.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fla_layers.runtime.backend import check_backend, uses_triton
from fla_layers.runtime.checks import check_device, check_dtype

_torch: Any = torch._C


def check_floats(backend: str, optional: tuple[str, ...] = (), **tensors: Any) -> None:
    """Those named in `optional` may be None."""
    if backend != "auto":
        check_backend(backend)
    device = None
    for name, x in tensors.items():
        if x is not None or name not in optional:
            check_dtype(name, x)
            device = x.device if device is None else device
            check_device(name, x, device)


def is_ordinary(x: Tensor) -> bool:
    """A subclass may be fake, sharded or quantised: its memory is not for a kernel to read."""
    return type(x) is Tensor or type(x) is nn.Parameter


def runs_kernels(backend: str, x: Tensor, *others: Tensor | None) -> bool:
    if _is_traced() or not is_ordinary(x):
        return False
    for other in others:
        if other is not None and not is_ordinary(other):
            return False
    return uses_triton(backend, x) and x.numel() > 0


def _is_traced() -> bool:
    """By the compiler, torch.func, forward mode, torch.jit or make_fx, none of which sees a launch."""
    return (
        torch.compiler.is_compiling()
        or _torch._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _torch._is_tracing()
        or _torch._get_dispatch_mode(_torch._TorchDispatchModeKey.PROXY) is not None
    )


def check_backward(*cotangents: Tensor, remedy: str = "backend='torch'") -> None:
    """Refuses the backward passes that a kernel cannot serve."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"a fused op got create_graph=True, but has only first-order gradients; use {remedy}")
    for x in cotangents:
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError(f"a fused op's backward pass has no rule for forward-mode derivatives; use {remedy}")
        if not _torch._has_storage(x):
            raise RuntimeError(f"a fused op's backward pass has no rule for batched gradients (vmap); use {remedy}")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


@cache
def kernels() -> ModuleType:
    return import_module("fla_layers.ops.fused.kernels")
