"""Second stage, serial over chunks: carry the state along a sequence in registers, in either direction.

A program holds all keys of 64 values. It holds them transposed, as the matmul operand that may stay in registers, and
as a tuple of blocks of keys, so that wide heads fit shared memory. Tiles of x are [values, tokens] to match.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels import hopper
from fla_layers.ops.delta.kernels.channel_prepare import QUERIES, READ_KEYS, WRITE_KEYS, in_decayed
from fla_layers.ops.delta.kernels.factors import factor, pair_decays
from fla_layers.ops.delta.kernels.segments import bind_fold, cut_at
from fla_layers.ops.delta.records import Prepared, d_state_heads
from fla_layers.ops.delta.tiles import choose_tiles
from fla_layers.ops.recurrence.access import (
    C,
    head_layouts,
    in_prepared,
    in_states,
    load_heads,
    load_tokens,
    locate_segment,
    store_tokens,
    visit,
    with_tma,
)
from fla_layers.ops.recurrence.launches import chunk_launch, operand_type
from fla_layers.ops.recurrence.records import Inputs, operand_dtype
from fla_layers.ops.recurrence.segments import choose_segment_size
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import allocator
from fla_layers.runtime.locate import chunk_number


def bind_pass(
    inputs: Inputs, reverse: bool = False, *, keep_output: bool = False, keep_states: bool = False,
    keep_final: bool = False,
) -> Callable[..., tuple[Any, Any, Any, Any]]:  # fmt: skip
    """The result returns `out`, the states on entry to each chunk, the final ones and the transitions, or None.

    `out` is dv in reverse. Forward it is the output, or if the states are kept, the values that the keys write.
    A reverse pass that keeps its states comes after a forward one, and takes that one's transitions.
    """
    sequences, tiles, device, dtype = inputs.sequences, choose_tiles(inputs), inputs.q.device, inputs.q.dtype
    (_, _, heads, value_size), (_, _, key_heads, key_size) = inputs.v.shape, inputs.q.shape
    is_delta, per_channel = inputs.beta is not None, inputs.g.shape[3] > 1
    segment_size = choose_segment_size(sequences, heads * ceil_div(value_size, tiles.forward.values), gpu_info(device))
    state_heads = d_state_heads(inputs) if reverse and keep_states else 1
    segments = sequences.size if segment_size is None else sequences.chunk_count(segment_size)

    def bind(tile: Tile, summarise: bool, identity_size: int = 0) -> Callable[..., None]:
        blocks = ceil_div(value_size, tile.values) + ceil_div(identity_size, tile.values)
        if tile.gluon:
            options = {"segment_size": segment_size, "BLOCKS": blocks, "REVERSE": reverse, "SUMMARISE": summarise}
            return hopper.bind_sweep(inputs, tile, segments * heads * blocks, **options)
        launch = chunk_launch(
            delta_sweep_kernel, segments * heads * blocks, inputs, tile, segment_size=segment_size, V=value_size,
            QKV=head_layouts(inputs), BLOCKS=blocks, OPERAND=operand_type(dtype), REVERSE=reverse, SUMMARISE=summarise,
            STAGES=tile.stages, scale=inputs.output_scale, STATE_HEADS=1 if summarise else state_heads,
        )  # fmt: skip
        of_keys, of_values, square = (tile.keys, 1 if per_channel else key_heads), (C.value, heads), (C.value, 1)
        shapes = [of_keys, of_keys, square, square, of_values]
        return with_tma(launch, dict(enumerate(shapes)) if tile.use_tma else {})

    transposes = is_delta and reverse and keep_states
    if segment_size is not None:
        summary = tiles.reverse if transposes else tiles.reverse_summary if reverse else tiles.summary
        summarise = bind(summary, True, key_size if is_delta and not transposes else 0)
        new_cut_states, new_transitions, fold = bind_fold(inputs, segment_size, reverse, transposes)
    forward = tiles.states if keep_states else tiles.forward if keep_output else tiles.summary
    launch = bind(tiles.reverse if reverse else forward, False)
    # The delta rule's other gradients are made from its errors and dv, for which float16 may lack the range.
    is_operand, cells = keep_states and is_delta, sequences.chunk_count(C.value) * heads
    new_out = allocator(inputs.v.shape, operand_dtype(dtype) if is_operand else dtype, device)
    new_states = allocator((cells // state_heads, value_size, state_heads, key_size), operand_dtype(dtype), device)
    new_final = allocator(inputs.states_shape(sequences.size), torch.float32, device)

    def sweep(
        inputs: Inputs, prepared: Sequence[Tensor], x: Tensor, initial: Tensor | None, transitions: Tensor | None = None
    ) -> tuple:
        factors, scores, solve, decayed, decay = Prepared(*prepared)
        operands = *((decayed, decayed) if per_channel else inputs[:2]), scores, solve, x
        given = factors, decay, initial, inputs.cu_seqlens
        cuts: tuple[Tensor | None, ...] = None, None
        if segment_size is not None:
            cuts = new_cut_states(), transitions if transposes else new_transitions()
            summarise(*operands, None, None, None, *given, *cuts)
            fold(*cuts, inputs.cu_seqlens)
        out = new_out() if keep_output or is_operand else None
        states, final = new_states() if keep_states else None, new_final() if keep_final else None
        launch(*operands, out, states, final, *given, *cuts)
        return x if out is None and keep_states else out, states, final, cuts[1]

    return sweep


@triton.jit(do_not_specialize=["segment_size", "sequences", "length"])
def delta_sweep_kernel(
    q_in: tl.tensor, k_in: tl.tensor, scores_in: tl.tensor, solve_in: tl.tensor, x_in: tl.tensor, out: tl.tensor,
    states_out: tl.tensor, final_out: tl.tensor, factors: tl.tensor, decay_in: tl.tensor, initial_in: tl.tensor,
    boundaries: tl.tensor, cut_states: tl.tensor, transitions: tl.tensor, segment_size: tl.tensor,
    scale: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    QKV: tl.constexpr, BK: tl.constexpr, BLOCKS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
    REVERSE: tl.constexpr, SUMMARISE: tl.constexpr, STAGES: tl.constexpr, STATE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """In a summary, the blocks past the values start from the identity and get no x. They end as the transition."""
    VALUE_BLOCKS: tl.constexpr = (V + C - 1) // C
    PER_CHANNEL: tl.constexpr = decay_in is not None
    HAS_OUTPUT: tl.constexpr = out is not None and states_out is None
    program = tl.program_id(0)
    block, head = program % BLOCKS, program // BLOCKS % H
    sequence, segment, start, remaining = locate_segment(
        program // (BLOCKS * H), segment_size, boundaries, sequences, length
    )
    column, own = block * C, (sequence * H + head) * K * V
    tokens, is_first, is_last, is_values = remaining, True, True, True
    if BLOCKS > VALUE_BLOCKS:
        is_values = block < VALUE_BLOCKS
        column = tl.where(is_values, block, block - VALUE_BLOCKS) * C
    if segment_size is not None:
        tokens = tl.minimum(remaining, segment_size)
        is_first, is_last = segment == 0, remaining == tokens
        entry, exit = cut_at(start, segment_size, head, H), cut_at(start + tokens, segment_size, head, H)
        if REVERSE:
            is_first, is_last, entry, exit = is_last, is_first, exit, entry
        if ((remaining == 0) & (segment > 0)) | (SUMMARISE & (is_last | (is_first & (block >= VALUE_BLOCKS)))):
            return

    state: tl.tuple = ()
    for first in tl.static_range(0, K, BK):
        places, inside = _in_state(column, first, BK, K, V)
        part = tl.zeros([C, BK], tl.float32)
        if initial_in is not None and is_first:
            part = tl.load(initial_in + own + places, inside, 0.0)
        if segment_size is not None and not SUMMARISE and not is_first:
            part = tl.load(cut_states + entry * K * V + places, inside, 0.0)
        if BLOCKS > VALUE_BLOCKS:
            is_one = column + tl.arange(0, C)[:, None] == tl.arange(0, BK)[None, :] + first
            part = tl.where(is_values, part, is_one.to(tl.float32))
        state += (part,)

    chunks = tl.cdiv(tokens, C).to(tl.int32)
    route = chunk_number(sequence, start, C, boundaries, length), start, head, tokens, chunks
    total_decay = tl.full([C], 1.0, tl.float32)
    for step in tl.range(chunks, num_stages=STAGES):
        cell, place = visit(step, route, H, REVERSE)
        if states_out is not None:
            own_values = in_states(cell, column, C, STATE_HEADS, V)
            for index in tl.static_range(len(state)):
                store_tokens(states_out, state[index].to(OPERAND), own_values, index * BK, STATE_HEADS, K)
        of_x = place if BLOCKS == VALUE_BLOCKS else (place[0], head, tl.where(is_values, place[2], 0))
        x = load_tokens(x_in, of_x, column, C, H, V) if REVERSE else load_heads(x_in, of_x, column, C, QKV[2])
        x, operands = tl.trans(x.to(OPERAND)), (q_in, k_in, cell, place)

        if solve_in is not None:
            solve, read_k = load_tokens(solve_in, in_prepared(cell), 0, C, 1, C), factor(factors, cell, rows.READ_K)
            if REVERSE or HAS_OUTPUT:
                scores = load_tokens(scores_in, in_prepared(cell), 0, C, 1, C)
        elif out is not None:
            scores = tl.zeros([C, C], tl.float32)
            for index in tl.static_range(len(state)):
                q = _tile(operands, QUERIES, index * BK, BK, K, QKV, PER_CHANNEL).to(OPERAND)
                k = _tile(operands, WRITE_KEYS, index * BK, BK, K, QKV, PER_CHANNEL).to(OPERAND)
                scores = tl.dot(q, tl.trans(k), scores, PRECISION)
            high, low = factor(factors, cell, rows.HIGH), factor(factors, cell, rows.LOW)
            decays = pair_decays((high[:, None], low[:, None]), (high[None, :], low[None, :]), OPERAND)
            scores = (scores * decays * scale).to(OPERAND)
        write, read_q = factor(factors, cell, rows.WRITE)[None, :], factor(factors, cell, rows.READ_Q)[None, :]

        if REVERSE:
            if solve_in is not None or out is not None:
                result = _read(state, operands, WRITE_KEYS, K, QKV, PER_CHANNEL, OPERAND, PRECISION) * write
                if solve_in is not None:
                    result = tl.dot(result.to(OPERAND), solve, input_precision=PRECISION)
                result = tl.dot(x, scores, result, PRECISION)
            state, decay = _decayed(state, factors, decay_in, cell, K)
            state = _write(state, (x * read_q).to(OPERAND), operands, QUERIES, K, QKV, PER_CHANNEL, PRECISION)
            if solve_in is not None:
                erased = (result * -read_k[None, :]).to(OPERAND)
                state = _write(state, erased, operands, READ_KEYS, K, QKV, PER_CHANNEL, PRECISION)
        else:
            result = x
            if solve_in is not None:
                recalled = _read(state, operands, READ_KEYS, K, QKV, PER_CHANNEL, OPERAND, PRECISION) * -read_k[None, :]
                x = (x + recalled).to(OPERAND)
                result = tl.dot(x, tl.trans(solve), input_precision=PRECISION)
            written = (result * write).to(OPERAND)
            if HAS_OUTPUT:
                result = _read(state, operands, QUERIES, K, QKV, PER_CHANNEL, OPERAND, PRECISION) * read_q
                result = tl.dot(x, tl.trans(scores), result, PRECISION)
            state, decay = _decayed(state, factors, decay_in, cell, K)
            state = _write(state, written, operands, WRITE_KEYS, K, QKV, PER_CHANNEL, PRECISION)
        if out is not None:
            store_tokens(out, tl.trans(result.to(OPERAND)), place, column, H, V)
        if SUMMARISE and solve_in is None:
            total_decay *= decay

    for index in tl.static_range(len(state)):
        places, inside = _in_state(column, index * BK, BK, K, V)
        if SUMMARISE:
            if is_values:
                tl.store(cut_states + exit * K * V + places, state[index], inside)
            else:
                square, in_square = _in_state(column, index * BK, BK, K, K)
                tl.store(transitions + exit * K * K + square, state[index], in_square)
        elif final_out is not None and is_last:
            tl.store(final_out + own + places, state[index], inside)
    if SUMMARISE and solve_in is None:
        tl.store(transitions + exit, tl.max(total_decay), block == 0)


@triton.jit
def _in_state(column: tl.tensor, first: tl.tensor, BK: tl.constexpr, K: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """The offsets and the mask of a transposed block of a [K, V] state."""
    values, channels = column + tl.arange(0, C)[:, None], tl.arange(0, BK)[None, :] + first
    return channels * V + values, (values < V) & (channels < K)


@triton.jit
def _tile(
    operands: tl.tuple, PART: tl.constexpr, column: tl.tensor, BK: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    q_in, k_in, cell, place = operands
    if PER_CHANNEL:
        tile = load_tokens(k_in, in_decayed(cell, PART), column, BK, 1, K)
    elif PART == QUERIES:
        tile = load_heads(q_in, place, column, BK, QKV[0])
    else:
        tile = load_heads(k_in, place, column, BK, QKV[1])
    return tile


@triton.jit
def _read(
    state: tl.tuple, operands: tl.tuple, PART: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr,
    PER_CHANNEL: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BK: tl.constexpr = state[0].shape[1]
    result = tl.zeros([C, C], tl.float32)
    for index in tl.static_range(len(state)):
        tile = _tile(operands, PART, index * BK, BK, K, QKV, PER_CHANNEL).to(OPERAND)
        result = tl.dot(state[index].to(OPERAND), tl.trans(tile), result, PRECISION)
    return result


@triton.jit
def _write(
    state: tl.tuple, x: tl.tensor, operands: tl.tuple, PART: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr,
    PER_CHANNEL: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    BK: tl.constexpr = state[0].shape[1]
    result: tl.tuple = ()
    for index in tl.static_range(len(state)):
        tile = _tile(operands, PART, index * BK, BK, K, QKV, PER_CHANNEL).to(x.dtype)
        result += (tl.dot(x, tile, state[index], PRECISION),)
    return result


@triton.jit
def _decayed(state: tl.tuple, factors: tl.tensor, decay_in: tl.tensor, cell: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Also returns a head's decay. That is a vector, since Triton fetches no scalar ahead."""
    BK: tl.constexpr = state[0].shape[1]
    result: tl.tuple = ()
    decay = factor(factors, cell, rows.DECAY)
    for index in tl.static_range(len(state)):
        if decay_in is None:
            result += (state[index] * decay[:, None],)
        else:
            channels = tl.arange(0, BK) + index * BK
            result += (state[index] * tl.load(decay_in + cell * K + channels, channels < K, 0.0)[None, :],)
    return result, decay
