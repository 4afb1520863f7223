"""Tile sizes of the delta rule's kernels, from shape and card.

Each tiling here is checked on a GPU by tests/ops/delta/test_tilings.py.
"""

from typing import NamedTuple

import torch

from fla_layers.ops.recurrence.records import Inputs, operand_dtype
from fla_layers.ops.recurrence.tiles import Tile, is_hopper, suits_gluon
from fla_layers.runtime.gpu import gpu_info


class Tiles(NamedTuple):
    prepare: Tile = Tile()
    summary: Tile = Tile()  # a sweep that keeps only its last state
    reverse_summary: Tile = Tile()
    states: Tile = Tile()
    forward: Tile = Tile()
    reverse: Tile = Tile()
    gradients: Tile = Tile()
    fold: Tile = Tile()


def shared_heads(inputs: Inputs) -> int:
    """How many value heads a program in Gluon takes with one load of q and k. More would round their sum too often."""
    return next(count for count in (3, 2, 1) if inputs.group_size % count == 0)


def choose_tiles(inputs: Inputs) -> Tiles:
    if operand_dtype(inputs.q.dtype) == torch.float32:
        return Tiles()
    key_size, per_channel = inputs.q.shape[3], inputs.g.shape[3] > 1
    plain = Tile(64 if key_size <= 64 else 128)
    if not is_hopper(gpu_info(inputs.q.device)):
        parallel = Tile() if per_channel else plain
        return Tiles(parallel, plain, plain, plain, plain, plain, parallel)

    # As many stages as fit, but summaries are twice as many programs and so share a multiprocessor.
    sweep = plain._replace(stages=3 if key_size <= 128 else 1 if per_channel else 2, use_tma=True)
    shallow = sweep._replace(stages=min(sweep.stages, 2))
    gradients = Tile(64 if per_channel else plain.keys, values=32, stages=3, use_tma=True)
    fold = Tile() if inputs.beta is None else plain._replace(values=16, warps=8)
    if inputs.beta is not None and inputs.normalize and key_size <= 128 and suits_gluon(inputs):
        deep = plain._replace(stages=3, gluon=True)
        wide, two = deep._replace(values=128), deep._replace(stages=2)
        if per_channel:
            gradients = Tile(gluon=True) if inputs.g.dtype == torch.float32 else gradients
            return Tiles(Tile(stages=2, use_tma=True), wide, two, deep, two, two, gradients, fold)
        return Tiles(deep, wide, deep, deep._replace(stages=4), deep, deep, deep, fold)
    if per_channel:  # whose sweeps load three tiles of keys for each chunk
        return Tiles(Tile(stages=2, use_tma=True), shallow, shallow, sweep, sweep, shallow, gradients, fold)
    prepare = Tile(warps=1) if inputs.beta is None else plain._replace(registers=168)
    states = sweep._replace(stages=4) if key_size <= 128 and inputs.beta is not None else sweep
    return Tiles(prepare, sweep, shallow, states, sweep, sweep, gradients, fold)
