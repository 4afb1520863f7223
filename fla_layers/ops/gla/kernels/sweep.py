"""Second stage, serial over chunks: carry the state along a sequence in registers, in either direction.

For each chunk, `out = reads @ state + scores @ x` and then `state = decay * state + writes^T @ x`.
Forward, (reads, writes, x) are (queries, keys, v) and `out` is the output. In reverse they are
(keys, queries, d_output) with the scores transposed, the state is its own gradient, and `out` is dv.

A few long sequences would leave the card idle, so they are cut into segments. A first launch summarises each segment
as (state written, decay); in the second, every segment folds the summaries before it into its starting state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.gla.kernels import hopper
from fla_layers.ops.gla.kernels.launches import tiles_for
from fla_layers.ops.gla.kernels.units import KEYS, PREPARED, QUERIES, SCORES, add_product, load_units, narrow, narrowed
from fla_layers.ops.gla.records import Prepared
from fla_layers.ops.recurrence.access import (
    C,
    head_layout,
    in_prepared,
    load_heads,
    load_tokens,
    locate_segment,
    store_tokens,
    visit,
    with_tma,
)
from fla_layers.ops.recurrence.launches import chunk_launch
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.ops.recurrence.segments import choose_segment_size
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import allocator
from fla_layers.runtime.locate import chunk_number


def bind_pass(
    inputs: Inputs, reverse: bool = False, *, keep_output: bool = False, keep_states: bool = False,
    keep_final: bool = False,
) -> Callable[..., tuple[Any, Any, Any]]:  # fmt: skip
    """The result returns `out`, the [chunks, H, V, K] states on entry to each chunk with their units, and the final
    states. What is not kept is None.
    """
    sequences, tiles, device, dtype = inputs.sequences, tiles_for(inputs), inputs.q.device, inputs.q.dtype
    (batch, time, heads, value_size), key_size = inputs.v.shape, inputs.q.shape[3]
    layout_of_x = (heads * value_size, value_size, value_size, 1) if reverse else head_layout(inputs.v, heads)

    def programs(tile: Tile) -> int:
        return heads * ceil_div(key_size, tile.keys) * ceil_div(value_size, tile.values)

    segment_size = choose_segment_size(sequences, programs(tiles.forward), gpu_info(device))
    segments = sequences.size if segment_size is None else sequences.chunk_count(segment_size)

    def bind(tile: Tile, summarise: bool) -> Callable[..., None]:
        if tile.gluon:
            options = {"segment_size": segment_size, "REVERSE": reverse, "SUMMARISE": summarise}
            twin = hopper.bind_sweep(inputs, tile, segments * programs(tile), **options)
            return lambda *tensors: twin(*tensors[:-2])  # bfloat16 has no units
        widths = [(tile.keys, 1)] * 2 if tile.use_tma else []
        if tile.use_tma and not tile.fetch_ahead and key_size <= tile.keys:
            widths += [(C.value, 1), (tile.values, heads), (tile.values, heads)]
        launch = chunk_launch(
            sweep_kernel, segments * programs(tile), inputs, tile, segment_size=segment_size, all_tokens=batch * time,
            V=value_size, BV=tile.values, REVERSE=reverse, SUMMARISE=summarise, X=layout_of_x,
            FETCH_AHEAD=tile.fetch_ahead, STAGES=tile.stages,
        )  # fmt: skip
        return with_tma(launch, dict(enumerate(widths)))

    tile = (tiles.reverse if reverse else tiles.forward) if keep_output else tiles.states
    summarise, launch = None if segment_size is None else bind(tiles.states, True), bind(tile, False)
    # Keys too wide for one program leave a partial output from each.
    parts = ceil_div(key_size, tile.keys) if keep_output else 0
    new_parts = allocator((parts, *inputs.v.shape), torch.float32, device)
    cells = sequences.chunk_count(C.value), heads
    new_states = allocator((*cells, value_size, key_size), dtype, device)
    new_units = allocator((*cells, ceil_div(value_size, tile.values), key_size), torch.float32, device)
    new_final, new_summaries = (
        allocator(inputs.states_shape(n), torch.float32, device) for n in (sequences.size, segments)
    )

    def sweep(prepared: Sequence[Tensor], x: Tensor, initial: Tensor | None, boundaries: Tensor | None) -> tuple:
        queries, keys, scores, decay, units = Prepared(*prepared)
        operands = (keys, queries, scores, x) if reverse else (queries, keys, scores, x)
        summaries: tuple[Tensor | None, ...] = None, None
        if summarise is not None:
            summaries = new_summaries(), decay.new_empty(segments, heads, key_size)
            summarise(*operands, None, decay, None, None, None, *summaries, boundaries, units, None)
        out = new_parts() if parts > 1 else x.new_empty(x.shape) if parts else None
        states, final = new_states() if keep_states else None, new_final() if keep_final else None
        state_units = new_units() if keep_states and units is not None else None
        launch(*operands, out, decay, initial, states, final, *summaries, boundaries, units, state_units)
        return out if out is None or parts == 1 else out.sum(0).to(dtype), (states, state_units), final

    return sweep


@triton.jit(do_not_specialize=["segment_size", "all_tokens", "sequences", "length"])
def sweep_kernel(
    reads_in: tl.tensor, writes_in: tl.tensor, scores_in: tl.tensor, x_in: tl.tensor, parts_out: tl.tensor,
    decay_in: tl.tensor, initial_in: tl.tensor, states_out: tl.tensor, final_out: tl.tensor, summaries: tl.tensor,
    summary_decay: tl.tensor, boundaries: tl.tensor, units_in: tl.tensor, units_out: tl.tensor,
    segment_size: tl.tensor, all_tokens: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
    REVERSE: tl.constexpr, SUMMARISE: tl.constexpr, FETCH_AHEAD: tl.constexpr, X: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    VALUE_BLOCKS: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    key_block, head = program // VALUE_BLOCKS % KEY_BLOCKS, program // (VALUE_BLOCKS * KEY_BLOCKS) % H
    key_column, value_column = key_block * BK, program % VALUE_BLOCKS * BV
    channels, values = key_column + tl.arange(0, BK), value_column + tl.arange(0, BV)
    sequence, segment, start, remaining = locate_segment(
        program // (VALUE_BLOCKS * KEY_BLOCKS * H), segment_size, boundaries, sequences, length
    )

    # The state is held transposed, which makes it the matmul operand that may stay in registers.
    in_state = (values[:, None] < V) & (channels[None, :] < K)
    state_place = channels[None, :] * V + values[:, None]
    if initial_in is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        state = tl.load(initial_in + (sequence * H + head) * K * V + state_place, in_state, 0.0)

    tokens, is_last = remaining, True
    if segment_size is not None:
        segments_after = tl.maximum(remaining - 1, 0) // segment_size
        tokens, is_last = tl.minimum(remaining, segment_size), (segment if REVERSE else segments_after) == 0
        if ((remaining == 0) & (segment > 0)) | (is_last & SUMMARISE):
            return
        own_summary = chunk_number(sequence, start, segment_size, boundaries, length) * H + head
        if not SUMMARISE:
            for distance in range(segments_after if REVERSE else segment, 0, -1):
                other = own_summary + (distance if REVERSE else -distance) * H
                state *= tl.load(summary_decay + other * K + channels, channels < K, 0.0)[None, :]
                state += tl.load(summaries + other * K * V + state_place, in_state, 0.0)

    chunks = tl.cdiv(tokens, C).to(tl.int32)
    route = chunk_number(sequence, start, C, boundaries, length), start, head, tokens, chunks
    score_rows = C if KEY_BLOCKS == 1 else tl.where(key_block == 0, C, 0)  # only one part adds the scores
    total_decay = tl.full([BK], 1.0, tl.float32)

    if FETCH_AHEAD:
        next_x, next_scores = _small_operands(x_in, scores_in, 0, route, value_column, score_rows, BV, H, X, REVERSE)
    # With STAGES given, Triton fetches the decay ahead too. Otherwise each step waits for it.
    for step in tl.range(chunks, num_stages=STAGES):
        cell, place = visit(step, route, H, REVERSE)
        if FETCH_AHEAD:
            x, scores = next_x, next_scores
        else:
            x, scores = _small_operands(x_in, scores_in, step, route, value_column, score_rows, BV, H, X, REVERSE)
        x, rows = tl.trans(x), cell * PREPARED
        writes = load_tokens(writes_in, in_prepared(cell), key_column, BK, 1, K)
        if states_out is not None:
            stored = narrow(state, units_out, cell * VALUE_BLOCKS + program % VALUE_BLOCKS, channels, K)
            tl.store(states_out + cell * V * K + (values[:, None] * K + channels[None, :]), stored, in_state)
        if parts_out is not None:
            reads = load_tokens(reads_in, in_prepared(cell), key_column, BK, 1, K)
            out = tl.dot(x, scores if REVERSE else tl.trans(scores), input_precision=PRECISION)
            if units_in is None:
                rounded, unit = state.to(x.dtype), 1.0
            else:
                out *= load_units(units_in, rows + SCORES, 0, K)
                reads_units = load_units(units_in, rows + (KEYS if REVERSE else QUERIES), channels[None, :], K)
                rounded, unit = narrowed(state * reads_units, 1)
            out = add_product(rounded, tl.trans(reads), unit, out, PRECISION)
            if FETCH_AHEAD:
                following = tl.minimum(step + 1, chunks - 1)
                next_x, next_scores = _small_operands(
                    x_in, scores_in, following, route, value_column, score_rows, BV, H, X, REVERSE
                )
            part = place[0] + key_block.to(tl.int64) * all_tokens, head, place[2]
            store_tokens(parts_out, tl.trans(out.to(x.dtype) if KEY_BLOCKS == 1 else out), part, value_column, H, V)
        decay = tl.load(decay_in + cell * K + channels, channels < K, 0.0)
        writes_units = load_units(units_in, rows + (QUERIES if REVERSE else KEYS), channels[None, :], K)
        state = add_product(x, writes, writes_units, state * decay[None, :], PRECISION)
        if SUMMARISE:
            total_decay *= decay

    if SUMMARISE:
        tl.store(summaries + own_summary * K * V + state_place, state, in_state)
        if value_column == 0:
            tl.store(summary_decay + own_summary * K + channels, total_decay, channels < K)
    if final_out is not None and is_last:
        tl.store(final_out + (sequence * H + head) * K * V + state_place, state, in_state)


@triton.jit
def _small_operands(
    x_in: tl.tensor, scores_in: tl.tensor, step: tl.tensor, route: tl.tuple, column: tl.tensor, score_rows: tl.tensor,
    BV: tl.constexpr, H: tl.constexpr, X: tl.constexpr, REVERSE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """x and the scores of this step."""
    cell, place = visit(step, route, H, REVERSE)
    return load_heads(x_in, place, column, BV, X), load_tokens(scores_in, (cell * C, 0, score_rows), 0, C, 1, C)
