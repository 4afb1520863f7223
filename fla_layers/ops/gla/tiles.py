"""Tile sizes of the GLA kernels, from shape and card.

There are few on purpose. Triton has built wrong code for Hopper from tiles narrower than 64, so smaller heads are
masked up to that, and each tiling here is checked on a GPU by tests/ops/gla/test_tilings.py.
"""

from typing import NamedTuple

import torch

from fla_layers.ops._common.card import H100, Card, ceil_div, next_power_of_2
from fla_layers.ops._common.sequences import Sequences
from fla_layers.ops.gla.records import CHUNK_SIZE

MIN_SEGMENT = 16 * CHUNK_SIZE


class Tile(NamedTuple):
    keys: int
    values: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    prepare: Tile
    sweep: Tile
    gradients: Tile


def choose_tiles(key_size: int, operand_dtype: torch.dtype, card: Card) -> Tiles:
    prepare = Tile(64, 64, warps=4, stages=1)
    if operand_dtype == torch.float32:
        return Tiles(prepare, sweep=prepare, gradients=prepare)

    keys = 64 if key_size <= 64 else 128
    if card.shared_memory < H100.shared_memory:
        return Tiles(prepare, sweep=Tile(keys, 64, warps=4, stages=2), gradients=Tile(64, 64, warps=4, stages=2))
    sweep = Tile(keys, 64, warps=4, stages=3) if key_size <= 128 else Tile(256, 128, warps=8, stages=2)
    return Tiles(prepare, sweep, gradients=Tile(64, 64, warps=4, stages=3))


def choose_recurrent_tile(key_size: int, value_size: int) -> Tile:
    keys = next_power_of_2(key_size)
    return Tile(keys, min(next_power_of_2(value_size), max(4096 // keys, 16)), warps=4, stages=1)


def choose_segment_size(sequences: Sequences, programs_per_segment: int, card: Card) -> int | None:
    """How many tokens one program sweeps, or None for a whole sequence.

    Splitting costs a second pass, so it pays only where most of the card would idle. Packed input counts as one
    sequence, since the host does not know its longest.
    """
    segments = card.multiprocessors // (sequences.rows * programs_per_segment)
    size = max(ceil_div(sequences.length, max(segments, 1) * CHUNK_SIZE) * CHUNK_SIZE, MIN_SEGMENT)
    return size if 2 * size < sequences.length else None
