"""Where a program's rows lie, and how a tile of them is read and written."""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_layers.ops.cumsum.tiles import Tile
from fla_layers.runtime.locate import locate_chunk, place_chunk, search_chunk


class Strided(NamedTuple):
    """A tensor of [outer, rows, columns]."""

    base: tl.tensor
    outer_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    in_rows: tl.constexpr  # whether neighbours in memory are neighbouring rows
    alignment: tl.constexpr  # how many neighbours can be taken at once


class Place(NamedTuple):
    """A block of columns in some chunks. Each field broadcasts to [chunks, 1, columns]."""

    number: tl.tensor  # of the chunk, through the batch
    chunk: tl.tensor  # and within its sequence
    outer: tl.tensor
    start: tl.tensor
    count: tl.tensor  # rows in the chunk
    remaining: tl.tensor  # and from its start to the sequence's end
    columns: tl.tensor
    inner: tl.tensor


@triton.jit
def column_blocks(inner: tl.tensor, TILE: Tile) -> tl.tensor:
    return (inner - 1) // TILE.columns + 1


@triton.jit
def locate(
    program: tl.tensor, size: tl.tensor, boundaries: tl.tensor, table: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, chunks: tl.tensor, inner: tl.tensor, TILE: Tile,
) -> Place:  # fmt: skip
    blocks = column_blocks(inner, TILE)
    number = (program // blocks).to(chunks.dtype) * TILE.chunks  # 32 bits divide much faster, where they suffice
    if TILE.chunks > 1:
        number += tl.arange(0, TILE.chunks)[:, None, None]
    if table is None:
        sequence, chunk = search_chunk(number, size, boundaries, sequences, length, 1)
        start, remaining = place_chunk(sequence, chunk.to(tl.int64), size, boundaries, length)
    else:
        sequence, chunk, start, remaining = locate_chunk(number, size, boundaries, table, sequences, length)
    outer = sequence if boundaries is None else 0
    count = tl.where(number < chunks, tl.minimum(remaining, size), 0).to(tl.int32)
    columns = (program % blocks).to(tl.int64) * TILE.columns + tl.arange(0, TILE.columns)[None, None, :]
    return Place(number, chunk, outer, start - outer * length, count, remaining, columns, inner)


@triton.jit
def load_tile(x: Strided, place: Place, TILE: Tile) -> tl.tensor:
    """The chunks' first tile in one piece, as [chunks, rows, columns]."""
    pointers, mask = _address(x, place, _all_rows(TILE, False))
    return tl.load(pointers, mask, 0)


@triton.jit
def load_parts(
    x: Strided, place: Place, first: tl.tensor, TILE: Tile, REVERSE: tl.constexpr, SUM: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile that starts `first` rows into the chunks, with zeros past their ends."""
    if x.in_rows:
        pointers, mask = _address(x, place, first + _all_rows(TILE, REVERSE))
        values = tl.load(pointers, mask, 0, eviction_policy=EVICTION)
        parts = unstack(values.reshape(TILE.chunks, TILE.groups, TILE.depth, TILE.columns).permute(2, 0, 1, 3))
    else:
        parts = ()
        for step in tl.static_range(TILE.depth):
            pointers, mask = _address(x, place, first + _first_rows(TILE, REVERSE) + step)
            parts += (tl.load(pointers, mask, 0, eviction_policy=EVICTION),)
    return _turn(parts, REVERSE, SUM)


@triton.jit
def store_parts(
    out: Strided, place: Place, first: tl.tensor, parts: tl.tuple, TILE: Tile, REVERSE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:  # fmt: skip
    parts = _turn(parts, REVERSE, out.base.dtype.element_ty)
    if out.in_rows:
        pointers, mask = _address(out, place, first + _all_rows(TILE, REVERSE))
        tl.store(pointers, _stack(parts).permute(1, 2, 0, 3).reshape(pointers.shape), mask, eviction_policy=EVICTION)
    else:
        for step in tl.static_range(TILE.depth):
            pointers, mask = _address(out, place, first + _first_rows(TILE, REVERSE) + step)
            tl.store(pointers, parts[step], mask, eviction_policy=EVICTION)


@triton.jit
def _address(x: Strided, place: Place, rows: tl.tensor) -> tl.tuple:
    count, inner, row_stride, column_stride = place.count, place.inner, x.row_stride, x.column_stride
    # Rounding what is already a multiple tells the compiler so, and it then makes the accesses wide.
    start = (place.outer * x.outer_stride + place.start * row_stride) // x.alignment * x.alignment
    if x.in_rows:
        count, column_stride = count // x.alignment * x.alignment, column_stride // x.alignment * x.alignment
    else:
        inner, row_stride = inner // x.alignment * x.alignment, row_stride // x.alignment * x.alignment
    pointers = x.base + start + place.columns * column_stride + rows.to(tl.int64) * row_stride
    return pointers, (rows < count) & (place.columns < inner)


@triton.jit
def _first_rows(TILE: Tile, REVERSE: tl.constexpr) -> tl.tensor:
    return _group_starts(tl.arange(0, TILE.groups)[None, :, None], TILE, REVERSE)


@triton.jit
def _all_rows(TILE: Tile, REVERSE: tl.constexpr) -> tl.tensor:
    """Rows ascend within a group in either direction, which keeps the accesses wide."""
    rows = tl.arange(0, TILE.groups * TILE.depth)[None, :, None]
    return _group_starts(rows // TILE.depth, TILE, REVERSE) + rows % TILE.depth if REVERSE else rows


@triton.jit
def _group_starts(groups: tl.tensor, TILE: Tile, REVERSE: tl.constexpr) -> tl.tensor:
    return (-groups + (TILE.groups - 1) if REVERSE else groups) * TILE.depth


@triton.jit
def _turn(parts: tl.tuple, REVERSE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Between the order and dtype of memory and those of summation."""
    turned: tl.tuple = ()
    for step in tl.static_range(len(parts)):
        turned += (parts[len(parts) - 1 - step if REVERSE else step].to(DTYPE),)
    return turned


@triton.jit
def unstack(values: tl.tensor) -> tl.tuple:
    """The slices along the first of four axes.

    Only one halving at a time moves to the end. Triton spreads threads over the last axes, and would leave them
    repeating each other's work as those shrink.
    """
    if values.shape[0] == 1:
        parts = (values.reshape(values.shape[1:]),)
    else:
        halves = values.reshape(2, values.shape[0] // 2, values.shape[1], values.shape[2], values.shape[3])
        early, late = halves.permute(1, 2, 3, 4, 0).split()
        parts = unstack(early) + unstack(late)
    return parts


@triton.jit
def _stack(parts: tl.tuple) -> tl.tensor:
    if len(parts) == 1:  # indexing with None would take Triton ten times as long to compile
        stacked = parts[0].reshape(1, parts[0].shape[0], parts[0].shape[1], parts[0].shape[2])
    else:
        halves = tl.join(_stack(parts[: len(parts) // 2]), _stack(parts[len(parts) // 2 :]))
        stacked = halves.permute(4, 0, 1, 2, 3).reshape(len(parts), halves.shape[1], halves.shape[2], halves.shape[3])
    return stacked
