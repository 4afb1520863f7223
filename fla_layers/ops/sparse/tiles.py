"""Tile sizes of the sparse kernels, from shape and GPU. tests/ops/sparse/test_tilings.py checks each on a GPU."""

from typing import NamedTuple

import torch

from fla_layers.ops.attention.tiles import Tile
from fla_layers.runtime.gpu import GpuInfo

FEW_ROWS = 16  # the fewest that a matrix product takes
# Blocks of this many keys are worth a program each in the backward pass. Smaller ones need atomics.
MIN_OWNED_BLOCK = 16


class Choice(NamedTuple):
    """A kernel's tiles. A list serves one token, so its rows are only that token's heads."""

    band: Tile
    list_of_many: Tile
    list_of_few: Tile

    def pick(self, listed: bool, heads: int) -> Tile:
        if not listed:
            return self.band
        return self.list_of_few if heads <= FEW_ROWS else self.list_of_many


class Tiles(NamedTuple):
    outputs: Choice
    query_gradients: Choice
    key_gradients: Choice
    scores: Choice


def _plain(rows: int, keys: int, stages: int) -> Tiles:
    tile = Tile(rows, keys, 4, stages)
    choice = Choice(tile, tile, tile._replace(rows=FEW_ROWS))
    return Tiles(choice, choice, Choice(tile, tile, tile), choice)


# By the width of a tile in channels. Triton shares the stages between the load of an index and what depends on it.
_HOPPER = {
    64: _plain(64, 64, 3),
    128: Tiles(
        outputs=Choice(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(16, 16, 1, 3)),
        query_gradients=Choice(Tile(64, 64, 4, 2), Tile(64, 32, 4, 3), Tile(16, 16, 1, 3)),
        key_gradients=Choice(Tile(64, 64, 4, 2), Tile(64, 128, 8, 3), Tile(64, 128, 8, 3)),
        scores=Choice(Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(16, 64, 4, 3)),
    ),
    256: _plain(32, 32, 2),
    512: Tiles(
        outputs=Choice(Tile(64, 64, 8, 2), Tile(64, 64, 8, 2), Tile(16, 32, 4, 3)),
        query_gradients=Choice(Tile(64, 64, 8, 1), Tile(64, 64, 8, 1), Tile(16, 32, 4, 3)),
        key_gradients=Choice(*[Tile(32, 64, 8, 2)] * 3),
        scores=Choice(Tile(64, 64, 4, 2), Tile(64, 64, 4, 3), Tile(16, 64, 4, 3)),
    ),
}
_SMALL_GPU = {64: _HOPPER[64], 128: _plain(32, 64, 2), 256: _plain(16, 32, 2), 512: _plain(16, 16, 1)}
# With tensor memory, some of Hopper's widest tiles take more shared memory than there is.
_BLACKWELL = _HOPPER | {512: _SMALL_GPU[512]._replace(scores=_HOPPER[512].scores)}
_AMD = _SMALL_GPU | {64: _SMALL_GPU[64]._replace(key_gradients=_SMALL_GPU[128].key_gradients)}  # within 64 KiB
_FLOAT32 = {64: _plain(32, 32, 1), 128: _plain(32, 32, 1), 256: _plain(16, 16, 1), 512: _plain(16, 16, 1)}
_WIDE_FLOAT32_KIB = 160  # of shared memory, even for the smallest tile


def choose_tiles(channels: int, dtype: torch.dtype, gpu: GpuInfo) -> Tiles:
    if dtype == torch.float32:
        if channels > 256 and gpu.shared_memory < _WIDE_FLOAT32_KIB * 1024:
            raise ValueError(
                f"heads larger than 256 in float32 need {_WIDE_FLOAT32_KIB} KiB of shared memory, and this GPU has "
                f"{gpu.shared_memory // 1024}; expected half precision, or backend='torch'"
            )
        return _FLOAT32[channels]
    if not gpu.hopper_or_later:
        return (_SMALL_GPU if gpu.nvidia else _AMD)[channels]
    return (_BLACKWELL if gpu.tensor_memory else _HOPPER)[channels]


def choose_splits(programs: int, steps: int, gpu: GpuInfo) -> int:
    """Among how many programs to share a walk of `steps`, so that uneven walks still fill the GPU."""
    return max(min(8 * gpu.multiprocessors // max(programs, 1), steps // 8), 1)


def choose_scatter_tile(heads: int, size: int, dtype: torch.dtype) -> tuple[Tile, int]:
    """The tile of heads and slots, and its channels."""
    rows = FEW_ROWS if heads <= FEW_ROWS or dtype == torch.float32 else 64
    return Tile(rows, 64, 4, 2), 64 if size <= 64 else 128


def choose_row_tile(width: int) -> Tile:
    """For kernels that read a row several times: few rows are under way at once, so that they stay in the cache."""
    return Tile(4, 256, 4, 1) if width <= 2048 else Tile(1, 2048, 8, 1)


def choose_step_tile(width: int) -> tuple[int, int]:
    """Columns and warps, for a decoding step's choice in one row. Sums within one warp need no barrier."""
    return (128, 1) if width <= 512 else (2048, 8)


def choose_compress_tile(block_size: int) -> tuple[int, int]:
    """Tokens and channels."""
    return (4, 256) if block_size <= 8 else (32, 64)
