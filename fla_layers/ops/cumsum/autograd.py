"""The scans as torch.library ops. A scan's gradient is the same scan in the other direction."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops._common.backend import uses_triton
from fla_layers.ops._common.sequences import Sequences
from fla_layers.ops.cumsum import pytorch
from fla_layers.ops.cumsum.checks import check_indices
from fla_layers.ops.cumsum.records import LONGEST_WALK, Task, sum_dtype


@torch.library.custom_op("fla_layers::scan", mutates_args=())
def scan(
    x: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    chunk_size: int | None,
    reverse: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """Sums along `axis` within chunks, or within whole sequences if `chunk_size` is None."""
    if (offsets is not None or chunk_size is not None) and x.shape[axis] > LONGEST_WALK:
        raise ValueError(f"the input has {x.shape[axis]:,} tokens, but chunks or packing allow {LONGEST_WALK:,}")
    task = _task(x, axis, dtype, offsets, reverse=reverse, chunk_size=chunk_size, table=indices)
    if offsets is not None and indices is not None and chunk_size is not None:
        check_indices(indices, offsets, chunk_size)
    return _run(task, x.shape, backend)


@torch.library.custom_op("fla_layers::scan_into", mutates_args=("out",))
def scan_into(out: Tensor, x: Tensor, axis: int, reverse: bool, backend: str) -> None:
    apart = out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
    direct = apart and out.is_contiguous() and out.data_ptr() % 16 == 0
    sums = _run(_task(x, axis, out.dtype, reverse=reverse), x.shape, backend, out if direct else None)
    if sums is not out:
        out.copy_(sums)


@torch.library.custom_op("fla_layers::normed_scan", mutates_args=())
def normed_scan(x: Tensor, axis: int, dtype: torch.dtype, backend: str) -> Tensor:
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


@scan.register_fake
def _(
    x: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    chunk_size: int | None,
    reverse: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@normed_scan.register_fake
def _(x: Tensor, axis: int, dtype: torch.dtype, backend: str) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, offsets, indices, ctx.axis, ctx.chunk_size, ctx.reverse, _, ctx.backend = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(offsets, indices)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, indices = ctx.saved_tensors
    return scan(grad, offsets, indices, ctx.axis, ctx.chunk_size, not ctx.reverse, ctx.dtype, ctx.backend), *[None] * 7


def _save_normed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.axis, _, ctx.backend = inputs
    ctx.save_for_backward(x)  # not the output, which half precision rounds too coarsely for the subtraction below


def _backward_normed(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x,) = ctx.saved_tensors
    dtype = sum_dtype(x.dtype, grad.dtype)
    later = scan(grad, None, None, ctx.axis, None, True, dtype, ctx.backend)
    total = x.sum(ctx.axis, keepdim=True, dtype=dtype)
    mean = (later * x).sum(ctx.axis, keepdim=True) / total
    return ((later - mean) / total).to(x.dtype), None, None, None


scan.register_autograd(_backward, setup_context=_save)
normed_scan.register_autograd(_backward_normed, setup_context=_save_normed)
