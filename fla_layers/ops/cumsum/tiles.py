"""Which scan kernel runs, and on what tiles: a plain function of layout and GPU, from sweeps on an H200."""

from typing import NamedTuple

from torch import Tensor

from fla_layers.ops.cumsum.records import LONGEST_WALK, Task, sum_dtype
from fla_layers.runtime.gpu import GpuInfo, ceil_div, next_power_of_2


class Tile(NamedTuple):
    depth: int  # consecutive rows that one thread adds up
    groups: int  # of that many rows
    columns: int
    chunks: int = 1
    warps: int = 4
    stages: int = 1
    window: int = 0  # slots of the look-back's status array; times the columns, at least one for each thread

    @property
    def rows(self) -> int:
        return self.groups * self.depth


class Tiling(NamedTuple):
    tile: Tile
    lag: int | None = None  # in programs, between the look-back's two reads of a tile; None for the walk
    registers: int | None = None  # a limit for each thread, so that one more program fits a multiprocessor


class _Layout(NamedTuple):
    inner: int
    aligned: bool
    item_size: int  # of the input
    words: int  # registers that one sum takes

    @property
    def columns(self) -> int:
        return min(next_power_of_2(self.inner), 64)

    @property
    def depth(self) -> int:
        """Of the walk's tiles. Along a row, a thread takes 16 bytes of sums; down columns, as many as it can hold."""
        if self.inner == 1:
            return 4 // self.words if self.aligned else 1
        return 1 if self.columns < 16 else 16 // self.words


def choose_tiling(task: Task, gpu: GpuInfo) -> Tiling:
    x = task.x
    _, length, inner = x.shape
    layout = _Layout(inner, is_aligned(x, task), x.itemsize, sum_dtype(x.dtype, task.dtype).itemsize // 4)
    span = task.chunk_size or length
    rows = max(next_power_of_2(span), 8)
    packed = task.sequences.boundaries is not None

    if task.normed:
        if rows * layout.columns * layout.words <= (4096 if layout.aligned else 1024):
            return Tiling(_short_tile(layout, rows, packed))
    elif span <= _longest_short_span(layout, task.sequences.chunk_count(span), gpu):
        return Tiling(_short_tile(layout, min(rows, 128), packed))
    else:
        tile = _long_tile(layout)
        # Packed input counts as one sequence: it may be one long one, however many others there are.
        in_flight = task.sequences.rows * ceil_div(inner, tile.columns) * tile.rows * tile.columns * layout.words
        fills_gpu = in_flight >= 6144 * gpu.multiprocessors and span <= LONGEST_WALK
        if task.chunk_size or span <= 8 * tile.rows or fills_gpu:
            return Tiling(tile)
    return _lookback_tiling(layout, length, task.normed, gpu)


def lies_in_rows(x: Tensor) -> bool:
    """Whether neighbours in memory are neighbours along the summed axis."""
    return x.shape[2] == 1 or x.stride(1) == 1


def is_aligned(x: Tensor, task: Task) -> bool:
    """Whether every chunk of `x` can be read or written four neighbours at a time."""
    outer, row, column = strides(x)
    if lies_in_rows(x):
        dense = row == 1 and task.sequences.boundaries is None
        offsets = outer | column | x.shape[1] | (task.chunk_size or 0)
    else:
        dense, offsets = column == 1, outer | row | x.shape[2]
    return dense and offsets % 4 == 0 and x.data_ptr() % 16 == 0


def strides(x: Tensor) -> tuple[int, int, int]:
    """That of an axis of size 1 may grow with the length, which must stay out of the compile key."""
    outer, row, column = x.stride()
    return outer if x.shape[0] > 1 else 0, row, column if x.shape[2] > 1 else 0


def _longest_short_span(layout: _Layout, chunks: int, gpu: GpuInfo) -> int:
    if layout.inner > 1:
        return 64
    if chunks < 32 * gpu.multiprocessors:  # too few to hide the wait for one small tile after another
        return 128
    return 1024 if layout.aligned else 4096


def _short_tile(layout: _Layout, rows: int, packed: bool) -> Tile:
    """Few warps, and several chunks where one would leave a warp idle."""
    depth, columns = min(layout.depth, rows), layout.columns
    if layout.inner >= 1024:  # or a few rows would make programs that take longer to start than to run
        columns = max(columns, 2048 // rows)
    if columns >= 16:
        per_warp = 32 * depth * (4 if layout.aligned else 1)
    else:
        per_warp = (512 if layout.aligned else 256) // layout.words
    chunks = 1 if packed else max(per_warp // (rows * columns), 1)
    return Tile(depth, rows // depth, columns, chunks, warps=min(max(rows * columns // per_warp, 1), 8))


def _long_tile(layout: _Layout) -> Tile:
    depth, columns = layout.depth, layout.columns
    if columns == 1:
        return Tile(depth, 512 // layout.words if layout.aligned else 1024, 1, stages=3)
    if columns < 16:
        return Tile(1, 1024 // columns, columns)
    if layout.aligned and layout.inner % 16 == 0:
        return Tile(8, 512 // layout.words // columns, columns, stages=3)
    return Tile(depth, 256 // columns, columns, warps=2) if layout.aligned else Tile(depth, 128 // columns, columns)


def _lookback_tiling(layout: _Layout, length: int, normed: bool, gpu: GpuInfo) -> Tiling:
    narrow_input = layout.item_size <= 2 and layout.words == 1 and not normed
    columns, registers = min(layout.columns, 64 if narrow_input else 32), None
    if columns == 1:
        tile = Tile(64 if narrow_input and layout.aligned else 32, 128, 1, window=128)
        registers = 80 if normed and layout.words == 1 else None
    elif columns < 8:
        tile = Tile(1, (4096 if layout.aligned else 2048) // layout.words // columns, columns, window=128)
    else:
        window = 64 if layout.inner <= 64 and not normed else 32
        tile = Tile(16 // layout.words, (512 if layout.aligned else 128) // columns, columns, window=window)
        registers = 128 if layout.words == 1 and layout.aligned and not normed else None

    # Long enough for the totals before a tile to be published, and short enough for the tile to stay in L2.
    lag = gpu.multiprocessors * 16384 // (tile.rows * columns * layout.words)
    if normed:  # which needs every total of its row
        lag += ceil_div(length, tile.rows) * ceil_div(layout.inner, columns)
    return Tiling(tile, lag, registers) if gpu.nvidia else Tiling(tile._replace(warps=2), lag)  # of up to 64 threads
