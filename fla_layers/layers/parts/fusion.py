"""Hands modules' weights to fused ops, where calling the modules would do nothing else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as all_modules

from fla_layers.layers.parts.norms import GatedRMSNorm, RMSNorm
from fla_layers.ops.fused import gated_rms_norm, linears, log_decay, low_rank_decay, rms_norm_linears
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.records import PLAIN_TENSORS


def plain_parameters(*modules: nn.Module | None) -> list[Any]:
    """Each module's `(weight, bias)`, or None if a call would do more than run its class's `forward` on them.

    Callers check the class, which adapters, parametrizations and FSDP change. This runs several times in each block
    of each step, so it takes many modules at once and avoids `nn.Module.__getattr__`.
    """
    is_traced = torch.compiler.is_dynamo_compiling()
    is_recomputed = not is_traced and torch._C._current_graph_task_id() >= 0
    has_global_hooks = (
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )
    found: list[Any] = []
    for module in modules:
        if module is None:
            found.append(None)
            continue
        attributes, parameters = module.__dict__, module._parameters
        is_plain = not (
            has_global_hooks
            or module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or "forward" in attributes
        )
        # A checkpoint must be recomputed the way it first ran, even if a hook has been removed since.
        if is_recomputed:
            is_plain = attributes.setdefault("_ran_plain", is_plain)
        elif not is_traced:
            attributes["_ran_plain"] = is_plain
        # FSDP1 and DataParallel turn parameters into attributes.
        weight = module.weight if "weight" in attributes else parameters.get("weight")
        bias = module.bias if "bias" in attributes else parameters.get("bias")
        found.append((weight, bias) if is_plain and (weight is None or type(weight) in PLAIN_TENSORS) else None)
    return found


def plain_matrix(module: nn.Module) -> Tensor | None:
    """The weight, if multiplying by it is all that calling `module` does."""
    (found,) = plain_parameters(module)
    return found[0] if found and type(module) is nn.Linear and found[1] is None else None


def project(
    x: Tensor, norm: Any, maps: Sequence[Any], backend: Backend, plain: Sequence[Any] | None = None,
    addend: Tensor | None = None,
) -> Sequence[Tensor]:  # fmt: skip
    """Each of `maps` applied to `x`, after `norm` unless that is None.

    `plain` is `plain_parameters(norm, *maps)`, if the caller has it. An `addend` is added to `x` first, and the sum
    follows the other results.
    """
    if addend is not None and (norm is None or torch.promote_types(x.dtype, addend.dtype) != x.dtype):
        return *project(total := x + addend, norm, maps, backend, plain), total
    if norm is not None:
        of_norm, *of_linears = plain or plain_parameters(norm, *maps)
        matrices = []
        for linear, found in zip(maps, of_linears, strict=True):
            if found and type(linear) is nn.Linear and found[1] is None:
                matrices.append(found[0])
        if of_norm and type(norm) is RMSNorm and len(matrices) == len(maps):
            return _norm_and_project(x, norm, of_norm[0], matrices, backend, addend)
        if addend is not None:
            return *project(norm(total := x + addend), None, maps, backend), total
        x = norm(x)
    x = follow_autocast(x)
    return [linear(x) for linear in maps]


def _norm_and_project(
    x: Tensor, norm: RMSNorm, weight: Tensor | None, matrices: Sequence[Tensor], backend: Backend,
    addend: Tensor | None = None,
) -> Sequence[Tensor]:  # fmt: skip
    if norm.residual is not x or not torch.is_grad_enabled():
        return rms_norm_linears(x, weight, matrices, eps=norm.eps, addend=addend, backend=backend)
    *outputs, norm.__dict__["residual"] = rms_norm_linears(
        x, weight, matrices, eps=norm.eps, residual=True, backend=backend
    )
    return outputs


def project_low_rank(
    x: Tensor, norm: Any, maps: Sequence[Any], backend: Backend, decay: tuple[int, float, float | None] | None = None
) -> list[Tensor]:
    """`project`, where a map may be an `nn.Sequential` of two. Its first then goes with the other maps.

    `decay` is the index of a map whose result goes through `log_decay`, and that op's normalizer and limit.
    """
    firsts, seconds = list(maps), []
    for index, whole in enumerate(maps):
        if type(whole) is nn.Sequential and len(whole._modules) == 2:
            down, up = whole._modules.values()
            of_whole, of_up = plain_parameters(whole, up)
            if of_whole:
                firsts[index] = down
                seconds.append((index, up, of_up))
    outputs = list(project(x, norm, firsts, backend))
    for index, second, found in seconds:
        if not (found and type(second) is nn.Linear):
            outputs[index] = second(outputs[index])
        elif decay and index == decay[0]:
            outputs[index], decay = low_rank_decay(outputs[index], found[0], found[1], *decay[1:], backend), None
        else:
            outputs[index] = F.linear(outputs[index], *found)
    if decay:
        outputs[decay[0]] = log_decay(outputs[decay[0]], *decay[1:], backend=backend)
    return outputs


def project_in_parts(x: Tensor, norm: Any, linear: Any, sizes: Sequence[int], backend: Backend) -> Sequence[Tensor]:
    """`linear(norm(x)).split(sizes, -1)`. Fused, each part is contiguous, which spares later ops a copy."""
    of_norm, of_linear = plain_parameters(norm, linear)
    if not (of_linear and type(linear) is nn.Linear and of_linear[1] is None):
        return linear(x if norm is None else norm(x)).split(sizes, -1)
    matrices = of_linear[0].split(sizes)
    if of_norm and type(norm) is RMSNorm:
        return _norm_and_project(x, norm, of_norm[0], matrices, backend)
    return linears(x if norm is None else norm(x), matrices, backend=backend)


def gated_read_out(heads: Tensor, gate: Tensor | None, norm: Any, linear: Any, backend: Backend) -> Tensor:
    """`linear(norm(heads) * silu(gate))`, with the heads side by side. All but `heads` may be None.

    A `GatedRMSNorm` brings its own activation.
    """
    if type(norm) in (RMSNorm, GatedRMSNorm):
        of_norm, of_linear = plain_parameters(norm, linear)
        if of_norm:
            matrix = of_linear[0] if of_linear and type(linear) is nn.Linear and of_linear[1] is None else None
            output = gated_rms_norm(
                heads.flatten(2), gate, of_norm[0], matrix, head_size=norm.normalized_shape[0], eps=norm.eps,
                activation="silu" if type(norm) is RMSNorm else norm.activation, backend=backend,
            )  # fmt: skip
            return output if linear is None or matrix is not None else linear(output)
    if isinstance(norm, GatedRMSNorm):
        output = norm(heads.flatten(2), gate, backend=backend)
    else:
        output = (heads if norm is None else norm(heads)).flatten(2)
        output = output if gate is None else output * F.silu(gate)
    return output if linear is None else linear(output)
