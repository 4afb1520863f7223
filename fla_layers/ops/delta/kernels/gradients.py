"""Launches the last stage of the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.delta.kernels.channel_gradients import channel_gradients_kernel
from fla_layers.ops.delta.kernels.head_gradients import head_gradients_kernel
from fla_layers.ops.delta.kernels.key_heads import bind_key_heads
from fla_layers.ops.delta.records import d_state_heads
from fla_layers.ops.delta.tiles import choose_tiles
from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.access import head_layouts, with_tma
from fla_layers.ops.recurrence.launches import chunk_launch, operand_type
from fla_layers.ops.recurrence.records import Inputs, operand_dtype
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import allocator


def bind_gradients(inputs: Inputs) -> Callable[[Inputs, Tensor, list[Tensor]], tuple[Any, ...]]:
    """The result takes the factors and [errors, d_output, dv, states, d_states], which it empties."""
    tile, (q, k, v, g) = choose_tiles(inputs).gradients, inputs[:4]
    (batch, time, heads, value_size), key_size, per_channel = v.shape, q.shape[3], g.shape[3] > 1
    key_blocks = ceil_div(key_size, tile.keys)
    # The way back through the norm needs a token's whole row.
    normalizes, state_heads = inputs.normalize and key_blocks == 1 and not per_channel, d_state_heads(inputs)
    own = {} if per_channel else {"NORMALIZE": normalizes, "STAGES": tile.stages, "D_STATE_HEADS": state_heads}
    launch = chunk_launch(
        channel_gradients_kernel if per_channel else head_gradients_kernel,
        inputs.sequences.chunk_count(CHUNK_SIZE) * heads * key_blocks, inputs, tile, V=value_size,
        QKV=head_layouts(inputs), BV=tile.values, OPERAND=operand_type(q.dtype), scale=inputs.output_scale, **own,
    )  # fmt: skip
    of_keys, of_values = (tile.keys, q.shape[2]), (tile.values, heads)
    shapes = [of_keys] * 2 + [of_values] * 3 + [(tile.keys, count, tile.values) for count in (1, state_heads)]
    shapes += [(tile.keys, heads)] * 2 * tile.store_tma
    run = with_tma(launch, dict(enumerate(shapes)) if tile.use_tma else {})
    new_dx = allocator((batch, time, heads, key_size), q.dtype, q.device)
    new_parts = allocator((batch, time, heads, key_blocks), torch.float32, q.device)
    of_q, of_k = (bind_key_heads(x, inputs.group_size, inputs.normalize and not normalizes) for x in (q, k))
    is_aligned = inputs.cu_seqlens is None and time % CHUNK_SIZE == 0 and q.dtype == operand_dtype(q.dtype)
    overwrites = state_heads > 1 and is_aligned  # a program stores its dk after it has read that tile of d_states

    def gradients(inputs: Inputs, factors: Tensor, swept: list[Tensor]) -> tuple[Any, ...]:
        q, k, _, g, beta = inputs[:5]
        dq, dk = new_dx(), swept[4].view(batch, time, heads, key_size) if overwrites else new_dx()
        dg = g.new_empty(g.shape) if per_channel or key_blocks == 1 else new_parts()
        d_beta = None if beta is None else beta.new_empty(beta.shape) if key_blocks == 1 else new_parts()
        run(q, k, *swept, dq, dk, dg, d_beta, g, beta, factors, inputs.cu_seqlens)
        swept.clear()
        if key_blocks > 1:
            dg = dg if per_channel else dg.sum(3, keepdim=True).to(g.dtype)
            d_beta = None if beta is None or d_beta is None else d_beta.sum(3).to(beta.dtype)
        return of_q(q, dq), of_k(k, dk), dg, d_beta

    return gradients
