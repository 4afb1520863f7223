"""Launches the last stage of the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.delta.kernels.channel_gradients import channel_gradients_kernel
from fla_layers.ops.delta.kernels.head_gradients import head_gradients_kernel
from fla_layers.ops.delta.kernels.key_heads import bind_key_heads
from fla_layers.ops.delta.tiles import choose_tiles
from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.access import head_layouts, with_tma
from fla_layers.ops.recurrence.launches import chunk_launch, operand_type
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import allocator


def bind_gradients(inputs: Inputs) -> Callable[[Inputs, Tensor, list[Tensor]], tuple[Any, ...]]:
    """The result takes the factors and [errors, d_output, dv, states, d_states], which it empties."""
    tile, (q, k, v, g, beta) = choose_tiles(inputs).gradients, inputs[:5]
    (batch, time, heads, value_size), key_size, per_channel = v.shape, q.shape[3], g.shape[3] > 1
    key_blocks = ceil_div(key_size, tile.keys)
    # The way back through the norm needs a token's whole row.
    has_rows = key_blocks == 1 and not per_channel
    own = {} if per_channel else {"NORMALIZE": inputs.normalize and has_rows, "STAGES": tile.stages}
    launch = chunk_launch(
        channel_gradients_kernel if per_channel else head_gradients_kernel,
        inputs.sequences.chunk_count(CHUNK_SIZE) * heads * key_blocks, inputs, tile, V=value_size,
        QKV=head_layouts(inputs), BV=tile.values, OPERAND=operand_type(q.dtype), scale=inputs.output_scale, **own,
    )  # fmt: skip
    of_keys, of_values, of_states = (tile.keys, q.shape[2]), (tile.values, heads), (tile.keys, 1, tile.values)
    # KDA's kernel reads dq and dk back, and could not tell when the copy engine has written them.
    shapes = [of_keys] * 2 + [of_values] * 3 + [of_states] * 2 + [(tile.keys, heads)] * (0 if per_channel else 2)
    run = with_tma(launch, dict(enumerate(shapes)) if tile.use_tma else {})
    new_dx = allocator((batch, time, heads, key_size), q.dtype, q.device)
    new_parts = allocator((batch, time, heads, key_blocks), torch.float32, q.device)
    of_q, of_k = (bind_key_heads(x, inputs.group_size, inputs.normalize and not has_rows) for x in (q, k))

    def gradients(inputs: Inputs, factors: Tensor, swept: list[Tensor]) -> tuple[Any, ...]:
        q, k, _, g, beta = inputs[:5]
        dq, dk, dg = new_dx(), new_dx(), g.new_empty(g.shape) if per_channel or key_blocks == 1 else new_parts()
        d_beta = None if beta is None else beta.new_empty(beta.shape) if key_blocks == 1 else new_parts()
        run(q, k, *swept, dq, dk, dg, d_beta, g, beta, factors, inputs.cu_seqlens)
        swept.clear()
        if key_blocks > 1:
            dg = dg if per_channel else dg.sum(3, keepdim=True).to(g.dtype)
            d_beta = None if beta is None else d_beta.sum(3).to(beta.dtype)
        return of_q(q, dq), of_k(k, dk), dg, d_beta

    return gradients
