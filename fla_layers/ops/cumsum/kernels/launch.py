"""Launches the kernel that the plan names."""

from functools import cache, lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_layers.ops._common.backend import check_interpretable
from fla_layers.ops._common.card import card_of, ceil_div
from fla_layers.ops._common.sequences import Sequences, to_device
from fla_layers.ops.cumsum.kernels.access import Strided
from fla_layers.ops.cumsum.kernels.relay import new_board, relay_kernel
from fla_layers.ops.cumsum.kernels.walk import walk_kernel
from fla_layers.ops.cumsum.records import Task, sum_dtype
from fla_layers.ops.cumsum.tiles import Tile, choose_plan, is_aligned, lies_in_rows, strides

_TRITON_DTYPES = {torch.int32: tl.int32, torch.int64: tl.int64, torch.float32: tl.float32, torch.float64: tl.float64}
_constant = lru_cache(typed=True)(tl.constexpr)  # Triton finds its build sooner when it is given the same objects


def scan(task: Task, out: Tensor) -> None:
    """`out` is contiguous, starts on a multiple of 16 bytes, and shares no memory with the input."""
    check_interpretable(task.x, out)
    outer, length, inner = task.x.shape
    if inner == 1 and outer > 1 and 0 < task.x.stride(0) < task.x.stride(1):
        # The rows of a transposed matrix lie side by side, so they are read as columns.
        task, out = task._replace(x=task.x.transpose(0, 2), sequences=Sequences(1, length)), out.transpose(0, 2)
        inner = outer

    x, sequences = task.x, task.sequences
    tile, lag, registers = choose_plan(task, card_of(x.device))
    size = min(task.chunk_size or length, length) if lag is None else tile.rows
    table = None if task.table is None else to_device(task.table, x.device)
    chunks = sequences.chunk_count(size) if table is None else len(table)
    blocks = ceil_div(inner, tile.columns)
    programs = ceil_div(chunks, tile.chunks) * blocks
    dtype = sum_dtype(x.dtype, out.dtype)

    shared = (_strided(x, task), _strided(out, task), sequences.boundaries, sequences.size, length, chunks, inner)
    options: dict[str, Any] = {
        "TILE": _as_constants(tile),
        "SUM": _TRITON_DTYPES[dtype],
        "REVERSE": task.reverse,
        "NORMED": task.normed,
        "num_warps": tile.warps,
        "enable_fp_fusion": True,  # Triton 3.9 warns unless it is told
    }
    if registers:
        options["maxnreg"] = registers
    with torch.cuda.device_of(x):
        if lag is None:
            walk_kernel[(programs,)](*shared, size, table, **options)
        else:
            lag = min(lag, programs)
            board = new_board(chunks, tile.window, blocks * tile.columns, dtype, x.device)
            relay_kernel[(programs + lag,)](*shared, board, lag, **options)


def _strided(x: Tensor, task: Task) -> Strided:
    return Strided(x, *strides(x), _constant(lies_in_rows(x)), _constant(4 if is_aligned(x, task) else 1))


@cache
def _as_constants(tile: Tile) -> Tile:
    return Tile(*map(tl.constexpr, tile))
