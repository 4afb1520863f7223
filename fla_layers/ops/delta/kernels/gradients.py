"""Launches the last stage of the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.delta.kernels import hopper
from fla_layers.ops.delta.kernels.channel_gradients import channel_levels_kernel, channel_states_kernel
from fla_layers.ops.delta.kernels.head_gradients import head_gradients_kernel
from fla_layers.ops.delta.kernels.key_heads import bind_key_heads
from fla_layers.ops.delta.records import d_state_heads
from fla_layers.ops.delta.tiles import choose_tiles, shared_heads
from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.access import head_layouts, with_tma
from fla_layers.ops.recurrence.launches import chunk_launch, operand_type
from fla_layers.ops.recurrence.records import Inputs, operand_dtype
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch, allocator


def bind_gradients(inputs: Inputs) -> Callable[[Inputs, Tensor, list[Tensor]], tuple[Any, ...]]:
    """The result takes the factors and [errors, d_output, dv, states, d_states], which it empties."""
    tile, q, per_channel = choose_tiles(inputs).gradients, inputs.q, inputs.g.shape[3] > 1
    (batch, time, heads, _), key_size = inputs.v.shape, q.shape[3]
    key_blocks = ceil_div(key_size, tile.keys)
    # The way back through the norm needs a token's whole row.
    normalizes = inputs.normalize and key_blocks == 1 and not per_channel
    if tile.gluon and per_channel:
        run, parts = hopper.bind_channel_gradients(inputs), inputs.group_size
    elif tile.gluon:
        run, parts = hopper.bind_gradients(inputs, tile), inputs.group_size // shared_heads(inputs)
    else:
        run = _bind_channels(inputs, tile) if per_channel else _bind_heads(inputs, tile, normalizes)
        parts = inputs.group_size
    of_q, of_k = (bind_key_heads(x, parts, inputs.normalize and not normalizes) for x in inputs[:2])
    new_dx = allocator((batch, time, q.shape[2] * parts, key_size), q.dtype, q.device)
    new_parts = allocator((batch, time, heads, key_blocks), torch.float32, q.device)
    # A program stores its dk after it has read that tile of d_states.
    is_aligned = inputs.cu_seqlens is None and time % CHUNK_SIZE == 0 and q.dtype == operand_dtype(q.dtype)
    overwrites = is_aligned and d_state_heads(inputs) > 1

    def gradients(inputs: Inputs, factors: Tensor, swept: list[Tensor]) -> tuple[Any, ...]:
        q, k, _, g, beta = inputs[:5]
        dq, dk = new_dx(), swept[4].view(batch, time, heads, key_size) if overwrites else new_dx()
        dg = g.new_empty(g.shape) if per_channel or key_blocks == 1 else new_parts()
        d_beta = None if beta is None else beta.new_empty(beta.shape) if key_blocks == 1 else new_parts()
        run(q, k, *swept, dq, dk, dg, d_beta, g, factors, inputs.cu_seqlens)
        swept.clear()
        if key_blocks > 1:
            dg = dg if per_channel else dg.sum(3, keepdim=True).to(g.dtype)
            d_beta = None if beta is None or d_beta is None else d_beta.sum(3).to(beta.dtype)
        return of_q(q, dq), of_k(k, dk), dg, d_beta

    return gradients


def _bind_heads(inputs: Inputs, tile: Tile, normalizes: bool) -> Callable[..., None]:
    options = {"NORMALIZE": normalizes, "STAGES": tile.stages, "D_STATE_HEADS": d_state_heads(inputs)}
    return _on_values(head_gradients_kernel, inputs, tile, **options)


def _bind_channels(inputs: Inputs, tile: Tile) -> Callable[..., None]:
    states = _on_values(channel_states_kernel, inputs, tile)
    tiles = {place: (tile.keys, x.shape[2]) for place, x in ((0, inputs.q), (1, inputs.k), (6, inputs.g))}
    levels = with_tma(_on_tiles(channel_levels_kernel, inputs, Tile(tile.keys)), tiles if tile.use_tma else {})
    shape = inputs.sequences.chunk_count(CHUNK_SIZE), inputs.v.shape[2], 2, CHUNK_SIZE, CHUNK_SIZE
    new_pairs = allocator(shape, operand_dtype(inputs.q.dtype), inputs.q.device)

    def run(*tensors: Tensor | None) -> None:
        states(*tensors, d_pairs := new_pairs())
        levels(*tensors[:2], *tensors[7:], d_pairs)

    return run


def _on_tiles(kernel: Any, inputs: Inputs, tile: Tile, **bound: Any) -> Launch:
    tiles = inputs.sequences.chunk_count(CHUNK_SIZE) * inputs.v.shape[2] * ceil_div(inputs.q.shape[3], tile.keys)
    bound |= {"QKV": head_layouts(inputs), "OPERAND": operand_type(inputs.q.dtype)}
    return chunk_launch(kernel, tiles, inputs, tile, **bound)


def _on_values(kernel: Any, inputs: Inputs, tile: Tile, **bound: Any) -> Callable[..., None]:
    """For a kernel that loops over the values."""
    heads, value_size = inputs.v.shape[2:]
    launch = _on_tiles(kernel, inputs, tile, V=value_size, BV=tile.values, scale=inputs.output_scale, **bound)
    of_states = [(tile.keys, count, tile.values) for count in (1, d_state_heads(inputs))]
    shapes = [(tile.keys, inputs.q.shape[2])] * 2 + [(tile.values, heads)] * 3 + of_states
    return with_tma(launch, dict(enumerate(shapes)) if tile.use_tma else {})
