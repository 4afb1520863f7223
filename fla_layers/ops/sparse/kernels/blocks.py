"""From the columns of ready scores to blocks, and from blocks back to positions."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.sparse.kernels.place import FAR
from fla_layers.ops.sparse.kernels.ranking import HIDDEN, rank_of
from fla_layers.ops.sparse.records import Rows
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch

_ELEMENTS = 2048  # of one tile


@triton.jit(do_not_specialize=["total", "width"])
def block_argmax_kernel(
    best: tl.tensor, scores: tl.tensor, counts: tl.tensor, total: tl.tensor, width: tl.tensor,
    SIZE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    row, first = number // tl.cdiv(width, SIZE), (number % tl.cdiv(width, SIZE)).to(tl.int32) * SIZE
    end = tl.minimum(tl.load(counts + row, number < total, 0), tl.minimum(first + SIZE, width))
    peak, place = tl.full([BM], HIDDEN, tl.int32), tl.full([BM], -1, tl.int32)
    for start in range(0, SIZE, BN):
        column = first[:, None] + start + tl.arange(0, BN)
        rank = rank_of(tl.load(scores + row[:, None] * width + column, column < end[:, None]), column < end[:, None])
        highest = tl.max(rank, 1)
        place = tl.where(highest > peak, tl.min(tl.where(rank == highest[:, None], column, FAR), 1), place)
        peak = tl.maximum(peak, highest)
    tl.store(best + number, place, number < total)


def bind_block_argmax(rows: Rows) -> Callable[[Rows], Tensor]:
    (count, width), columns = rows.values.shape, 16 if rows.size <= 32 else 128
    launch = Launch(
        block_argmax_kernel, ceil_div(count * rows.length * columns, _ELEMENTS), rows.values.device,
        total=count * rows.length, width=width, SIZE=rows.size, BM=_ELEMENTS // columns, BN=columns,
    )  # fmt: skip

    def block_argmax(rows: Rows) -> Tensor:
        launch(best := rows.values.new_empty(count, rows.length, dtype=torch.int64), rows.values, rows.ends)
        return best

    return block_argmax


@triton.jit(do_not_specialize=["total", "length"])
def block_positions_kernel(
    positions: tl.tensor, valid: tl.tensor, blocks: tl.tensor, ends: tl.tensor,
    total: tl.tensor, slots: tl.tensor, length: tl.tensor, SIZE: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    block = tl.minimum(tl.maximum(tl.load(blocks + slot // SIZE, slot < total, -1), -1), FAR)
    position = block.to(tl.int64) * SIZE + slot % SIZE
    tl.store(valid + slot, (position >= 0) & (position < tl.load(ends + slot // slots, slot < total)), slot < total)
    tl.store(positions + slot, tl.maximum(tl.minimum(position, length - 1), 0), slot < total)


def bind_block_positions(rows: Rows) -> Callable[[Rows], tuple[Tensor, Tensor]]:
    count, slots = len(rows.values), rows.values.shape[1] * rows.size
    launch = Launch(
        block_positions_kernel, ceil_div(count * slots, _ELEMENTS), rows.values.device, total=count * slots,
        slots=slots, length=rows.length, SIZE=rows.size, BN=_ELEMENTS,
    )  # fmt: skip

    def block_positions(rows: Rows) -> tuple[Tensor, Tensor]:
        positions, valid = (rows.values.new_empty(count, slots, dtype=dtype) for dtype in (torch.int32, torch.bool))
        launch(positions, valid, rows.values, rows.ends)
        return positions, valid

    return block_positions
