"""The scans as torch.library ops. A scan's gradient is the same scan in the other direction."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.cumsum import pytorch
from fla_layers.ops.cumsum.checks import cast_for_sum, check_indices
from fla_layers.ops.cumsum.records import LONGEST_WALK, Task, sum_dtype
from fla_layers.ops.cumsum.transforms import differentiable_op
from fla_layers.runtime.backend import uses_triton
from fla_layers.runtime.dispatch import register_op
from fla_layers.runtime.sequences import Sequences


def _scan(
    x: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    chunk_size: int | None,
    reverse: bool,
    dtype: torch.dtype,
    casts_first: bool,
    backend: str,
) -> Tensor:
    """Sums along `axis` within chunks, or within whole sequences if `chunk_size` is None.

    `casts_first` casts to `dtype` in here, where the gradient does not have to pass back through that dtype.
    """
    x = cast_for_sum(x, dtype) if casts_first else x
    if (offsets is not None or chunk_size is not None) and x.shape[axis] > LONGEST_WALK:
        raise ValueError(f"the input has {x.shape[axis]:,} tokens, but chunks or packing allow {LONGEST_WALK:,}")
    task = _task(x, axis, dtype, offsets, reverse=reverse, chunk_size=chunk_size, table=indices)
    if offsets is not None and indices is not None and chunk_size is not None:
        check_indices(indices, offsets, chunk_size)
    return _run(task, x.shape, backend)


@register_op("scan_into", mutates_args=("out",))
def scan_into(out: Tensor, x: Tensor, axis: int, reverse: bool, backend: str) -> None:
    x = cast_for_sum(x, out.dtype)
    apart = out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
    direct = apart and out.is_contiguous() and out.data_ptr() % 16 == 0
    sums = _run(_task(x, axis, out.dtype, reverse=reverse), x.shape, backend, out if direct else None)
    if sums is not out:
        out.copy_(sums)


def _normed_scan(x: Tensor, axis: int, dtype: torch.dtype, backend: str) -> Tensor:
    return _run(_task(x, axis, dtype, normed=True), x.shape, backend)


def _task(x: Tensor, axis: int, dtype: torch.dtype, offsets: Tensor | None = None, **options: Any) -> Task:
    shape = x.shape
    view = x.reshape(shape[:axis].numel(), shape[axis : axis + 1].numel(), shape[axis + 1 :].numel())
    return Task(view, dtype, Sequences.of(view, offsets, "offsets"), **options)


def _run(task: Task, shape: torch.Size, backend: str, out: Tensor | None = None) -> Tensor:
    """Only the kernels write to `out`."""
    on_triton = uses_triton(backend, task.x, takes_float64=True)
    if task.x.numel() == 0:
        return task.x.new_empty(shape, dtype=task.dtype)
    if not on_triton:
        return pytorch.scan(task).contiguous().view(shape).detach()  # autograd would forbid changing a view in place

    from fla_layers.ops.cumsum import kernels

    out = task.x.new_empty(shape, dtype=task.dtype) if out is None else out
    kernels.scan(task, out.view(task.x.shape))
    return out


def _fake(
    x: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    chunk_size: int | None,
    reverse: bool,
    dtype: torch.dtype,
    casts_first: bool,
    backend: str,
) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _normed_fake(x: Tensor, axis: int, dtype: torch.dtype, backend: str) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, offsets, indices, ctx.axis, ctx.chunk_size, ctx.reverse, ctx.dtype, _, ctx.backend = inputs
    ctx.x_dtype = x.dtype
    ctx.save_for_backward(offsets, indices)
    ctx.save_for_forward(offsets, indices)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sums = scan(grad, *ctx.saved_tensors, ctx.axis, ctx.chunk_size, not ctx.reverse, ctx.x_dtype, False, ctx.backend)
    return sums, *[None] * 8


def _tangent(ctx: Any, change: Tensor, *_: None) -> Tensor:
    return scan(change, *ctx.saved_tensors, ctx.axis, ctx.chunk_size, ctx.reverse, ctx.dtype, False, ctx.backend)


def _save_normed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.axis, ctx.dtype, ctx.backend = inputs
    ctx.save_for_backward(x)  # not the output, which half precision rounds too coarsely for the subtractions below
    ctx.save_for_forward(x)


def _normed_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x,) = ctx.saved_tensors
    total = x.sum(ctx.axis, keepdim=True, dtype=sum_dtype(x.dtype, ctx.dtype))
    later = scan(grad, None, None, ctx.axis, None, True, total.dtype, False, ctx.backend)
    mean = (later * (x / total)).sum(ctx.axis, keepdim=True)
    return ((later - mean) / total).to(x.dtype), None, None, None


def _normed_tangent(ctx: Any, change: Tensor, *_: None) -> Tensor:
    (x,) = ctx.saved_tensors
    total = x.sum(ctx.axis, keepdim=True, dtype=sum_dtype(x.dtype, ctx.dtype))
    of_shares = (change - x / total * change.sum(ctx.axis, keepdim=True, dtype=total.dtype)) / total
    return scan(of_shares, None, None, ctx.axis, None, False, ctx.dtype, False, ctx.backend)


scan = differentiable_op("scan", _scan, _fake, _save, _gradient, _tangent)
normed_scan = differentiable_op(
    "normed_scan", _normed_scan, _normed_fake, _save_normed, _normed_gradient, _normed_tangent
)
