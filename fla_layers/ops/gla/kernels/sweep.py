"""Second stage, serial over chunks: carry the state along a sequence in registers, in either direction.

For each chunk, `out = reads @ state + scores @ x` and then `state = decay * state + writes^T @ x`.
Forward, (reads, writes, x) are (queries, keys, v) and `out` is the output. In reverse they are
(keys, queries, d_output) with the scores transposed, the state is its own gradient, and `out` is dv.

A few long sequences would leave the card idle, so they are cut into segments. A first launch summarises each segment
as (state written, decay); in the second, every segment folds the summaries before it into its starting state.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops._common.card import card_of, ceil_div
from fla_layers.ops._common.locate import chunk_number, locate_chunk
from fla_layers.ops.gla.kernels.plan import launch_options, tiles_for
from fla_layers.ops.gla.kernels.tile_ops import C, load_tokens, store_tokens
from fla_layers.ops.gla.records import Inputs, Prepared
from fla_layers.ops.gla.tiles import choose_segment_size


def sweep(
    inputs: Inputs,
    prepared: Prepared,
    x: Tensor,
    initial: Tensor | None,
    *,
    reverse: bool = False,
    keep_output: bool = True,
    keep_states: bool = False,
    keep_final: bool = False,
) -> tuple[Any, Any, Tensor | None]:
    """Returns `out`, the [chunks, H, V, K] states on entry to each chunk, and the final states; None if not kept."""
    sequences, tile = inputs.sequences, tiles_for(inputs).sweep
    chunks, heads, key_size = prepared.decay.shape
    key_blocks = ceil_div(key_size, tile.keys)
    programs = heads * key_blocks * ceil_div(x.shape[3], tile.values)
    segment_size = choose_segment_size(sequences, programs, card_of(x.device))
    segments = sequences.size if segment_size is None else sequences.chunk_count(segment_size)
    table = None if segment_size is None else sequences.chunk_table(segment_size)
    reads, writes = (prepared.keys, prepared.queries) if reverse else (prepared.queries, prepared.keys)

    summaries = summary_decay = None

    def launch(*buffers: Tensor | None, summarise: bool) -> None:
        sweep_kernel[(segments * programs,)](
            reads, writes, prepared.scores, prepared.decay, x, *buffers, summaries, summary_decay,
            segment_size or sequences.length, x.shape[:3].numel(), table,
            V=x.shape[3], BV=tile.values, REVERSE=reverse, SUMMARISE=summarise, **launch_options(inputs, tile),
        )  # fmt: skip

    if segment_size is not None:
        summaries, summary_decay = inputs.new_states(segments), prepared.decay.new_empty(segments, heads, key_size)
        launch(None, None, None, None, summarise=True)

    out = None
    if keep_output:
        # Keys too wide for one program leave a partial output from each.
        out = torch.empty_like(x) if key_blocks == 1 else x.new_empty(key_blocks, *x.shape, dtype=torch.float32)
    states = reads.new_empty(chunks, heads, x.shape[3], key_size) if keep_states else None
    final = inputs.new_states(sequences.size) if keep_final else None
    launch(initial, out, states, final, summarise=False)
    if out is not None and key_blocks > 1:
        out = out.sum(0).to(x.dtype)
    return out, states, final


@triton.jit(do_not_specialize=["segment_size", "part_rows", "sequences", "length"])
def sweep_kernel(
    reads_in: tl.tensor, writes_in: tl.tensor, scores_in: tl.tensor, decay_in: tl.tensor, x_in: tl.tensor,
    initial_in: tl.tensor, parts_out: tl.tensor, states_out: tl.tensor, final_out: tl.tensor, summaries: tl.tensor,
    summary_decay: tl.tensor, segment_size: tl.tensor, part_rows: tl.tensor, table: tl.tensor, boundaries: tl.tensor,
    sequences: tl.tensor, length: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
    REVERSE: tl.constexpr, SUMMARISE: tl.constexpr,
) -> None:  # fmt: skip
    OPERAND: tl.constexpr = scores_in.dtype.element_ty
    KEY_BLOCKS: tl.constexpr = (K + BK - 1) // BK
    VALUE_BLOCKS: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    values = program % VALUE_BLOCKS * BV + tl.arange(0, BV)
    key_block = program // VALUE_BLOCKS % KEY_BLOCKS
    channels = key_block * BK + tl.arange(0, BK)
    head = program // (VALUE_BLOCKS * KEY_BLOCKS) % H
    sequence, segment, start, remaining = locate_chunk(
        program // (VALUE_BLOCKS * KEY_BLOCKS * H), segment_size, boundaries, table, sequences, length
    )
    segments_after = tl.maximum(remaining - 1, 0) // segment_size
    is_last = (segment if REVERSE else segments_after) == 0
    if ((remaining == 0) & (segment > 0)) | (is_last & SUMMARISE):
        return

    # The state is held transposed, which makes it the matmul operand that may stay in registers.
    in_state = (values[:, None] < V) & (channels[None, :] < K)
    state_place = channels[None, :] * V + values[:, None]
    if initial_in is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        state = tl.load(initial_in + (sequence * H + head) * K * V + state_place, in_state, 0.0)
    own_summary = chunk_number(sequence, start, segment_size, boundaries, length) * H + head
    if summaries is not None and not SUMMARISE:
        for distance in range(segments_after if REVERSE else segment, 0, -1):
            other = own_summary + (distance if REVERSE else -distance) * H
            state *= tl.load(summary_decay + other * K + channels, channels < K, 0.0)[None, :]
            state += tl.load(summaries + other * K * V + state_place, in_state, 0.0)

    rows = tl.arange(0, C)
    key_place, in_keys = rows[:, None] * K + channels[None, :], channels[None, :] < K
    adds_scores = tl.full([C, C], key_block, tl.int32) == 0
    tokens = tl.minimum(remaining, segment_size)
    chunks = tl.cdiv(tokens, C).to(tl.int32)
    first_chunk = chunk_number(sequence, start, C, boundaries, length)
    total_decay = tl.full([BK], 1.0, tl.float32)
    for step in range(chunks):
        chunk = tl.cast(chunks - 1 - step if REVERSE else step, tl.int64)
        cell = (first_chunk + chunk) * H + head
        first, count = (start + chunk * C) * H + head, tl.minimum(tokens - chunk * C, C).to(tl.int32)
        x = tl.trans(load_tokens(x_in, first, count, values, H, V).to(OPERAND))
        rounded = state.to(OPERAND)
        if states_out is not None:
            tl.store(states_out + cell * V * K + (values[:, None] * K + channels[None, :]), rounded, in_state)
        if parts_out is not None:
            reads = tl.load(reads_in + cell * C * K + key_place, in_keys, 0.0)
            scores = tl.load(scores_in + cell * C * C + (rows[:, None] * C + rows[None, :]), adds_scores, 0.0)
            out = tl.dot(rounded, tl.trans(reads), input_precision=PRECISION)
            out = tl.dot(x, scores if REVERSE else tl.trans(scores), out, PRECISION)
            part = key_block.to(tl.int64) * part_rows
            store_tokens(parts_out, tl.trans(out.to(parts_out.dtype.element_ty)), part + first, count, values, H, V)
        decay = tl.load(decay_in + cell * K + channels, channels < K, 0.0)
        writes = tl.load(writes_in + cell * C * K + key_place, in_keys, 0.0)
        state = tl.dot(x, writes, state * decay[None, :], PRECISION)
        total_decay *= decay

    if SUMMARISE:
        tl.store(summaries + own_summary * K * V + state_place, state, in_state)
        if program % VALUE_BLOCKS == 0:
            tl.store(summary_decay + own_summary * K + channels, total_decay, channels < K)
    if final_out is not None and is_last:
        tl.store(final_out + (sequence * H + head) * K * V + state_place, state, in_state)
