"""Tells when a registered op may skip torch's dispatcher, which takes as long on the host as the rest of a launch."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from operator import or_
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad
from torch.library import CustomOpDef

from fla_layers.runtime.backend import check_interpretable, uses_triton
from fla_layers.runtime.derivatives import _refuse, refuse_derivatives
from fla_layers.runtime.records import tensors_of

_DEVICES = ("CPU", "CUDA", "MPS", "XPU", "XLA", "HPU", "PrivateUse1")
_library = torch.library.Library("fla_layers", "FRAGMENT")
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


def register_op(
    name: str, *, mutates_args: Iterable[str] = (), schema: str | None = None
) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """`torch.library.custom_op` for `fla_layers::<name>`. The op itself refuses, also in an exported graph."""

    def register(compute: Callable[..., Any]) -> CustomOpDef:
        op = torch.library.custom_op(f"fla_layers::{name}", compute, mutates_args=mutates_args, schema=schema)
        if not mutates_args:  # until it is given a rule, which the op of a backward pass never is
            op.register_autograd(lambda *_: _refuse(name, "second derivatives"))
        differentiate = make_autograd_impl(getattr(torch.ops.fla_layers, name).default, op)

        def guarded(keys: Any, *arguments: Any) -> Any:
            refuse_derivatives(name, *tensors_of(arguments))
            return differentiate(keys, *arguments)

        for device in _DEVICES:
            _library.impl(name, guarded, f"Autograd{device}", with_keyset=True)
        return op

    return register


class Relaunch:
    """One kernel on one grid. Every call must have the same scalars, and tensors with the same `layout_of`."""

    def __init__(self, kernel: Any, programs: int, **options: Any) -> None:
        self._kernel, self._grid, self._options = kernel, (programs, 1, 1), options
        self._built: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self._built is not None:
            self._built(*arguments)
            return
        built = self._kernel[self._grid](*arguments, **self._options)
        if built is not None:  # the interpreter builds nothing
            self._built = built[self._grid]


def layout_of(x: Tensor | None) -> Hashable:
    """All that a build may depend on."""
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.bound = {-1}  # the indices of devices; -1 is the CPU's


_thread = _Thread()


def on_device_of(x: Tensor) -> torch.cuda.device:
    """`torch.cuda.device_of(x)`, with a CUDA context bound to this thread."""
    guard = torch.cuda.device_of(x)
    if guard.idx not in _thread.bound:
        # A new thread is on device 0 without a context, and a guard that has nothing to switch binds none. Triton
        # needs one for its TMA descriptors. `set_device` always calls cudaSetDevice, which is legal in a capture.
        with guard:
            torch.cuda.set_device(guard.idx)
        _thread.bound.add(guard.idx)
    return guard


@contextmanager
def chosen_path(family: str, backend: str, x: Tensor, *others: Tensor) -> Iterator[ModuleType]:
    """Yields `kernels` or `pytorch` of the package `fla_layers.ops.<family>`, in the context that it needs."""
    # Empty input leaves a kernel nothing to compute.
    if uses_triton(backend, x) and x.numel() and all(other.numel() for other in others):
        check_interpretable(x)
        with on_device_of(x):
            yield _module(family, "kernels")
    else:
        with torch.autocast(x.device.type, enabled=False):
            yield _module(family, "pytorch")


def _module(family: str, name: str) -> ModuleType:
    return import_module(f"fla_layers.ops.{family}.{name}")


def remember(found: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(found) >= 1024:
        found.clear()
    found[key] = value
    return value
