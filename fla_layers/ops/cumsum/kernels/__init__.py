"""The scans in Triton. docs/scan-kernels.md explains them.

A tile has `chunks` unrelated chunks of `groups * depth` rows by `columns`. It is held as its `parts`: for each of the
`depth` steps within a group, a [chunks, groups, columns] tensor. Parts and groups are in the order of summation, so
only reading and writing know the direction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_layers.ops.cumsum.kernels.access import Strided
from fla_layers.ops.cumsum.kernels.lookback import lookback_kernel, status_allocator
from fla_layers.ops.cumsum.kernels.walk import walk_kernel
from fla_layers.ops.cumsum.records import Task, sum_dtype
from fla_layers.ops.cumsum.tiles import Tile, choose_tiling, is_aligned, lies_in_rows, strides
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import Launch
from fla_layers.runtime.sequences import Sequences

_TRITON_DTYPES = {torch.int32: tl.int32, torch.int64: tl.int64, torch.float32: tl.float32, torch.float64: tl.float64}


def bind_scan(task: Task, device: torch.device) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None], None]:
    """A function of the input, the result, the boundaries and the table of chunks.

    The first two only give addresses. The result is contiguous, aligned to 16 bytes, and apart from the input.
    """
    outer, length, inner = task.x.shape
    out = torch.empty(task.x.shape, dtype=task.dtype, device="meta")
    if inner == 1 and outer > 1 and 0 < task.x.stride(0) < task.x.stride(1):
        # The rows of a transposed matrix lie side by side, so they are read as columns.
        task, out = task._replace(x=task.x.transpose(0, 2), sequences=Sequences(1, length)), out.transpose(0, 2)
        inner = outer

    gpu, dtype = gpu_info(device), sum_dtype(task.x.dtype, task.dtype)
    tile, lag, registers = choose_tiling(task, gpu)
    size = min(task.chunk_size or length, length) if lag is None else tile.rows
    chunks = task.sequences.chunk_count(size) if task.table is None else len(task.table)
    blocks = ceil_div(inner, tile.columns)
    programs = ceil_div(chunks, tile.chunks) * blocks
    x_steps, out_steps = _steps(task.x, task), _steps(out, task)
    bind = partial(
        Launch, sequences=task.sequences.size, length=length, chunks=chunks, inner=inner,
        TILE=Tile(*map(tl.constexpr, tile)), SUM=_TRITON_DTYPES[dtype], REVERSE=task.reverse, NORMED=task.normed,
        num_warps=tile.warps, **({"maxnreg": registers} if registers else {}),
    )  # fmt: skip
    if lag is None:
        walk = bind(walk_kernel, programs, device, size=size)
        return lambda x, out, boundaries, table: walk(Strided(x, *x_steps), Strided(out, *out_steps), boundaries, table)
    lag = min(lag, programs)
    look_back = bind(lookback_kernel, programs + lag, device, lag=lag, NVIDIA=gpu.nvidia)
    status = status_allocator(chunks, tile.window, blocks * tile.columns, dtype, device)
    return lambda x, out, boundaries, _: look_back(Strided(x, *x_steps), Strided(out, *out_steps), boundaries, status())


def _steps(x: Tensor, task: Task) -> tuple[Any, ...]:
    """The fields of `Strided` after the tensor itself."""
    return *strides(x), tl.constexpr(lies_in_rows(x)), tl.constexpr(4 if is_aligned(x, task) else 1)
