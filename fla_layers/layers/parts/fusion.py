"""Tells when a fused op may take a module's weight in place of calling the module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.ops.fused import rms_norm_linears
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.records import is_ordinary


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether a call would run `kind.forward` and nothing else. Adapters, parametrizations and FSDP change the type."""
    if type(module) is not kind:
        return False
    if torch.compiler.is_compiling():
        return not _is_intercepted(module)
    # A checkpoint must be recomputed the way it first ran, even if a hook has been removed since.
    if torch._C._current_graph_task_id() < 0 or "_ran_plain" not in vars(module):
        vars(module)["_ran_plain"] = not _is_intercepted(module)
    return vars(module)["_ran_plain"]


def _is_intercepted(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def plain_matrix(module: nn.Module) -> Tensor | None:
    """The weight, if multiplying by it is all that calling `module` does."""
    if not is_plain(module, nn.Linear) or module.bias is not None:
        return None
    weight: Any = module.weight
    return weight if is_ordinary(weight) else None


def is_plain_norm(module: Any) -> bool:
    return is_plain(module, RMSNorm) and (module.weight is None or is_ordinary(module.weight))


def project(x: Tensor, norm: Any, linears: list[nn.Module], backend: Backend) -> tuple[Tensor, ...]:
    """Each of `linears` applied to `x`, after `norm` unless that is None."""
    if norm is not None:
        matrices = [matrix for matrix in map(plain_matrix, linears) if matrix is not None]
        if len(matrices) == len(linears) and is_plain_norm(norm):
            return rms_norm_linears(x, norm.weight, matrices, eps=norm.eps, backend=backend)
        x = norm(x)
    x = follow_autocast(x)
    return tuple([linear(x) for linear in linears])
