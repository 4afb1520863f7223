"""The recurrence itself, for decoding: each program keeps some columns of one state in registers."""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.gla.records import Inputs
from fla_layers.runtime.gpu import ceil_div, next_power_of_2
from fla_layers.runtime.launch import Relaunch, layout_of, remember
from fla_layers.runtime.locate import locate_sequence

_launches: dict[Hashable, Relaunch] = {}


def choose_tile(key_size: int, value_size: int) -> tuple[int, int, int]:
    """The rows and columns of the state in one program, and its warps."""
    keys = next_power_of_2(key_size)
    # From 64 columns on, Triton gives the state a layout that costs a sixth of the bandwidth.
    values = min(next_power_of_2(value_size), 32, 8192 // keys)
    return keys, values, 8 if keys * values >= 4096 else 4


def recurrent(inputs: Inputs, keep_state: bool, in_place: bool = False) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, initial_state, sequences, scale = inputs
    _, length, heads, key_size = q.shape
    count, value_size, boundaries = sequences.size, v.shape[3], sequences.boundaries
    keys, values, warps = choose_tile(key_size, value_size)
    output = torch.empty_like(v)
    final_state = initial_state if in_place else inputs.new_states(count) if keep_state else None
    key = keep_state, in_place, *map(layout_of, (q, k, v, g, initial_state, boundaries))
    if (launch := _launches.get(key)) is None:
        programs = count * heads * ceil_div(value_size, values)
        launch = Relaunch(recurrent_kernel, programs, num_warps=warps, num_stages=1, enable_fp_fusion=True)
        remember(_launches, key, launch)
    launch(
        q, k, v, g, initial_state, output, final_state, scale, boundaries, length,
        heads, key_size, value_size, g.shape[3], keys, values, length == 1 and boundaries is None,
    )  # fmt: skip
    return output, final_state


@triton.jit(do_not_specialize=["length"])
def recurrent_kernel(
    q_in: tl.tensor, k_in: tl.tensor, v_in: tl.tensor, g_in: tl.tensor, initial_in: tl.tensor, output_out: tl.tensor,
    final_out: tl.tensor, scale: tl.tensor, boundaries: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, GATE_WIDTH: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, ONE_TOKEN: tl.constexpr,
) -> None:  # fmt: skip
    VALUE_BLOCKS: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    channels, values = tl.arange(0, BK), program % VALUE_BLOCKS * BV + tl.arange(0, BV)
    head = program // VALUE_BLOCKS % H
    sequence = (program // (VALUE_BLOCKS * H)).to(tl.int64)
    start, end = locate_sequence(sequence, boundaries, length)

    place = (sequence * H + head) * K * V + (channels[:, None] * V + values[None, :])
    inside = (channels[:, None] < K) & (values[None, :] < V)
    state = tl.zeros([BK, BV], tl.float32) if initial_in is None else tl.load(initial_in + place, inside, 0.0)
    # Without a loop, the token's loads need not wait for the state's.
    for step in range(1 if ONE_TOKEN else end - start):
        row = (start + step) * H + head
        q = tl.load(q_in + row * K + channels, channels < K, 0.0).to(tl.float32)
        k = tl.load(k_in + row * K + channels, channels < K, 0.0).to(tl.float32)
        v = tl.load(v_in + row * V + values, values < V, 0.0).to(tl.float32)
        gates = tl.load(g_in + row * GATE_WIDTH + channels * (0 if GATE_WIDTH == 1 else 1), channels < K, 0.0)
        state = state * tl.exp(gates.to(tl.float32))[:, None] + k[:, None] * v[None, :]
        if ONE_TOKEN:
            _store_state(final_out, place, state, inside)  # on its way while the warps sum the output
        tl.store(output_out + row * V + values, tl.sum(q[:, None] * state, 0) * scale, values < V)
    if not ONE_TOKEN:
        _store_state(final_out, place, state, inside)


@triton.jit
def _store_state(final_out: tl.tensor, place: tl.tensor, state: tl.tensor, inside: tl.tensor) -> None:
    if final_out is not None:
        tl.debug_barrier()  # in place, several warps may read the entries of a small tile that one of them writes
        tl.store(final_out + place, state, inside)
