"""A decoupled look-back scan, for a few long sequences: a program for each tile.

A program draws a ticket, publishes the total of that tile in the status array, and then scans the tile `lag` tickets
back. It only ever waits for the totals of tickets up to its own. Those programs have started, and wait for nothing
later, so no order of scheduling can deadlock. Which totals are added, and in what order, depends on position alone, so
the bits never vary.

The tile whose turn is n publishes in slot n + 1. Slots form windows, and the first slot of a window holds not one
tile's total but the sequence's sum so far. So the sum before turn n is that of its window's slots up to n.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.cumsum.kernels.access import (
    Place,
    Strided,
    column_blocks,
    load_parts,
    load_tile,
    locate,
    store_parts,
    unstack,
)
from fla_layers.ops.cumsum.kernels.tile_sums import normed_sums, running_sums
from fla_layers.ops.cumsum.tiles import Tile

# All bits set. A float with these bits is a NaN, and is published as another. An integer may be anything, so it is
# published along with its complement, and either one will do.
_BLANK = tl.constexpr(-1)


def status_allocator(
    chunks: int, window: int, width: int, dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """The first entry of slot 0, where nothing is published, counts the tickets."""
    bits = torch.int64 if dtype.itemsize == 8 else torch.int32
    shape = (chunks // window + 1) * window, 1 if dtype.is_floating_point else 2, width
    return partial(torch.full, shape, _BLANK.value, dtype=bits, device=device)


@triton.jit(do_not_specialize=["sequences", "length", "chunks", "lag"])
def lookback_kernel(
    x: Strided, out: Strided, boundaries: tl.tensor, status: tl.tensor,
    sequences: tl.tensor, length: tl.tensor, chunks: tl.tensor, inner: tl.tensor, lag: tl.tensor,
    NVIDIA: tl.constexpr, TILE: Tile, SUM: tl.constexpr, REVERSE: tl.constexpr, NORMED: tl.constexpr,
) -> None:  # fmt: skip
    """NORMED needs a `lag` that spans a whole row."""
    width = tl.cast(column_blocks(inner, TILE), tl.int64) * TILE.columns
    ticket = (tl.atomic_add(status, 1, sem="relaxed") - _BLANK).to(tl.int32)

    if ticket < tl.num_programs(0) - lag:
        ahead, turn, opening = _take_turn(ticket, boundaries, sequences, length, chunks, inner, TILE, REVERSE)
        total = tl.sum(load_tile(x, ahead, TILE).to(SUM), 1, keep_dims=True)
        if (turn + 1) % TILE.window == 0:
            total += _sum_before(status, turn, opening, ahead, width, TILE, SUM, NORMED)
        _publish(status, turn + 1, total, ahead, width, NVIDIA)

    if ticket >= lag:
        place, turn, opening = _take_turn(ticket - lag, boundaries, sequences, length, chunks, inner, TILE, REVERSE)
        parts = load_parts(x, place, 0, TILE, REVERSE, SUM, "evict_first")
        if NORMED:  # the sums before this tile, the next tile and the next row, in one trip to memory
            which = tl.arange(0, 4)[:, None, None]
            turns = tl.where(which < 2, turn + which, opening + chunks // sequences)
            start, end, whole, _ = unstack(_sum_before(status, turns, opening, place, width, TILE, SUM, True)[:, None])
            sums = normed_sums(parts, start, end, whole)
        else:
            sums = running_sums(parts, _sum_before(status, turn, opening, place, width, TILE, SUM, False))
        store_parts(out, place, 0, sums, TILE, REVERSE, "evict_first")


@triton.jit
def _take_turn(
    ticket: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor, chunks: tl.tensor,
    inner: tl.tensor, TILE: Tile, REVERSE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns a ticket's tile, its turn in the order of summation, and the turn that opens its sequence.

    Whatever `boundaries` holds, each turn goes to one ticket for each block of columns.
    """
    ROWS: tl.constexpr = TILE.groups * TILE.depth
    program = chunks * column_blocks(inner, TILE) - 1 - ticket if REVERSE else ticket
    place = locate(program, ROWS, boundaries, None, sequences, length, chunks, inner, TILE)
    turn = chunks - 1 - place.number if REVERSE else place.number
    earlier = tl.maximum(place.remaining - 1, 0) // ROWS if REVERSE else place.chunk
    return place, turn, tl.maximum(turn - earlier.to(tl.int32), 0)


@triton.jit
def _publish(
    status: tl.tensor, slot: tl.tensor, total: tl.tensor, place: Place, width: tl.tensor, NVIDIA: tl.constexpr
) -> None:
    pointers = _entries(status, slot, place, width, total.dtype)
    bits = total.to(status.dtype.element_ty, bitcast=True)
    if total.dtype.is_floating():
        bits = tl.where(bits == _BLANK, bits - 1, bits)
    else:
        _fill_blank(pointers + width, ~bits, NVIDIA)
    _fill_blank(pointers, bits, NVIDIA)


@triton.jit
def _fill_blank(pointers: tl.tensor, bits: tl.tensor, NVIDIA: tl.constexpr) -> None:
    if NVIDIA:
        tl.atomic_xchg(pointers, bits, sem="relaxed")
    else:  # Triton 3.6 cannot build an exchange there
        tl.atomic_and(pointers, bits, sem="relaxed")


@triton.jit
def _sum_before(
    status: tl.tensor, turn: tl.tensor, opening: tl.tensor, place: Place, width: tl.tensor,
    TILE: Tile, SUM: tl.constexpr, NORMED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of the tiles from `opening` up to but without `turn`. Waits until their totals are there."""
    tl.static_assert(TILE.window * TILE.columns >= 32 * TILE.warps, "warps that share a slot could disagree to wait")
    slots = turn // TILE.window * TILE.window + tl.arange(0, TILE.window)[None, :, None]
    pointers, needed = _entries(status, slots, place, width, SUM), (opening < slots) & (slots <= turn)
    bits, waiting = _read(pointers, needed, width, SUM, NORMED)
    while waiting:
        bits, waiting = _read(pointers, needed, width, SUM, NORMED)
    totals = bits.to(SUM, bitcast=True)
    return _sum_in_pairs(totals) if NORMED else tl.sum(totals, 1, keep_dims=True)


@triton.jit
def _sum_in_pairs(totals: tl.tensor) -> tl.tensor:
    """tl.sum's order depends on the layout, so two readers of one window could be an ulp apart, and a share fall."""
    if totals.shape[1] > 1:
        totals = _sum_in_pairs(tl.sum(totals.reshape(totals.shape[0], totals.shape[1] // 2, 2, totals.shape[2]), 2))
    return totals


@triton.jit
def _read(
    pointers: tl.tensor, needed: tl.tensor, width: tl.tensor, SUM: tl.constexpr, UNMASKED: tl.constexpr
) -> tl.tuple:
    if UNMASKED:  # whole windows take fewer and wider loads
        bits = tl.where(needed, tl.load(pointers, volatile=True), 0)
    else:
        bits = tl.load(pointers, needed, 0, volatile=True)
    missing = bits == _BLANK
    if not SUM.is_floating():
        complement = tl.load(pointers + width, needed, 0, volatile=True)
        bits, missing = tl.where(missing, ~complement, bits), missing & (complement == _BLANK)
    return bits, tl.max(missing.to(tl.int32)) > 0


@triton.jit
def _entries(status: tl.tensor, slots: tl.tensor, place: Place, width: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    return status + slots.to(tl.int64) * (1 if SUM.is_floating() else 2) * width + place.columns
