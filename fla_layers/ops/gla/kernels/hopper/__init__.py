"""GLA's stages once more, in Gluon for Hopper. Each takes the arguments of its plain twin.

Gluon is imported only when a stage is bound, since its names change between releases.
"""

from collections.abc import Callable
from typing import Any

import torch

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.launches import gluon_launch, persistent_launch
from fla_layers.ops.recurrence.records import Inputs, Results
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import allocator


def bind_sweep(inputs: Inputs, tile: Tile, programs: int, **bound: Any) -> Callable[..., None]:
    from fla_layers.ops.gla.kernels.hopper.sweep import hopper_gla_sweep_kernel

    (_, _, heads, value_size), of_keys = inputs.v.shape, (min(tile.keys, 128), 1)
    tiles = dict(enumerate([of_keys, of_keys, (CHUNK_SIZE, 1), (CHUNK_SIZE, heads), (CHUNK_SIZE, heads)]))
    sizes = {"K": inputs.q.shape[3], "V": value_size, "BV": tile.values, "STAGES": tile.stages}
    return gluon_launch(hopper_gla_sweep_kernel, programs, inputs, tiles | {7: of_keys}, **sizes, **bound)


def bind_prepare(inputs: Inputs, tile: Tile) -> Callable[..., None]:
    from fla_layers.ops.gla.kernels.hopper.prepare import hopper_gla_prepare_kernel

    heads = [inputs.q.shape[2]] * 2 + [inputs.v.shape[2]] + [1] * 3
    return persistent_launch(hopper_gla_prepare_kernel, 1, inputs, dict(enumerate(heads)), STAGES=tile.stages)


def bind_gradients(inputs: Inputs, tile: Tile) -> Callable[..., None]:
    from fla_layers.ops.gla.kernels.hopper.gradients import hopper_gla_gradients_kernel

    (_, _, key_heads, key_size), (_, _, heads, value_size) = inputs.q.shape, inputs.v.shape
    counts = dict(enumerate([key_heads] * 2 + [heads] * 3 + [1] * 2 + [heads] * 3))
    jobs = ceil_div(key_size, tile.keys)
    return persistent_launch(hopper_gla_gradients_kernel, jobs, inputs, counts, V=value_size, STAGES=tile.stages)


def bind_single_pass(inputs: Inputs, tile: Tile) -> Callable[[Inputs], Results]:
    """The whole forward pass. It has no plain twin."""
    from fla_layers.ops.gla.kernels.hopper.single_pass import hopper_gla_single_pass_kernel

    count, heads = inputs.sequences.size, inputs.v.shape[2]
    tiles = dict(enumerate((CHUNK_SIZE, x) for x in [inputs.q.shape[2]] * 2 + [heads] * 3))
    bound = {"scale": inputs.output_scale, "GROUP": inputs.group_size, "STAGES": tile.stages}
    launch = gluon_launch(hopper_gla_single_pass_kernel, count * heads, inputs, tiles, **bound)
    new_state = allocator(inputs.states_shape(count), torch.float32, inputs.q.device)

    def forward(inputs: Inputs) -> Results:
        output, state = inputs.v.new_empty(inputs.v.shape), new_state() if inputs.keep_state else None
        launch(inputs.q, inputs.k, inputs.g, inputs.v, output, inputs.initial_state, state, inputs.cu_seqlens)
        return output, state

    return forward
