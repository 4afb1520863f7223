"""The scans as ops. A scan's gradient is the same scan in the other direction."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fla_layers.ops.cumsum import pytorch
from fla_layers.ops.cumsum.checks import check_indices, dtype_to_read
from fla_layers.ops.cumsum.records import LONGEST_WALK, Scan, ScanInto, Task, sum_dtype
from fla_layers.runtime.backend import uses_triton
from fla_layers.runtime.op import define_op
from fla_layers.runtime.sequences import Sequences, placed_boundaries, to_device


def _plan(inputs: Scan, normed: bool = False) -> Callable[..., Tensor]:
    """The function also takes a contiguous, aligned tensor apart from `x`, which the kernels then write to."""
    x, axis, dtype, backend, reverse, casts_first, chunk_size, offsets, indices = inputs
    shape, read_dtype = x.shape, dtype_to_read(x.dtype, dtype) if casts_first else x.dtype
    outer, length, _ = sizes = shape[:axis].numel(), shape[axis : axis + 1].numel(), shape[axis + 1 :].numel()
    if (offsets is not None or chunk_size is not None) and length > LONGEST_WALK:
        raise ValueError(f"the input has {length:,} tokens, but chunks or packing allow {LONGEST_WALK:,}")

    def task_of(x: Tensor, offsets: Tensor | None, indices: Tensor | None) -> Task:
        view = x.to(read_dtype).reshape(sizes)
        return Task(view, dtype, Sequences(outer, length, offsets), reverse, chunk_size, indices, normed)

    def on_pytorch(inputs: Scan, out: Tensor | None = None) -> Tensor:
        task = task_of(inputs.x, *_placed_tables(inputs))
        if task.x.numel() == 0:
            return task.x.new_empty(shape, dtype=dtype)
        return pytorch.scan(task).contiguous().view(shape).detach()  # autograd would forbid changing a view in place

    if not uses_triton(backend, x, takes_float64=True) or x.numel() == 0:
        return on_pytorch

    from fla_layers.ops.cumsum.kernels import bind_scan

    # A stand-in without memory shows whether the input must be copied, and how the copy will lie.
    stand_in = torch.empty_strided(shape, x.stride(), dtype=x.dtype, device="meta")
    task = task_of(stand_in, offsets, indices)
    is_copied = task.x.untyped_storage() is not stand_in.untyped_storage()
    launch = bind_scan(task if is_copied else task_of(x, offsets, indices), x.device)

    def on_triton(inputs: Scan, out: Tensor | None = None) -> Tensor:
        x = inputs.x.to(read_dtype).reshape(sizes) if is_copied else inputs.x
        out = x.new_empty(shape, dtype=dtype) if out is None else out
        launch(x, out, *_placed_tables(inputs))
        return out

    return on_triton


def _placed_tables(inputs: Scan) -> tuple[Tensor | None, Tensor | None]:
    if inputs.offsets is None:
        return None, None
    boundaries = placed_boundaries("offsets", inputs.offsets, inputs.x)
    if inputs.indices is None or inputs.chunk_size is None:
        return boundaries, None
    check_indices(inputs.indices, inputs.offsets, inputs.chunk_size, inputs.x.device)
    return boundaries, to_device(inputs.indices, inputs.x.device)


def _plan_into(inputs: ScanInto) -> Callable[[ScanInto], None]:
    run, is_writable = _plan(inputs.scan), inputs.out.is_contiguous() and inputs.out.data_ptr() % 16 == 0

    def into(inputs: ScanInto) -> None:
        out, scan = inputs
        is_apart = out.untyped_storage().data_ptr() != scan.x.untyped_storage().data_ptr()
        if (sums := run(scan, out if is_writable and is_apart else None)) is not out:
            out.copy_(sums)

    return into


def _fake(inputs: Scan) -> Tensor:
    return inputs.x.new_empty(inputs.x.shape, dtype=inputs.dtype)


def _fake_into(inputs: ScanInto) -> None:
    return None


def _save(inputs: Scan, _: Tensor) -> tuple[Scan, torch.dtype]:
    return inputs._replace(x=None, casts_first=False), inputs.x.dtype  # type: ignore[arg-type]


def _gradient(saved: tuple[Scan, torch.dtype], d_sums: Tensor) -> list[Tensor]:
    inputs, dtype = saved
    return [scan(inputs._replace(x=d_sums, dtype=dtype, reverse=not inputs.reverse))]


def _tangent(saved: tuple[Scan, torch.dtype], change: Tensor) -> Tensor:
    return scan(saved[0]._replace(x=change))


def _normed_gradient(inputs: Scan, d_shares: Tensor) -> list[Tensor]:
    """From the input, since half precision rounds the result too coarsely for these subtractions."""
    x, axis, dtype = inputs[:3]
    total = x.sum(axis, keepdim=True, dtype=sum_dtype(x.dtype, dtype))
    later = scan(inputs._replace(x=d_shares, dtype=total.dtype, reverse=True))
    mean = (later * (x / total)).sum(axis, keepdim=True)
    return [((later - mean) / total).to(x.dtype)]


def _normed_tangent(inputs: Scan, change: Tensor) -> Tensor:
    x, axis, dtype = inputs[:3]
    total = x.sum(axis, keepdim=True, dtype=sum_dtype(x.dtype, dtype))
    return scan(inputs._replace(x=(change - x / total * change.sum(axis, keepdim=True, dtype=total.dtype)) / total))


scan = define_op("scan", plan=_plan, fake=_fake, save=_save, backward=_gradient, tangent=_tangent)
scan_into = define_op("scan_into", plan=_plan_into, fake=_fake_into, mutates=("out",))
normed_scan = define_op(
    "normed_scan", plan=partial(_plan, normed=True), fake=_fake, backward=_normed_gradient, tangent=_normed_tangent
)
