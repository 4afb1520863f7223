"""Tile sizes of the delta rule's kernels, from shape and card.

Each tiling here is checked on a GPU by tests/ops/delta/test_tilings.py.
"""

from typing import NamedTuple

import torch

from fla_layers.ops.recurrence.records import Inputs, operand_dtype
from fla_layers.ops.recurrence.tiles import Tile, is_hopper
from fla_layers.runtime.gpu import gpu_info


class Tiles(NamedTuple):
    prepare: Tile = Tile()
    summary: Tile = Tile()  # a sweep that keeps only its last state
    states: Tile = Tile()
    forward: Tile = Tile()
    reverse: Tile = Tile()
    gradients: Tile = Tile()


def choose_tiles(inputs: Inputs) -> Tiles:
    key_size, gpu = inputs.q.shape[3], gpu_info(inputs.q.device)
    if operand_dtype(inputs.q.dtype) == torch.float32:
        return Tiles()
    keys = 64 if key_size <= 64 else 128
    per_channel = inputs.g.shape[3] > 1
    parallel = Tile() if per_channel else Tile(keys)
    if not is_hopper(gpu):
        sweep = Tile(keys)
        return Tiles(parallel, sweep, sweep, sweep, sweep, parallel)
    sweep = Tile(keys, stages=3 if key_size <= 128 else 2 - per_channel, use_tma=True)
    return Tiles(
        parallel,
        sweep,
        sweep,
        sweep,
        sweep._replace(stages=2 if per_channel and key_size <= 128 else sweep.stages),
        Tile(64 if per_channel else keys, 32, stages=3, use_tma=True),
    )
