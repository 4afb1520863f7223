"""Tile sizes of the attention kernels, from shape and card.

A row is one query head of one token; a tile's rows all belong to one KV head. Each tiling here is checked on a GPU by
tests/ops/attention/test_tilings.py.
"""

from typing import NamedTuple

import torch

from fla_layers.runtime.gpu import GpuInfo, ceil_div, next_power_of_2

MIN_SPLIT_KEYS = 128


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    many_rows: Tile  # the forward pass, by the number of rows in a group
    some_rows: Tile
    few_rows: Tile
    query_gradients: Tile
    key_gradients: Tile

    def forward(self, rows: int, paged: bool) -> Tile:
        if rows <= self.few_rows.rows:
            # Small programs hide each other's waits, so it pays to fit more of them.
            return self.few_rows._replace(stages=min(self.few_rows.stages, 2)) if paged else self.few_rows
        tile = self.some_rows if rows <= self.some_rows.rows else self.many_rows
        # Triton shares the stages between the load of a page number and the load that depends on it.
        return tile._replace(stages=2 * tile.stages - 1) if paged else tile


# By the width of a tile in channels.
_HOPPER = {
    64: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(16, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(128, 128, 8, 3), Tile(64, 64, 4, 3), Tile(16, 64, 4, 3), Tile(128, 64, 8, 3), Tile(32, 64, 4, 3)),
    256: Tiles(Tile(128, 32, 8, 3), Tile(64, 64, 4, 2), Tile(16, 32, 4, 3), Tile(128, 32, 8, 3), Tile(64, 64, 8, 2)),
    512: Tiles(Tile(32, 32, 8, 3), Tile(32, 32, 8, 3), Tile(16, 32, 8, 3), Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
}
_SMALL_CARD = {
    64: _HOPPER[64],
    128: Tiles(Tile(128, 32, 8, 3), Tile(64, 64, 4, 2), Tile(16, 64, 4, 2), Tile(64, 64, 4, 2), Tile(32, 64, 4, 2)),
    256: Tiles(Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(16, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 8, 1)),
    512: Tiles(Tile(32, 16, 8, 2), Tile(32, 16, 8, 2), Tile(16, 32, 8, 2), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}
# With tensor memory, the widest of Hopper's backward tiles take more shared memory than there is.
_BLACKWELL = _HOPPER | {256: Tiles(*_HOPPER[256][:3], _SMALL_CARD[256].query_gradients, _SMALL_CARD[256].key_gradients)}
_FLOAT32 = {
    64: Tiles(Tile(32, 64, 4, 1), Tile(32, 64, 4, 1), Tile(16, 64, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    128: Tiles(Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), Tile(16, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    256: Tiles(*[Tile(16, 16, 4, 1)] * 5),
    512: Tiles(*[Tile(16, 16, 8, 1)] * 5),
}


def choose_channels(key_size: int, value_size: int) -> int:
    """Smaller heads are masked up to 64, which leaves few tilings to check."""
    return max(next_power_of_2(max(key_size, value_size)), 64)


def choose_value_channels(key_size: int, value_size: int) -> int:
    """As many as for keys, except in the shape of latent attention: keys of 192 and values of 128."""
    channels = choose_channels(key_size, value_size)
    return 128 if channels == 256 and value_size <= 128 else channels


def choose_tiles(channels: int, dtype: torch.dtype, gpu: GpuInfo) -> Tiles:
    if dtype == torch.float32:
        return _FLOAT32[channels]
    if not gpu.hopper_or_later:
        return _SMALL_CARD[channels]
    return (_BLACKWELL if gpu.tensor_memory else _HOPPER)[channels]


def choose_splits(programs: int, keys: int, tile: Tile, gpu: GpuInfo) -> int:
    """Into how many parts to cut the keys, so that all parts run at once and fill the card."""
    resident = gpu.multiprocessors * (1 if tile.warps == 8 else 2)
    splits = max(min(resident // programs, keys // MIN_SPLIT_KEYS), 1)
    steps = max(ceil_div(keys, tile.keys), 1)
    return ceil_div(steps, ceil_div(steps, splits))
