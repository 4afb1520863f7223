"""The scan of many or short chunks: a program walks its own, a tile at a time."""

import triton
import triton.language as tl

from fla_layers.ops.cumsum.kernels.access import Strided, load_parts, locate, store_parts
from fla_layers.ops.cumsum.kernels.tile_sums import normed_sums, running_sums, tile_total
from fla_layers.ops.cumsum.tiles import Tile


@triton.jit(do_not_specialize=["sequences", "length", "chunks", "size"])
def walk_kernel(
    x: Strided, out: Strided, boundaries: tl.tensor, table: tl.tensor,
    sequences: tl.tensor, length: tl.tensor, chunks: tl.tensor, inner: tl.tensor, size: tl.tensor,
    TILE: Tile, SUM: tl.constexpr, REVERSE: tl.constexpr, NORMED: tl.constexpr,
) -> None:  # fmt: skip
    """NORMED needs a tile that covers the row."""
    ROWS: tl.constexpr = TILE.groups * TILE.depth
    place = locate(tl.program_id(0), size, boundaries, table, sequences, length, chunks, inner, TILE)
    tiles = tl.cdiv(place.count if TILE.chunks == 1 else size, ROWS)

    carry = tl.zeros([TILE.chunks, 1, TILE.columns], SUM)
    for tile in tl.range(tiles, num_stages=TILE.stages):
        first = (tiles - 1 - tile if REVERSE else tile) * ROWS
        parts = load_parts(x, place, first, TILE, REVERSE, SUM, "")
        total = tile_total(parts)
        sums = normed_sums(parts, carry, total, total) if NORMED else running_sums(parts, carry)
        store_parts(out, place, first, sums, TILE, REVERSE, "")
        carry += total
