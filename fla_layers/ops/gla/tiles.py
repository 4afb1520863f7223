"""Tile sizes of the GLA kernels, from shape and card.

There are few on purpose. Triton has built wrong code for Hopper from tiles narrower than 64, so smaller heads are
masked up to that, and each tiling here is checked on a GPU by tests/ops/gla/test_tilings.py.
"""

from functools import cache
from typing import NamedTuple

import torch

from fla_layers.ops.recurrence.records import Inputs
from fla_layers.ops.recurrence.tiles import Tile, is_hopper, suits_gluon
from fla_layers.runtime.gpu import GpuInfo


class Tiles(NamedTuple):
    prepare: Tile = Tile()
    states: Tile = Tile()  # a sweep without output
    forward: Tile = Tile()
    reverse: Tile = Tile()
    gradients: Tile = Tile()
    steep: Tile = Tile()  # the second launch of `prepare` and of `gradients`, as wide as both


SINGLE_PASS = Tile(stages=3, gluon=True)


@cache
def choose_tiles(key_size: int, dtype: torch.dtype, gpu: GpuInfo) -> Tiles:
    if dtype == torch.float32 or (dtype == torch.float16 and not is_hopper(gpu)):
        return Tiles()
    keys = 64 if key_size <= 64 else 128
    if not is_hopper(gpu):
        small, sweep = Tile(stages=2), Tile(keys, stages=2)
        return Tiles(Tile(), small, sweep, sweep, small)
    if dtype == torch.float16:  # `gradients` must take the sweeps' tiles of values, which share a unit
        sweep = Tile(keys, stages=4)
        return Tiles(Tile(stages=2, use_tma=True), Tile(stages=4), sweep, sweep, Tile(stages=3))

    prepare = Tile(stages=2, registers=128 if key_size <= 64 else 168, use_tma=True)
    states, forward = Tile(stages=4), Tile(keys, stages=3 if key_size <= 64 else 4)
    reverse = forward
    if key_size > 128:
        states, reverse = Tile(128, stages=3), Tile(256, 128, warps=8, stages=2, use_tma=True)
        forward = reverse._replace(stages=3, fetch_ahead=True) if key_size <= 256 else reverse
    return Tiles(prepare, states, forward, reverse, gradients=Tile(stages=3))


def with_gluon(tiles: Tiles, inputs: Inputs) -> Tiles:
    """`tiles`, with Hopper's own kernels where those can run."""
    key_size = inputs.q.shape[3]
    if key_size > 256 or not suits_gluon(inputs):
        return tiles
    sweep = (
        Tile(256, 128, stages=2, gluon=True)
        if key_size > 128
        else Tile(64 if key_size <= 64 else 128, stages=4, gluon=True)
    )
    if inputs.g.dtype == torch.bfloat16:
        tiles = tiles._replace(prepare=Tile(stages=3, gluon=True), gradients=Tile(stages=3, gluon=True))
    return tiles._replace(states=sweep._replace(stages=3 if key_size > 128 else 4), forward=sweep, reverse=sweep)


def choose_single_pass(inputs: Inputs, gpu: GpuInfo) -> Tile | None:
    """The tile of a forward pass in one kernel, where each head is one tile and there are enough to fill the card."""
    (batch, _, heads, _), key_size = inputs.v.shape, inputs.q.shape[3]
    fits = key_size == inputs.v.shape[3] == 64 and inputs.g.dtype == torch.bfloat16
    return SINGLE_PASS if fits and suits_gluon(inputs) and 4 * batch * heads >= 3 * gpu.multiprocessors else None
