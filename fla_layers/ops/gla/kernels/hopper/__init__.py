"""GLA's stages once more, in Gluon for Hopper. Each takes the arguments of its plain twin.

Gluon is imported only when a stage is bound, since its names change between releases.
"""

from collections.abc import Callable
from typing import Any

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.launches import gluon_launch, persistent_launch
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.gpu import ceil_div, gpu_info


def bind_sweep(inputs: Inputs, tile: Tile, programs: int, **bound: Any) -> Callable[..., None]:
    from fla_layers.ops.gla.kernels.hopper.sweep import hopper_gla_sweep_kernel

    (_, _, heads, value_size), of_keys = inputs.v.shape, (min(tile.keys, 128), 1)
    tiles = dict(enumerate([of_keys, of_keys, (CHUNK_SIZE, 1), (CHUNK_SIZE, heads), (CHUNK_SIZE, heads)]))
    sizes = {"K": inputs.q.shape[3], "V": value_size, "BV": tile.values, "STAGES": tile.stages}
    limit = {"maxnreg": tile.registers} if tile.registers else {}
    return gluon_launch(hopper_gla_sweep_kernel, programs, inputs, tiles | {7: of_keys}, **sizes, **limit, **bound)


def bind_prepare(inputs: Inputs, tile: Tile) -> Callable[..., None]:
    from fla_layers.ops.gla.kernels.hopper.prepare import hopper_gla_prepare_kernel

    heads = [inputs.q.shape[2]] * 2 + [inputs.v.shape[2]] + [1] * 3
    return persistent_launch(
        hopper_gla_prepare_kernel, 1, inputs, dict(enumerate(heads)), STAGES=3, MODE=int(tile.fetch_ahead)
    )


def bind_gradients(inputs: Inputs, tile: Tile) -> Callable[..., None]:
    from fla_layers.ops.gla.kernels.hopper.gradients import hopper_gla_gradients_kernel

    heads = [inputs.q.shape[2]] * 2 + [inputs.v.shape[2]] * 3 + [1] * 2 + [inputs.v.shape[2]] * 3
    key_blocks = ceil_div(inputs.q.shape[3], tile.keys)
    return persistent_launch(
        hopper_gla_gradients_kernel,
        key_blocks,
        inputs,
        dict(enumerate(heads)),
        STAGES=3,
        MODE=int(tile.fetch_ahead),
        V=inputs.v.shape[3],
    )
