"""The steps between a block's matrix products, each in one pass over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fla_layers.ops.fused import pytorch
from fla_layers.ops.fused.route import (
    check_backward,
    check_floats,
    contiguous,
    kernels,
    needs_gradient,
    runs_kernels,
)
from fla_layers.runtime.backend import Backend, accumulator_dtype, autocast_is_on, follow_autocast
from fla_layers.runtime.checks import check_shape
from fla_layers.runtime.export import is_exporting


def log_decay(
    logits: Tensor, normalizer: float = 16, clamp_min: float | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """GLA's gate: `logsigmoid(logits) / normalizer`, and at least `clamp_min`."""
    check_floats(backend, logits=logits)
    if not normalizer > 0:
        raise ValueError(f"normalizer is {normalizer!r}, expected a positive number")
    if not runs_kernels(backend, logits):
        if _is_compiled() and clamp_min is None and needs_gradient(logits):
            return _TracedLogDecay.apply(logits, normalizer)
        return pytorch.log_decay(logits, normalizer, clamp_min)
    arguments = logits.contiguous(), float(normalizer), None if clamp_min is None else float(clamp_min)
    return _LogDecay.apply(*arguments) if needs_gradient(logits) else kernels().log_decay(*arguments)


def swiglu(gate: Tensor, up: Tensor, out_weight: Tensor | None = None, *, backend: Backend = "auto") -> Tensor:
    """`silu(gate) * up`, for two tensors [..., C].

    With `out_weight` [out, C], the result goes through that linear map, and is not kept for the backward pass.
    """
    check_floats(backend, ("out_weight",), gate=gate, up=up, out_weight=out_weight)
    _check_alike("up", up, gate)
    return _run("swiglu", (gate, up), (), () if out_weight is None else (out_weight,), backend)[0]


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    out_weight: Tensor | None = None,
    *,
    head_size: int | None = None,
    eps: float = 1e-5,
    backend: Backend = "auto",
) -> Tensor:
    """The RMS norm of each head of `x`, times `weight` and `silu(gate)`.

    Args:
        x, gate: [..., C], with the heads side by side. None leaves the gate out.
        weight: [head_size], the same for all heads.
        out_weight: [out, C]. The result goes through this linear map, and is not kept for the backward pass.
        head_size: A divisor of C. None means C.
    """
    check_floats(backend, ("gate", "weight", "out_weight"), x=x, gate=gate, weight=weight, out_weight=out_weight)
    if gate is not None:
        _check_alike("gate", gate, x)
    options = _checked_head_size(x, weight, head_size), float(eps)
    return _run("rms_norm", (x, gate, weight), options, () if out_weight is None else (out_weight,), backend)[0]


def rms_norm_linears(
    x: Tensor, weight: Tensor | None, matrices: Sequence[Tensor], *, eps: float = 1e-5, backend: Backend = "auto"
) -> tuple[Tensor, ...]:
    """`linear(rms_norm(x) * weight, matrix)` for each matrix [out, C]. The norm is not kept for the backward pass."""
    check_floats(backend, ("weight",), x=x, weight=weight)
    if len(matrices) == 0:
        raise ValueError("matrices is empty, expected at least one")
    return _run("rms_norm", (x, None, weight), (_checked_head_size(x, weight, None), float(eps)), matrices, backend)


def _is_compiled() -> bool:
    """Export keeps no backward pass to save memory in, and its strict mode would lose our own."""
    return torch.compiler.is_compiling() and not is_exporting()


def _check_alike(name: str, x: Tensor, other: Tensor) -> None:
    if x.shape != other.shape:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {list(other.shape)}")


def _checked_head_size(x: Tensor, weight: Tensor | None, head_size: int | None) -> int:
    if x.ndim == 0:
        raise ValueError("x has shape [], expected [..., channels]")
    size = x.shape[-1] if head_size is None else head_size
    if size < 1 or x.shape[-1] % size:
        raise ValueError(f"head_size is {size}, expected a positive divisor of the {x.shape[-1]} channels of x")
    if weight is not None:
        check_shape("weight", weight, head_size=size)
    return size


def _run(
    step: str, inputs: tuple[Any, ...], options: tuple[Any, ...], matrices: Sequence[Tensor], backend: str
) -> tuple[Tensor, ...]:
    """Both paths have a function named `step`. Returns its result, or that result through each of `matrices`."""
    x, dtype = inputs[0], inputs[0].dtype
    for matrix in matrices:
        if matrix.ndim != 2 or matrix.shape[1] != x.shape[-1]:
            raise ValueError(f"a linear map has shape {list(matrix.shape)}, expected [out, channels={x.shape[-1]}]")
    casts = len(matrices) > 0 and dtype != torch.float64 and autocast_is_on(x)
    options = *options, torch.get_autocast_dtype(x.device.type) if casts else dtype

    if runs_kernels(backend, *inputs):
        if needs_gradient(*inputs, *matrices):
            matrices = [follow_autocast(matrix) for matrix in matrices] if casts else matrices
            return _Recomputed.apply(step, options, len(inputs), *contiguous(*inputs), *matrices)
        y = getattr(kernels(), step)(*contiguous(*inputs), *options)
        if kernels().suits_one_launch(y, matrices):
            return kernels().project_few_rows(y, matrices)
        return _through(matrices, y)

    expression = getattr(pytorch, step)
    if not (_is_compiled() and needs_gradient(*matrices)):
        return _through(matrices, expression(*inputs, *options))
    # Left alone, the compiler keeps whatever a matrix product reads, and so any view made outside the checkpoint.
    rows = checkpoint(
        lambda *inputs: expression(*inputs, *options).reshape(-1, x.shape[-1]), *inputs, use_reentrant=False
    )
    return tuple(y.view(*x.shape[:-1], y.shape[1]) for y in _through(matrices, rows))


def _through(matrices: Sequence[Tensor], y: Tensor) -> tuple[Tensor, ...]:
    return tuple([F.linear(y, matrix) for matrix in matrices]) if matrices else (y,)


class _Recomputed(torch.autograd.Function):
    """Keeps only the step's inputs. Its backward kernel also writes the result again, for the matrices' gradients."""

    @staticmethod
    def forward(ctx: Any, step: str, options: tuple[Any, ...], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.step, ctx.options, ctx.count = step, options, count
        ctx.save_for_backward(*tensors)
        return _through(tensors[count:], getattr(kernels(), step)(*tensors[:count], *options))

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        check_backward(*d_outputs)
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[3 + ctx.count :]
        inputs, matrices = saved[: ctx.count], saved[ctx.count :]
        sizes = [len(matrix) for matrix in matrices]
        if matrices:
            d_outputs = tuple([d.flatten(0, -2) if d.ndim > 1 else d[None] for d in d_outputs])
        # For many narrow maps, two large products repay the copy. For SwiGLU's two wide ones they do not.
        if joined := len(matrices) > 2 and all(wanted):
            d_outputs, matrices = (torch.cat(d_outputs, 1),), (torch.cat(matrices),)
        dy = _summed_products(d_outputs, matrices) if matrices else d_outputs[0].contiguous()
        y: Any = torch.empty_like(dy) if any(wanted) else None
        d_inputs = getattr(kernels(), f"{ctx.step}_backward")(dy, y, *inputs, *ctx.options[:-1])
        d_matrices: Any = [torch.mm(d.t(), y) if needed else None for d, needed in zip(d_outputs, wanted, strict=False)]
        return None, None, None, *d_inputs, *(d_matrices[0].split(sizes) if joined else d_matrices)


def _summed_products(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    total = lefts[0].new_empty(len(lefts[0]), rights[0].shape[1])
    torch.mm(lefts[0], rights[0], out=total)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


class _LogDecay(torch.autograd.Function):
    """Unless it was clamped, the output tells the gradient, and the recurrence keeps that anyway."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, normalizer: float, clamp_min: float | None) -> Tensor:
        decay = kernels().log_decay(logits, normalizer, clamp_min)
        ctx.options = normalizer, clamp_min
        ctx.save_for_backward(decay if clamp_min is None else logits)
        return decay

    @staticmethod
    def backward(ctx: Any, d_decay: Tensor) -> tuple[Tensor | None, ...]:
        check_backward(d_decay)
        return kernels().log_decay_backward(d_decay.contiguous(), *ctx.saved_tensors, *ctx.options), None, None


class _TracedLogDecay(torch.autograd.Function):
    """The same saving, for the compiler."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, normalizer: float) -> Tensor:
        decay = pytorch.log_decay(logits, normalizer, None)
        ctx.normalizer = normalizer
        ctx.save_for_backward(decay)
        return decay

    @staticmethod
    def backward(ctx: Any, d_decay: Tensor) -> tuple[Tensor | None, ...]:
        (decay,) = ctx.saved_tensors
        slope = (decay.to(accumulator_dtype(decay.dtype)) * ctx.normalizer).expm1() / -ctx.normalizer
        return (d_decay * slope).to(decay.dtype), None
