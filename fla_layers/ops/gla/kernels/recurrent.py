"""The recurrence itself, for decoding: each program keeps some columns of one state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops._common.card import ceil_div
from fla_layers.ops._common.locate import locate_chunk
from fla_layers.ops.gla.records import Inputs
from fla_layers.ops.gla.tiles import choose_recurrent_tile


def recurrent(inputs: Inputs, keep_state: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, initial_state, sequences, scale = inputs
    heads, key_size, value_size = *q.shape[2:], v.shape[3]
    tile = choose_recurrent_tile(key_size, value_size)
    output = torch.empty_like(v)
    final_state = inputs.new_states(sequences.size) if keep_state else None
    recurrent_kernel[(sequences.size * heads * ceil_div(value_size, tile.values),)](
        q, k, v, g, initial_state, output, final_state, scale, sequences.boundaries, sequences.size, sequences.length,
        H=heads, K=key_size, V=value_size, GATE_WIDTH=g.shape[3], BK=tile.keys, BV=tile.values,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    return output, final_state


@triton.jit(do_not_specialize=["sequences", "length"])
def recurrent_kernel(
    q_in: tl.tensor, k_in: tl.tensor, v_in: tl.tensor, g_in: tl.tensor, initial_in: tl.tensor, output_out: tl.tensor,
    final_out: tl.tensor, scale: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, GATE_WIDTH: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    VALUE_BLOCKS: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    channels, values = tl.arange(0, BK), program % VALUE_BLOCKS * BV + tl.arange(0, BV)
    head = program // VALUE_BLOCKS % H
    sequence, _, start, tokens = locate_chunk(
        program // (VALUE_BLOCKS * H), length, boundaries, None, sequences, length
    )

    place = (sequence * H + head) * K * V + (channels[:, None] * V + values[None, :])
    inside = (channels[:, None] < K) & (values[None, :] < V)
    state = tl.zeros([BK, BV], tl.float32) if initial_in is None else tl.load(initial_in + place, inside, 0.0)
    for step in range(tokens):
        row = (start + step) * H + head
        q = tl.load(q_in + row * K + channels, channels < K, 0.0).to(tl.float32)
        k = tl.load(k_in + row * K + channels, channels < K, 0.0).to(tl.float32)
        v = tl.load(v_in + row * V + values, values < V, 0.0).to(tl.float32)
        gates = tl.load(g_in + row * GATE_WIDTH + channels * (0 if GATE_WIDTH == 1 else 1), channels < K, 0.0)
        state = state * tl.exp(gates.to(tl.float32))[:, None] + k[:, None] * v[None, :]
        tl.store(output_out + row * V + values, tl.sum(q[:, None] * state, 0) * scale, values < V)
    if final_out is not None:
        tl.store(final_out + place, state, inside)
