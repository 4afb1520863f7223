"""The scan in Triton: one program walks one chunk, a tile of rows at a time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops._common.backend import check_interpretable
from fla_layers.ops._common.card import ceil_div, next_power_of_2
from fla_layers.ops._common.locate import locate_chunk
from fla_layers.ops._common.sequences import Sequences, to_device


class Tile(NamedTuple):
    rows: int
    columns: int


def choose_tile(inner: int, whole_sequences: bool) -> Tile:
    columns = min(next_power_of_2(inner), 64)
    return Tile(4096 // columns if whole_sequences else 64, columns)


def scan(
    x: Tensor, sequences: Sequences, chunk_size: int | None, reverse: bool, dtype: torch.dtype, table: Tensor | None
) -> Tensor:
    """Sums [outer, length, inner] along its middle axis, within chunks or else within whole sequences."""
    x = x.contiguous()
    out = torch.empty_like(x, dtype=dtype)
    check_interpretable(x, out)
    tile = choose_tile(x.shape[2], whole_sequences=chunk_size is None)
    size = min(chunk_size or sequences.length, sequences.length)
    if chunk_size is None:
        chunks = sequences.size
    else:
        table = sequences.chunk_table(size) if table is None else to_device(table, x.device)
        chunks = sequences.chunk_count(size) if table is None else len(table)
    with torch.cuda.device_of(x):
        scan_kernel[(chunks * ceil_div(x.shape[2], tile.columns),)](
            x, out, size, sequences.boundaries, table, sequences.size, sequences.length, x.shape[2],
            ROWS=tile.rows, COLUMNS=tile.columns, REVERSE=reverse, enable_fp_fusion=True,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["size", "sequences", "length"])
def scan_kernel(
    x: tl.tensor, out: tl.tensor, size: tl.tensor, boundaries: tl.tensor, table: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, inner: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(inner, COLUMNS)
    _, _, start, remaining = locate_chunk(tl.program_id(0) // blocks, size, boundaries, table, sequences, length)
    count = tl.minimum(remaining, size)
    columns = (tl.program_id(0) % blocks).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)

    carry = tl.zeros([COLUMNS], tl.float32)
    for done in range(0, count, ROWS):
        steps = done + tl.arange(0, ROWS)
        rows = start + (count - 1 - steps if REVERSE else steps)
        offsets = rows[:, None] * inner + columns[None, :]
        inside = (steps < count)[:, None] & (columns < inner)[None, :]
        values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
        tl.store(out + offsets, carry[None, :] + tl.cumsum(values, 0), inside)
        carry += tl.sum(values, 0)
