"""Choices among ready scores: a row's top k, each block's best column, and the positions in chosen blocks.

Top-k is a radix select: it finds the k-th largest score two bits at a time, then writes out what reaches it.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.sparse.kernels.launches import per_layout
from fla_layers.ops.sparse.kernels.place import FAR
from fla_layers.ops.sparse.records import Rows
from fla_layers.ops.sparse.tiles import choose_row_tile, choose_step_tile
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch

HIDDEN = tl.constexpr(-(2**31))  # below the rank of -inf
HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit
def rank_of(scores: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. NaN comes first, as in torch.sort, and the two zeros are equal."""
    scores = scores.to(tl.float32)
    bits = scores.to(tl.int32, bitcast=True)
    rank = tl.where(scores != scores, HIGHEST, tl.where(bits < 0, -(bits & HIGHEST), bits))
    return tl.where(visible, rank, HIDDEN)


@triton.jit
def _ranks(source: tl.tensor, start: tl.tensor, count: tl.tensor, BN: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, BN)
    return rank_of(tl.load(source[:, None] + column, column < count[:, None]), column < count[:, None])


@triton.jit
def _select(
    target: tl.tensor, source: tl.tensor, count: tl.tensor, top_k: tl.tensor, BM: tl.constexpr, BN: tl.constexpr
) -> None:
    """For BM rows: writes the best of `count` columns to the first `min(count, top_k)` slots, in no special order."""
    widest = tl.max(count)

    # At least top_k ranks are in [bar, bar + 4 * step) or above it, and `above` of them are above.
    bar, reaching, above = tl.full([BM], HIDDEN, tl.int32), count, count * 0
    step = tl.full([], 2**30, tl.int32)
    while (step > 0) & (tl.max(reaching) > top_k):
        first, second, third = tl.zeros([BM, BN], tl.int32), tl.zeros([BM, BN], tl.int32), tl.zeros([BM, BN], tl.int32)
        for start in range(0, widest, BN):
            rank = _ranks(source, start, count, BN)
            first += (rank >= (bar + step)[:, None]).to(tl.int32)
            second += (rank >= (bar + step + step)[:, None]).to(tl.int32)
            third += (rank >= (bar + step + step + step)[:, None]).to(tl.int32)
        tallies = tl.sum(first, 1), tl.sum(second, 1), tl.sum(third, 1)
        for tally in tl.static_range(3):
            enough = tallies[tally] >= top_k
            bar, reaching = tl.where(enough, bar + step, bar), tl.where(enough, tallies[tally], reaching)
            above = tl.where(enough, above, tl.maximum(above, tallies[tally]))
        step = step // 4

    # Where more than top_k reach the bar, those on it are tied, and the first of them fill the list.
    has_ties, taken, tied = (reaching > top_k)[:, None], count * 0, above
    for start in range(0, widest, BN):
        rank, column = _ranks(source, start, count, BN), start + tl.arange(0, BN)
        is_tied = has_ties & (rank == bar[:, None])
        is_taken = (rank >= bar[:, None]) & (column < count[:, None]) & ~is_tied
        marks = is_taken.to(tl.int32) + (is_tied.to(tl.int32) << 16)  # two counts in one scan
        before, marked = tl.cumsum(marks, 1) - marks, tl.sum(marks, 1)
        slot = tl.where(is_tied, tied[:, None] + (before >> 16), taken[:, None] + (before & 0xFFFF))
        tl.store(target[:, None] + slot, column[None, :], (is_taken | is_tied) & (slot < top_k))
        taken, tied = taken + (marked & 0xFFFF), tied + (marked >> 16)


@triton.jit(do_not_specialize=["rows", "width"])
def top_k_kernel(
    chosen: tl.tensor, scores: tl.tensor, counts: tl.tensor, rows: tl.tensor, width: tl.tensor, top_k: tl.tensor,
    BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    count = tl.minimum(tl.maximum(tl.load(counts + row, row < rows, 0), 0), width).to(tl.int32)
    _select(chosen + row * top_k, scores + row * width, count, top_k, BM, BN)


@per_layout
def top_k(scores: Tensor, counts: Tensor, k: int) -> Callable[..., Tensor]:
    """The best `k` of each row's first `counts` columns, from [rows, width]."""
    (rows, width), tile = scores.shape, choose_row_tile(scores.shape[1])
    launch = Launch(
        top_k_kernel, ceil_div(rows, tile.rows), scores.device, rows=rows, width=width, top_k=k, BM=tile.rows,
        BN=tile.keys, num_warps=tile.warps,
    )  # fmt: skip

    def run(scores: Tensor, counts: Tensor, k: int) -> Tensor:
        launch(chosen := scores.new_full((rows, k), -1, dtype=torch.int32), scores, counts)
        # Adding zero makes the two zeros one. Equal scores are in the order of their columns already.
        best = (scores.gather(1, chosen.clamp_min(0).long()) + 0).masked_fill_(chosen < 0, -torch.inf)
        return chosen.gather(1, best.argsort(dim=1, descending=True, stable=True))

    return run


@triton.jit(do_not_specialize=["width", "top_k"])
def step_lists_kernel(
    chosen: tl.tensor, scores: tl.tensor, positions: tl.tensor, width: tl.tensor, top_k: tl.tensor,
    H: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    before = (tl.load(positions + row // H) + 1 - OWN) // SIZE
    count, target = tl.minimum(tl.maximum(before, 0), width).to(tl.int32), chosen + row * top_k
    if OWN:
        tl.store(target, before)
    _select(target + OWN, scores + row * width, count, top_k - OWN, 1, BN)
    for start in range(OWN + tl.max(count), top_k, BN):
        slot = start + tl.arange(0, BN)[None, :]
        tl.store(target[:, None] + slot, -1, slot < top_k)


@per_layout
def step_lists(scores: Tensor, positions: Tensor, k: int, size: int, own: bool) -> Callable[..., Tensor]:
    """From [B, 1, heads, blocks of `size` tokens]: the best `k` whole blocks up to each row's position, in any order.

    With `own`, the first of them is the position's own block.
    """
    (rows, _, heads, width), (columns, warps) = scores.shape, choose_step_tile(scores.shape[3])
    launch = Launch(
        step_lists_kernel, rows * heads, scores.device, width=width, top_k=k, H=heads, SIZE=size, OWN=int(own),
        BN=columns, num_warps=warps,
    )  # fmt: skip

    def run(scores: Tensor, positions: Tensor, *_: object) -> Tensor:
        launch(chosen := scores.new_empty(rows, 1, heads, k, dtype=torch.int32), scores, positions)
        return chosen

    return run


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
