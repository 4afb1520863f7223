"""Both stages of the forward pass in one kernel, for heads of one tile and no gradient. Nothing prepared is stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops._common.locate import locate_sequence
from fla_layers.ops.cumsum.inline import centred_cumsum
from fla_layers.ops.gla.kernels.access import C, described, load_tokens, store_tokens
from fla_layers.ops.gla.kernels.gates import causal, is_mild
from fla_layers.ops.gla.kernels.plan import launch_options, operand_type
from fla_layers.ops.gla.kernels.prepare import load_tile, mild_tile, steep_tile
from fla_layers.ops.gla.records import Inputs
from fla_layers.ops.gla.tiles import Tile


def single_pass(inputs: Inputs, tile: Tile, keep_state: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, initial_state, sequences, scale = inputs
    output = torch.empty_like(v)
    final_state = inputs.new_states(sequences.size) if keep_state else None
    single_pass_kernel[(sequences.size * q.shape[2],)](
        *(described(x, tile.keys, q.shape[2]) for x in (q, k, v, g, output)), initial_state, final_state, scale,
        OPERAND=operand_type(q.dtype), **launch_options(inputs, tile),
    )  # fmt: skip
    return output, final_state


@triton.jit(do_not_specialize=["sequences", "length"])
def single_pass_kernel(
    q_in: tl.tensor, k_in: tl.tensor, v_in: tl.tensor, g_in: tl.tensor, output_out: tl.tensor, initial_in: tl.tensor,
    final_out: tl.tensor, scale: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Keys, values and gates are all K = BK wide."""
    sequence, head = tl.program_id(0).to(tl.int64) // H, tl.program_id(0) % H
    start, end = locate_sequence(sequence, boundaries, length)
    in_states = tl.program_id(0).to(tl.int64) * K * K + (tl.arange(0, K)[:, None] * K + tl.arange(0, K)[None, :])
    state = tl.zeros([K, K], tl.float32) if initial_in is None else tl.load(initial_in + in_states)

    for step in range(tl.cdiv(end - start, C).to(tl.int32)):
        token = start + tl.cast(step, tl.int64) * C
        place = token, head, tl.minimum(end - token, C).to(tl.int32)
        q, k, gates = load_tile((q_in, k_in, g_in), place, 0, BK, H, K, K)
        v = load_tokens(v_in, place, 0, BK, H, K).to(OPERAND)
        centred, half_total = centred_cumsum(gates, OPERAND.is_bf16())
        zeros = tl.zeros([C, C], tl.float32)
        queries, keys, scores, decay = mild_tile(q, k, centred, half_total, zeros, scale, OPERAND, PRECISION)
        if not is_mild(half_total, C):
            queries, keys, scores, decay = steep_tile(q, k, gates, zeros, scale, OPERAND, PRECISION)

        output = tl.dot(tl.trans(queries), state.to(OPERAND), input_precision=PRECISION)
        store_tokens(output_out, tl.dot(causal(scores * scale).to(OPERAND), v, output, PRECISION), place, 0, H, K)
        state = tl.dot(keys, v, state * decay[:, None], PRECISION)
    if final_out is not None:
        tl.store(final_out + in_states, state)
