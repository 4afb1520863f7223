"""Last stage of the backward pass, parallel over chunks: dq, dk and dg from the states and their gradients.

A chunk's first gate weighs every path from the incoming state. From each gate to the next, the gradient steps by
k * dk - q * dq. Most of those steps cancel, but only if both products are built from the same rounded operands.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops._common.card import ceil_div
from fla_layers.ops._common.locate import locate_chunk
from fla_layers.ops.cumsum.inline import tf32_part, tile_cumsum
from fla_layers.ops.gla.kernels.plan import launch_options, tiles_for
from fla_layers.ops.gla.kernels.tile_ops import (
    GATE_FLOOR,
    LEVELS,
    MILD_LOG_DECAY,
    C,
    exp,
    load_gates,
    load_tokens,
    steep_level,
    store_tokens,
)
from fla_layers.ops.gla.records import CHUNK_SIZE, Inputs, Prepared


def chunk_gradients(
    inputs: Inputs, prepared: Prepared, d_output: Tensor, states: Tensor, d_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, g, *_ = inputs
    tile = tiles_for(inputs).gradients
    key_blocks = ceil_div(q.shape[3], tile.keys)
    per_head = g.shape[3] == 1
    dq, dk = torch.empty_like(q), torch.empty_like(k)
    dg = g.new_empty(*g.shape[:3], key_blocks, dtype=torch.float32) if per_head else torch.empty_like(g)

    # Each launch takes its own kind of tile. In one kernel, the steep code would cost the mild code its registers.
    table = inputs.sequences.chunk_table(CHUNK_SIZE)
    for steep in (False, True):
        gradients_kernel[(states.shape[:2].numel() * key_blocks,)](
            q, k, v, g, d_output, prepared.decay, states, d_states, dq, dk, dg, inputs.scale, table,
            V=v.shape[3], GATE_WIDTH=g.shape[3], BV=tile.values, STEEP=steep, **launch_options(inputs, tile),
        )  # fmt: skip
    return dq, dk, dg.sum(3, keepdim=True).to(g.dtype) if per_head else dg


@triton.jit(do_not_specialize=["sequences", "length"])
def gradients_kernel(
    q_in: tl.tensor, k_in: tl.tensor, v_in: tl.tensor, g_in: tl.tensor, d_output_in: tl.tensor, decay_in: tl.tensor,
    states_in: tl.tensor, d_states_in: tl.tensor, dq_out: tl.tensor, dk_out: tl.tensor, dg_out: tl.tensor,
    scale: tl.tensor, table: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, GATE_WIDTH: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    PRECISION: tl.constexpr, STEEP: tl.constexpr,
) -> None:  # fmt: skip
    OPERAND: tl.constexpr = states_in.dtype.element_ty
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    cell, key_block = tl.program_id(0) // KEY_BLOCKS, tl.program_id(0) % KEY_BLOCKS
    channels = key_block * BK + tl.arange(0, BK)
    decay = tl.load(decay_in + cell.to(tl.int64) * K + channels, channels < K, 1.0)
    _, _, start, remaining = locate_chunk(cell // H, C, boundaries, table, sequences, length)
    first, count = start * H + cell % H, tl.minimum(remaining, C).to(tl.int32)
    # Judged per token: a few steep gates fit the mild range, but their small dg would drown in its cancellation.
    mild = tl.min(decay) > exp(count * (MILD_LOG_DECAY / C))
    if (count == 0) | (mild == STEEP):
        return

    d_queries, d_keys = tl.zeros([C, BK], tl.float32), tl.zeros([C, BK], tl.float32)
    d_scores, state_products = tl.zeros([C, C], tl.float32), tl.zeros([BK, BK], tl.float32)
    for offset in range(0, V, BV):
        values = offset + tl.arange(0, BV)
        v = load_tokens(v_in, first, count, values, H, V).to(OPERAND)
        d_output = load_tokens(d_output_in, first, count, values, H, V).to(OPERAND)
        place = cell.to(tl.int64) * V * K + (values[:, None] * K + channels[None, :])
        inside = (values[:, None] < V) & (channels[None, :] < K)
        state, d_state = tl.load(states_in + place, inside, 0.0), tl.load(d_states_in + place, inside, 0.0)
        d_queries = tl.dot(d_output, state, d_queries, PRECISION)
        d_keys = tl.dot(v, d_state, d_keys, PRECISION)
        d_scores = tl.dot(d_output, tl.trans(v), d_scores, PRECISION)
        # Only the diagonal is used, but the tensor cores get it sooner than a product and a sum would.
        state_products = tl.dot(tl.trans(state), d_state, state_products, PRECISION)
    diagonal = tl.arange(0, BK)[:, None] == tl.arange(0, BK)[None, :]
    through = decay * tl.sum(tl.where(diagonal, state_products, 0.0), 0)
    d_scores = tl.where(tl.arange(0, C)[None, :] <= tl.arange(0, C)[:, None], d_scores, 0.0)

    q = load_tokens(q_in, first, count, channels, H, K)
    k = load_tokens(k_in, first, count, channels, H, K)
    gates = load_gates(g_in, first, count, channels, H, GATE_WIDTH)
    if STEEP:
        dq, dk, steps, reads = _steep_gradients(q, k, gates, d_queries, d_keys, d_scores, scale, OPERAND, PRECISION)
    else:
        dq, dk, steps, reads = _mild_gradients(
            q, k, gates, decay, d_queries, d_keys, d_scores, scale, OPERAND, PRECISION
        )
    dg = tile_cumsum(steps, OPERAND.is_bf16(), EXCLUSIVE=True) + (through + reads)[None, :]
    if STEEP:
        dg = tl.where(gates <= GATE_FLOOR, 0.0, dg)
    store_tokens(dq_out, dq, first, count, channels, H, K)
    store_tokens(dk_out, dk, first, count, channels, H, K)
    if GATE_WIDTH == 1:
        store_tokens(dg_out, tl.sum(dg, 1)[:, None], first, count, key_block + tl.arange(0, 1), H, KEY_BLOCKS)
    else:
        store_tokens(dg_out, dg, first, count, channels, H, K)


@triton.jit
def _mild_gradients(
    q: tl.tensor, k: tl.tensor, gates: tl.tensor, decay: tl.tensor, d_queries: tl.tensor, d_keys: tl.tensor,
    d_scores: tl.tensor, scale: tl.tensor,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns dq, dk, the steps of dg, and the part of the first dg that comes from this chunk's reads of the state."""
    centred = tile_cumsum(gates, OPERAND.is_bf16()) - 0.5 * tl.log(decay)[None, :]
    q_factors, k_factors = exp(centred) * scale, exp(-centred)
    q_centred, k_centred = _rounded(q * q_factors, OPERAND, PRECISION), _rounded(k * k_factors, OPERAND, PRECISION)
    half_decay = tl.sqrt(decay)[None, :]
    d_queries *= half_decay
    reads = tl.sum(q_centred * d_queries, 0)

    d_scores = d_scores.to(OPERAND)
    dq = tl.dot(d_scores, k_centred, d_queries, PRECISION)
    dk = tl.dot(tl.trans(d_scores), q_centred, d_keys * half_decay, PRECISION)
    return dq * q_factors, dk * k_factors, k_centred * dk - q_centred * dq, reads


@triton.jit
def _steep_gradients(
    q: tl.tensor, k: tl.tensor, gates: tl.tensor, d_queries: tl.tensor, d_keys: tl.tensor, d_scores: tl.tensor,
    scale: tl.tensor,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The same results for gates of any steepness."""
    COARSE: tl.constexpr = OPERAND.is_bf16()
    dq = d_queries * (exp(tile_cumsum(gates, COARSE)) * scale)
    dk = d_keys * exp(tile_cumsum(gates, COARSE, REVERSE=True, EXCLUSIVE=True))
    reads = tl.sum(q * dq, 0)
    steps = k * dk - q * dq

    # A token's score with itself crosses no gate, so it stays out of the steps.
    rows = tl.arange(0, C)
    d_own = tl.sum(tl.where(rows[:, None] == rows[None, :], d_scores, 0.0), 1)[:, None] * scale
    dq += d_own * k
    dk += d_own * q
    d_scores = (d_scores * scale).to(OPERAND)
    for level in range(LEVELS):
        factors, pairs = steep_level(gates, level, COARSE)
        q_level, k_level = _rounded(q * factors, OPERAND, PRECISION), _rounded(k * factors, OPERAND, PRECISION)
        d_pairs = tl.where(pairs, d_scores, 0.0).to(OPERAND)
        dq_level = tl.dot(d_pairs, k_level, input_precision=PRECISION)
        dk_level = tl.dot(tl.trans(d_pairs), q_level, input_precision=PRECISION)
        dq += dq_level * factors
        dk += dk_level * factors
        steps += k_level * dk_level - q_level * dq_level
    return dq, dk, steps, reads


@triton.jit
def _rounded(x: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The values that a matmul will really use."""
    return tf32_part(x) if OPERAND.is_fp32() and PRECISION == "tf32" else x.to(OPERAND)
