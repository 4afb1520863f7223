"""Any of the recurrences itself, for decoding: each program keeps some columns of one state in registers."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.recurrence import records
from fla_layers.ops.recurrence.access import head_layout
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.runtime.gpu import ceil_div, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator
from fla_layers.runtime.locate import locate_sequence

NORM_EPS = tl.constexpr(records.NORM_EPS)


def choose_tile(key_size: int, value_size: int) -> tuple[int, int, int]:
    """The rows and columns of the state in one program, and its warps."""
    keys = next_power_of_2(key_size)
    # From 64 columns on, Triton gives the state a layout that costs a sixth of the bandwidth.
    values = min(next_power_of_2(value_size), 32, 8192 // keys)
    # With more warps for the same tile, the sums across them keep the delta rule from an H200's bandwidth.
    return keys, values, 8 if keys * values > 4096 else 2


def bind_recurrent(inputs: Inputs, in_place: bool) -> Callable[[Inputs], tuple[Tensor, Tensor | None]]:
    (_, length, heads, value_size), key_size, count = inputs.v.shape, inputs.q.shape[3], inputs.sequences.size
    device, (keys, values, warps) = inputs.q.device, choose_tile(key_size, value_size)
    new_output = allocator(inputs.v.shape, inputs.v.dtype, device)
    new_state = allocator(inputs.states_shape(count), torch.float32, device)
    # The last token of a longer tensor has that one's length in its stride, so these are no constants.
    q, k, v = (head_layout(x, heads, stepwise=True) for x in inputs[:3])
    launch = Launch(
        recurrent_kernel, count * heads * ceil_div(value_size, values), device, scale=inputs.output_scale,
        length=length, q_token=q[0], q_head=q[1], k_token=k[0], k_head=k[1], v_token=v[0], v_head=v[1], H=heads,
        GROUP=inputs.group_size, K=key_size, V=value_size, GATE_WIDTH=inputs.g.shape[3], BK=keys, BV=values,
        NORMALIZE=inputs.normalize, ONE_TOKEN=length == 1 and inputs.cu_seqlens is None, num_warps=warps, num_stages=1,
    )  # fmt: skip

    def recurrent(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        output = new_output()
        state = inputs.initial_state if in_place else new_state() if inputs.keep_state else None
        launch(*inputs[:7], output, state)
        return output, state

    return recurrent


@triton.jit(do_not_specialize=["length"])
def recurrent_kernel(
    q_in: tl.tensor, k_in: tl.tensor, v_in: tl.tensor, g_in: tl.tensor, beta_in: tl.tensor, initial_in: tl.tensor,
    boundaries: tl.tensor, output_out: tl.tensor, final_out: tl.tensor, scale: tl.tensor, length: tl.tensor,
    q_token: tl.tensor, q_head: tl.tensor, k_token: tl.tensor, k_head: tl.tensor, v_token: tl.tensor, v_head: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, GATE_WIDTH: tl.constexpr, BK: tl.constexpr,
    BV: tl.constexpr, NORMALIZE: tl.constexpr, ONE_TOKEN: tl.constexpr,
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
        token = start + step
        row = token * H + head
        q = tl.load(q_in + token * q_token + head // GROUP * q_head + channels, channels < K, 0.0).to(tl.float32)
        k = tl.load(k_in + token * k_token + head // GROUP * k_head + channels, channels < K, 0.0).to(tl.float32)
        v = tl.load(v_in + token * v_token + head * v_head + values, values < V, 0.0).to(tl.float32)
        gates = tl.load(g_in + row * GATE_WIDTH + channels * (0 if GATE_WIDTH == 1 else 1), channels < K, 0.0)
        if beta_in is not None:
            beta = tl.load(beta_in + row).to(tl.float32)
        if NORMALIZE:
            q, k = q * tl.rsqrt(tl.sum(q * q) + NORM_EPS), k * tl.rsqrt(tl.sum(k * k) + NORM_EPS)
        state *= tl.exp(gates.to(tl.float32))[:, None]
        if beta_in is not None:
            v = beta * (v - tl.sum(k[:, None] * state, 0))
        state += k[:, None] * v[None, :]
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
