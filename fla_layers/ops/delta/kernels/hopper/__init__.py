"""The gated delta rule's stages once more, in Gluon for Hopper. Each takes the arguments of its plain twin.

Gluon is imported only when a stage is bound, since its names change between releases.
"""

from collections.abc import Callable
from typing import Any

from fla_layers.ops.delta.tiles import shared_heads
from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.launches import gluon_launch, persistent_launch
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.gpu import ceil_div, gpu_info

_SQUARE = CHUNK_SIZE, 1


def bind_prepare(inputs: Inputs, tile: Tile) -> Callable[..., None]:
    from fla_layers.ops.delta.kernels.hopper.prepare import hopper_prepare_kernel

    of_keys, jobs = (tile.keys, inputs.q.shape[2]), _jobs(inputs)
    programs = min(jobs, 3 * gpu_info(inputs.q.device).multiprocessors)
    return gluon_launch(
        hopper_prepare_kernel, programs, inputs, {0: of_keys, 1: of_keys, 6: _SQUARE, 7: _SQUARE},
        scale=inputs.output_scale, jobs=jobs, GROUP=inputs.group_size, SHARED=shared_heads(inputs), maxnreg=168,
    )  # fmt: skip


def bind_sweep(inputs: Inputs, tile: Tile, programs: int, **bound: Any) -> Callable[..., None]:
    from fla_layers.ops.delta.kernels.hopper.sweep import hopper_sweep_kernel

    (_, _, key_heads, key_size), (_, _, heads, value_size) = inputs.q.shape, inputs.v.shape
    shapes = (
        [(tile.keys, 1 if inputs.g.shape[3] > 1 else key_heads)] * 2
        + [_SQUARE] * 2
        + [(CHUNK_SIZE, heads)] * 2
        + [(tile.keys, 1)]
    )
    sizes = {"K": key_size, "V": value_size, "BV": tile.values, "STAGES": tile.stages, "GROUP": inputs.group_size}
    return gluon_launch(hopper_sweep_kernel, programs, inputs, dict(enumerate(shapes)), **sizes, **bound)


def bind_gradients(inputs: Inputs, tile: Tile) -> Callable[..., None]:
    from fla_layers.ops.delta.kernels.hopper.gradients import hopper_gradients_kernel

    (_, _, heads, value_size), shared, jobs = inputs.v.shape, shared_heads(inputs), _jobs(inputs)
    shapes = [(tile.keys, inputs.q.shape[2])] * 2 + [(CHUNK_SIZE, heads)] * 3 + [(tile.keys, 1)] * 2
    shapes += [(tile.keys, heads // shared)] * 2
    return gluon_launch(
        hopper_gradients_kernel, min(jobs, gpu_info(inputs.q.device).multiprocessors), inputs, dict(enumerate(shapes)),
        scale=inputs.output_scale, jobs=jobs, V=value_size, GROUP=inputs.group_size, SHARED=shared,
    )  # fmt: skip


def bind_channel_gradients(inputs: Inputs) -> Callable[..., None]:
    from fla_layers.ops.delta.kernels.hopper.channel_gradients import hopper_channel_gradients_kernel

    (_, _, key_heads, key_size), (_, _, heads, value_size) = inputs.q.shape, inputs.v.shape
    counts = dict(enumerate([key_heads] * 2 + [heads] * 3 + [1] * 2 + [heads] * 3)) | {11: heads}
    jobs = ceil_div(key_size, CHUNK_SIZE)
    return persistent_launch(hopper_channel_gradients_kernel, jobs, inputs, counts, V=value_size)


def _jobs(inputs: Inputs) -> int:
    return inputs.sequences.chunk_count(CHUNK_SIZE) * inputs.v.shape[2] // shared_heads(inputs)
