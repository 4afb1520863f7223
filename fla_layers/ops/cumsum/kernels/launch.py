"""Launches the kernel that the plan names, and remembers how for the next input of that layout."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_layers.ops.cumsum.kernels.access import Strided
from fla_layers.ops.cumsum.kernels.relay import new_board, relay_kernel
from fla_layers.ops.cumsum.kernels.walk import walk_kernel
from fla_layers.ops.cumsum.records import Task, sum_dtype
from fla_layers.ops.cumsum.tiles import Tile, choose_plan, is_aligned, lies_in_rows, strides
from fla_layers.runtime.backend import check_interpretable
from fla_layers.runtime.dispatch import Relaunch, layout_of, on_device_of, remember
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.sequences import Sequences, to_device

_TRITON_DTYPES = {torch.int32: tl.int32, torch.int64: tl.int64, torch.float32: tl.float32, torch.float64: tl.float64}
_launches: dict[Hashable, Callable[..., None]] = {}


def scan(task: Task, out: Tensor) -> None:
    """`out` is contiguous, starts on a multiple of 16 bytes, and shares no memory with the input."""
    table = None if task.table is None else to_device(task.table, out.device)
    tensors = task.x, out, task.sequences.boundaries, table
    key = (*map(layout_of, tensors), task.reverse, task.chunk_size, task.normed)
    launch = _launches.get(key) or remember(_launches, key, _prepare(task, out))
    with on_device_of(out):
        launch(*tensors)


def _prepare(task: Task, out: Tensor) -> Callable[..., None]:
    """The result must not keep any of these tensors alive."""
    check_interpretable(task.x, out)
    outer, length, inner = task.x.shape
    if inner == 1 and outer > 1 and 0 < task.x.stride(0) < task.x.stride(1):
        # The rows of a transposed matrix lie side by side, so they are read as columns.
        task, out = task._replace(x=task.x.transpose(0, 2), sequences=Sequences(1, length)), out.transpose(0, 2)
        inner = outer

    gpu = gpu_info(out.device)
    tile, lag, registers = choose_plan(task, gpu)
    size = min(task.chunk_size or length, length) if lag is None else tile.rows
    chunks = task.sequences.chunk_count(size) if task.table is None else len(task.table)
    blocks = ceil_div(inner, tile.columns)
    programs = ceil_div(chunks, tile.chunks) * blocks
    lag = None if lag is None else min(lag, programs)
    dtype = sum_dtype(task.x.dtype, out.dtype)

    x_steps, out_steps = _steps(task.x, task), _steps(out, task)
    sizes = task.sequences.size, length, chunks, inner
    constants = Tile(*map(tl.constexpr, tile)), _TRITON_DTYPES[dtype], task.reverse, task.normed
    options = {"num_warps": tile.warps, "enable_fp_fusion": True}  # Triton 3.9 warns unless it is told
    if registers:
        options["maxnreg"] = registers
    kernel = Relaunch(walk_kernel if lag is None else relay_kernel, programs + (lag or 0), **options)

    def launch(x: Tensor, out: Tensor, boundaries: Tensor | None, table: Tensor | None) -> None:
        shared = Strided(x, *x_steps), Strided(out, *out_steps), boundaries, *sizes
        if lag is None:
            kernel(*shared, size, table, *constants)
        else:
            board = new_board(chunks, tile.window, blocks * tile.columns, dtype, x.device)
            kernel(*shared, board, lag, gpu.nvidia, *constants)

    return launch


def _steps(x: Tensor, task: Task) -> tuple[Any, ...]:
    """The fields of `Strided` after the tensor itself."""
    return *strides(x), tl.constexpr(lies_in_rows(x)), tl.constexpr(4 if is_aligned(x, task) else 1)
