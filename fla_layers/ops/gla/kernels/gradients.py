"""Last stage of the backward pass, parallel over chunks: dq, dk and dg from the states and their gradients.

A chunk's first gate weighs every path from the incoming state. From each gate to the next, the gradient steps by
k * dk - q * dq. Most of those steps cancel, but only if both products are built from the same rounded operands.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.cumsum.inline import centred_cumsum, sums_after, tile_cumsum
from fla_layers.ops.gla.kernels import hopper
from fla_layers.ops.gla.kernels.gates import GATE_FLOOR, LEVELS, exp, finite, is_mild, steep_level
from fla_layers.ops.gla.kernels.launches import mark, mild_then_steep, owns_marked, tiles_for
from fla_layers.ops.gla.kernels.units import add_product, load_units
from fla_layers.ops.recurrence.access import C, load_heads, load_tokens, locate_cell, store_tokens
from fla_layers.ops.recurrence.launches import rounded
from fla_layers.ops.recurrence.masks import causal, diagonal, diagonal_of
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.runtime.gpu import ceil_div


def bind_gradients(inputs: Inputs) -> Callable[[Inputs, Tensor, tuple, tuple], tuple[Tensor, Tensor, Tensor]]:
    """The result takes the states and their gradients as the sweeps return them, with their units."""
    tile, (_, _, heads, value_size), group = tiles_for(inputs).gradients, inputs.v.shape, inputs.group_size
    tiles = inputs.sequences.chunk_count(C.value) * heads * ceil_div(inputs.q.shape[3], tile.keys)
    if tile.gluon:
        run = hopper.bind_gradients(inputs, tile)
    else:
        run = mild_then_steep(gradients_kernel, tiles, inputs, tile, {}, V=value_size, BV=tile.values)

    def gradients(inputs: Inputs, d_output: Tensor, states: tuple, d_states: tuple) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, g = inputs[:4]
        dq, dk, dg = q.new_empty(g.shape), k.new_empty(g.shape), g.new_empty(g.shape)
        units = () if tile.gluon else (states[1], d_states[1])
        run(q, k, v, g, d_output, states[0], d_states[0], dq, dk, dg, inputs.cu_seqlens, *units)
        if group > 1:
            dq, dk = (x.unflatten(2, (-1, group)).sum(3) for x in (dq, dk))
        return dq, dk, dg

    return gradients


@triton.jit(do_not_specialize=["tiles", "sequences", "length"])
def gradients_kernel(
    q_in: tl.tensor, k_in: tl.tensor, v_in: tl.tensor, g_in: tl.tensor, d_output_in: tl.tensor, states_in: tl.tensor,
    d_states_in: tl.tensor, dq_out: tl.tensor, dk_out: tl.tensor, dg_out: tl.tensor, boundaries: tl.tensor,
    units_in: tl.tensor, d_units_in: tl.tensor, marks: tl.tensor, tiles: tl.tensor, scale: tl.tensor,
    sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, QKV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr, STEEP: tl.constexpr,
) -> None:  # fmt: skip
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    tensors = q_in, k_in, v_in, g_in, d_output_in, states_in, d_states_in, dq_out, dk_out, dg_out
    if not STEEP:
        place = locate_cell(tl.program_id(0) // KEY_BLOCKS, boundaries, sequences, length, H)
        mild = place[2] == 0
        if place[2] > 0:
            mild = _tile(
                tensors, units_in, d_units_in, tl.program_id(0), place, scale, H, K, V, QKV, BK, BV, OPERAND, PRECISION,
                STEEP,
            )  # fmt: skip
        mark(marks, mild)
    elif owns_marked(marks, tiles):
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
            if tl.load(marks + tile) > 0:
                place = locate_cell(tile // KEY_BLOCKS, boundaries, sequences, length, H)
                _tile(
                    tensors, units_in, d_units_in, tile, place, scale, H, K, V, QKV, BK, BV, OPERAND, PRECISION, STEEP
                )


@triton.jit
def _tile(
    tensors: tl.tuple, units_in: tl.tensor, d_units_in: tl.tensor, tile: tl.tensor, place: tl.tuple, scale: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, QKV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, STEEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the gradients of BK channels of one cell. Returns whether they are right."""
    q_in, k_in, v_in, g_in, d_output_in, states_in, d_states_in, dq_out, dk_out, dg_out = tensors
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    cell, key_block = tl.cast(tile // KEY_BLOCKS, tl.int64), tl.cast(tile % KEY_BLOCKS, tl.int32)
    column = key_block * BK
    channels = column + tl.arange(0, BK)

    # Asked for first, so that they arrive while the loop runs.
    gates = load_tokens(g_in, place, column, BK, H, K)
    q, k = load_heads(q_in, place, column, BK, QKV[0]), load_heads(k_in, place, column, BK, QKV[1])

    d_queries, d_keys = tl.zeros([BK, C], tl.float32), tl.zeros([BK, C], tl.float32)
    d_scores, state_products = tl.zeros([C, C], tl.float32), tl.zeros([BK, BK], tl.float32)
    d_decay = tl.zeros([BK], tl.float32)
    for offset in range(0, V, BV):
        values = offset + tl.arange(0, BV)
        v, d_output = load_heads(v_in, place, offset, BV, QKV[2]), load_tokens(d_output_in, place, offset, BV, H, V)
        in_states = cell * V * K + (values[:, None] * K + channels[None, :])
        inside = (values[:, None] < V) & (channels[None, :] < K)
        state, d_state = tl.load(states_in + in_states, inside, 0.0), tl.load(d_states_in + in_states, inside, 0.0)
        row = cell * ((V + BV - 1) // BV) + offset // BV
        unit, d_unit = load_units(units_in, row, column, K), load_units(d_units_in, row, column, K)
        d_queries = add_product(tl.trans(state), tl.trans(d_output), unit, d_queries, PRECISION)
        d_keys = add_product(tl.trans(d_state), tl.trans(v), d_unit, d_keys, PRECISION)
        d_scores = tl.dot(d_output, tl.trans(v), d_scores, PRECISION)
        # Only the diagonal is used, but the tensor cores get it sooner than a product and a sum would.
        if units_in is None:
            state_products = tl.dot(tl.trans(state), d_state, state_products, PRECISION)
        else:
            d_decay += diagonal_of(tl.dot(tl.trans(state), d_state)) * unit * d_unit
    if units_in is None:
        d_decay = tl.sum(diagonal(state_products), 1)
    d_prepared = d_queries, d_keys, causal(d_scores * scale).to(OPERAND), d_decay

    q, k, gates = tl.trans(q), tl.trans(k), tl.trans(gates)
    if STEEP:
        dq, dk, dg = _steep_gradients(q, k, finite(gates), d_prepared, scale, OPERAND, PRECISION)
    else:
        dq, dk, dg, half_total = _mild_gradients(q, k, gates, d_prepared, scale, OPERAND, PRECISION)
    store_tokens(dq_out, tl.trans(dq.to(dq_out.dtype.element_ty)), place, column, H, K)
    store_tokens(dk_out, tl.trans(dk.to(dk_out.dtype.element_ty)), place, column, H, K)
    store_tokens(dg_out, tl.trans(dg.to(dg_out.dtype.element_ty)), place, column, H, K)
    # Judged per token: a few steep gates fit the mild range, but their small dg would drown in its cancellation.
    return True if STEEP else is_mild(half_total, place[2])


@triton.jit
def _mild_gradients(
    q: tl.tensor, k: tl.tensor, gates: tl.tensor, d_prepared: tl.tuple, scale: tl.tensor,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns dq, dk and dg, all [BK, C], and half of each channel's summed gates."""
    COARSE: tl.constexpr = OPERAND.is_bf16()
    d_queries, d_keys, d_scores, d_decay = d_prepared
    centred, half_total = centred_cumsum(gates, COARSE)
    q, k = rounded(q * exp(centred), OPERAND, PRECISION), rounded(k * exp(-centred), OPERAND, PRECISION)
    half_decay = exp(half_total)
    d_queries *= (half_decay * scale)[:, None]
    first_dg = d_decay * half_decay * half_decay + tl.sum(q * d_queries, 1)
    dq = tl.dot(k, tl.trans(d_scores), d_queries, PRECISION)
    dk = tl.dot(q, d_scores, d_keys * half_decay[:, None], PRECISION)
    steps = k * dk - q * dq

    # Summing the gates again is quicker than spilling the factors from registers.
    centred = tile_cumsum(gates, COARSE) - half_total[:, None]
    return dq * exp(centred), dk * exp(-centred), _gate_gradient(first_dg, steps, COARSE), half_total


@triton.jit
def _steep_gradients(
    q: tl.tensor, k: tl.tensor, gates: tl.tensor, d_prepared: tl.tuple, scale: tl.tensor,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """dq, dk and dg for gates of any steepness."""
    COARSE: tl.constexpr = OPERAND.is_bf16()
    d_queries, d_keys, d_scores, d_decay = d_prepared
    dq = d_queries * (exp(tile_cumsum(gates, COARSE)) * scale)
    dk = d_keys * exp(sums_after(gates, COARSE))
    first_dg = d_decay * exp(tl.sum(gates.to(tl.float32), 1)) + tl.sum(q * dq, 1)
    steps = k * dk - q * dq

    # A token's score with itself crosses no gate, so it stays out of the steps.
    d_own = diagonal(d_scores).to(OPERAND)
    dq = tl.dot(k.to(OPERAND), d_own, dq, PRECISION)
    dk = tl.dot(q.to(OPERAND), d_own, dk, PRECISION)
    for level in tl.range(LEVELS, disable_licm=True):
        factors, is_query, pairs = steep_level(gates, level, COARSE)
        tokens = rounded(tl.where(is_query, q * factors, k * factors), OPERAND, PRECISION)
        d_pairs = tl.where(pairs, d_scores, 0.0).to(OPERAND)
        d_tokens = tl.dot(tokens, d_pairs, tl.dot(tokens, tl.trans(d_pairs), input_precision=PRECISION), PRECISION)
        dq = tl.where(is_query, dq + d_tokens * factors, dq)
        dk = tl.where(is_query, dk, dk + d_tokens * factors)
        steps += tl.where(is_query, -d_tokens, d_tokens) * tokens
    return dq, dk, tl.where(gates <= GATE_FLOOR, 0.0, _gate_gradient(first_dg, steps, COARSE))


@triton.jit
def _gate_gradient(first_dg: tl.tensor, steps: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    return (first_dg[:, None] - steps) + tile_cumsum(steps, COARSE)
