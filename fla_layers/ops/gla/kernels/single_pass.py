"""Both stages of the forward pass in one kernel, for heads of one tile and no gradient. Nothing prepared is stored.

As in the parallel stages, a first launch takes all gates as mild. A second walks again through the heads in
which some were not.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import centred_cumsum
from fla_layers.ops.gla.kernels.gates import is_mild
from fla_layers.ops.gla.kernels.launches import mark
from fla_layers.ops.gla.kernels.prepare import mild_tile, steep_tile
from fla_layers.ops.recurrence.access import C, head_layouts, load_heads, load_tile, load_tokens, store_tokens, with_tma
from fla_layers.ops.recurrence.launches import chunk_launch, operand_type
from fla_layers.ops.recurrence.masks import causal
from fla_layers.ops.recurrence.records import Inputs, Results
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.launch import allocator
from fla_layers.runtime.locate import locate_sequence


def bind_single_pass(inputs: Inputs, tile: Tile) -> Callable[[Inputs], Results]:
    count, heads, device = inputs.sequences.size, inputs.v.shape[2], inputs.q.device
    new_marks = allocator([count * heads], torch.int8, device)
    new_state = allocator(inputs.states_shape(count), torch.float32, device)
    bound = {"scale": inputs.output_scale, "OPERAND": operand_type(inputs.q.dtype), "QKV": head_layouts(inputs)}
    launches = [chunk_launch(single_pass_kernel, count * heads, inputs, tile, STEEP=x, **bound) for x in (False, True)]
    tiles = dict(enumerate((tile.keys, x.shape[2]) for x in (*inputs[:4], inputs.v)))
    mild, steep = (with_tma(launch, tiles) for launch in launches)

    def forward(inputs: Inputs) -> Results:
        output, state = inputs.v.new_empty(inputs.v.shape), new_state() if inputs.keep_state else None
        tensors = *inputs[:4], output, inputs.initial_state, state, new_marks(), inputs.cu_seqlens
        mild(*tensors)
        steep(*tensors)
        return output, state

    return forward


@triton.jit(do_not_specialize=["sequences", "length"])
def single_pass_kernel(
    q_in: tl.tensor, k_in: tl.tensor, v_in: tl.tensor, g_in: tl.tensor, output_out: tl.tensor, initial_in: tl.tensor,
    final_out: tl.tensor, marks: tl.tensor, boundaries: tl.tensor, scale: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, OPERAND: tl.constexpr,
    QKV: tl.constexpr, PRECISION: tl.constexpr,
    STEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Keys, values and gates are all K = BK wide."""
    sequence, head = tl.program_id(0).to(tl.int64) // H, tl.program_id(0) % H
    start, end = locate_sequence(sequence, boundaries, length)
    if STEEP:
        is_due = tl.load(marks + tl.program_id(0)) > 0
    else:
        # A pipelined loop cannot stop early, so a head that begins steep is not begun.
        first_gates = load_tokens(g_in, _place(start, end, head), 0, BK, H, K)
        is_due = is_mild(tl.sum(first_gates.to(tl.float32), 0) / 2, C)
        mark(marks, is_due)
    if not is_due:
        return

    in_states = tl.program_id(0).to(tl.int64) * K * K + (tl.arange(0, K)[:, None] * K + tl.arange(0, K)[None, :])
    state = tl.zeros([K, K], tl.float32) if initial_in is None else tl.load(initial_in + in_states)
    lowest = tl.zeros([BK], tl.float32)
    for step in range(tl.cdiv(end - start, C).to(tl.int32)):
        place = _place(start + tl.cast(step, tl.int64) * C, end, head)
        q, k, gates = load_tile((q_in, k_in, g_in), place, 0, BK, H, K, QKV)
        v = load_heads(v_in, place, 0, BK, QKV[2]).to(OPERAND)
        centred, half_total = centred_cumsum(gates, OPERAND.is_bf16())
        lowest = tl.minimum(lowest, half_total, tl.PropagateNan.ALL)
        zeros = tl.zeros([C, C], tl.float32)
        if STEEP and not is_mild(half_total, C):
            queries, keys, scores, decay = steep_tile(q, k, gates, zeros, scale, OPERAND, PRECISION)
        else:
            queries, keys, scores, decay = mild_tile(q, k, centred, half_total, zeros, scale, OPERAND, PRECISION)

        output = tl.dot(tl.trans(queries), state.to(OPERAND), input_precision=PRECISION)
        store_tokens(output_out, tl.dot(causal(scores * scale).to(OPERAND), v, output, PRECISION), place, 0, H, K)
        state = tl.dot(keys, v, state * decay[:, None], PRECISION)
    if not STEEP:
        mark(marks, is_mild(lowest, C))
    if final_out is not None:
        tl.store(final_out + in_states, state)


@triton.jit
def _place(token: tl.tensor, end: tl.tensor, head: tl.tensor) -> tl.tuple:
    return token, head, tl.minimum(end - token, C).to(tl.int32)
