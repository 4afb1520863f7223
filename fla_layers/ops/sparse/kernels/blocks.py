"""From the columns of ready scores to blocks, and from blocks back to positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.sparse.kernels.place import FAR
from fla_layers.ops.sparse.kernels.ranking import HIDDEN, rank_of
from fla_layers.runtime.gpu import ceil_div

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


def block_argmax(scores: Tensor, counts: Tensor, size: int) -> Tensor:
    """The best of each block among a row's first `counts` columns, or -1, from [rows, width]."""
    best = scores.new_empty(len(scores), ceil_div(scores.shape[1], size), dtype=torch.int64)
    columns = 16 if size <= 32 else 128
    block_argmax_kernel[(ceil_div(best.numel() * columns, _ELEMENTS),)](
        best, scores, counts, best.numel(), scores.shape[1], size, _ELEMENTS // columns, columns, enable_fp_fusion=True
    )
    return best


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


def block_positions(blocks: Tensor, ends: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
    """For [rows, top_k]: the positions clamped into `length`, and whether each comes before its row's end."""
    positions = blocks.new_empty(len(blocks), blocks.shape[1] * size, dtype=torch.int32)
    valid = torch.empty_like(positions, dtype=torch.bool)
    block_positions_kernel[(ceil_div(valid.numel(), _ELEMENTS),)](
        positions, valid, blocks, ends, valid.numel(), valid.shape[1], length, size, _ELEMENTS, enable_fp_fusion=True
    )
    return positions, valid
