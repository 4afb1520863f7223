"""`sweep_kernel` for a program that holds all keys. One warp fetches, and each warp group carries 64 values."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.recurrence.access import C, in_prepared, in_states, locate_segment, visit
from fla_layers.ops.recurrence.gluon import memory, registers
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import finish, multiply, operand, transposed
from fla_layers.runtime.locate import bisect_chunk, chunk_number


@gluon.jit(do_not_specialize=["segment_size", "sequences", "length"])
def hopper_gla_sweep_kernel(
    reads_in: gl.tensor, writes_in: gl.tensor, scores_in: gl.tensor, x_in: gl.tensor, out: gl.tensor,
    decay_in: gl.tensor, initial_in: gl.tensor, states_out: gl.tensor, final_out: gl.tensor, summaries: gl.tensor,
    summary_decay: gl.tensor, boundaries: gl.tensor, segment_size: gl.tensor, sequences: gl.tensor, length: gl.tensor,
    H: gl.constexpr, K: gl.constexpr, V: gl.constexpr, BV: gl.constexpr, REVERSE: gl.constexpr,
    SUMMARISE: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    VALUE_BLOCKS: gl.constexpr = (V + BV - 1) // BV
    BK: gl.constexpr = writes_in.block_shape[4]
    KEY_BLOCKS: gl.constexpr = (K + BK - 1) // BK
    READS: gl.constexpr = out is not None
    program = gl.program_id(0)
    column, head = program % VALUE_BLOCKS * BV, program // VALUE_BLOCKS % H
    sequence, segment, start, remaining = locate_segment(
        program // (VALUE_BLOCKS * H), segment_size, boundaries, sequences, length, bisect_chunk
    )
    own = sequence * H + head
    tokens, is_last, own_summary, earlier = remaining, own >= 0, own, own * 0
    if segment_size is not None:
        segments_after = gl.maximum(remaining - 1, 0) // segment_size
        tokens, is_last = gl.minimum(remaining, segment_size), (segment if REVERSE else segments_after) == 0
        if ((remaining == 0) & (segment > 0)) | (is_last & SUMMARISE):
            return
        own_summary = chunk_number(sequence, start, segment_size, boundaries, length) * H + head
        earlier = gl.cast(segments_after if REVERSE else segment, gl.int64)
    route = chunk_number(sequence, start, C, boundaries, length), start, head, tokens, gl.cdiv(tokens, C).to(gl.int32)

    stages = (
        memory.new_ring(STAGES, 1, BV // C), memory.new_tiles(writes_in, STAGES * KEY_BLOCKS * (1 + READS)),
        memory.new_tiles(x_in, STAGES * (BV // C + READS)), memory.new_vectors(STAGES * KEY_BLOCKS, BK),
    )  # fmt: skip
    work = stages, route, column, (own, own_summary, earlier, is_last)
    ends = initial_in, final_out, summaries, summary_decay
    sources = reads_in, writes_in, scores_in, x_in, decay_in
    if BV == C:
        gl.warp_specialize(
            [
                (_carry, (work, out, states_out, ends, 0, H, K, V, REVERSE, SUMMARISE)),
                (_fetch, (work, sources, H, K, REVERSE, READS)),
            ], [1], [40],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_carry, (work, out, states_out, ends, 0, H, K, V, REVERSE, SUMMARISE)),
                (_carry, (work, out, states_out, ends, 1, H, K, V, REVERSE, SUMMARISE)),
                (_fetch, (work, sources, H, K, REVERSE, READS)),
            ], [4, 1], [232, 40],
        )  # fmt: skip


@gluon.jit
def _fetch(
    work: gl.tuple, sources: gl.tuple, H: gl.constexpr, K: gl.constexpr, REVERSE: gl.constexpr, READS: gl.constexpr
) -> None:
    stages, route, column, _ = work
    ring, keys, squares, decays = stages
    reads_in, writes_in, scores_in, x_in, decay_in = sources
    BK: gl.constexpr = decays.shape[1]
    KEY_BLOCKS: gl.constexpr = (K + BK - 1) // BK
    SQUARES: gl.constexpr = squares.shape[0] // ring[0].shape[0]
    for step in range(route[4]):
        cell, place = visit(step, route, H, REVERSE)
        slot, filled = memory.claim(ring, step)
        for block in gl.static_range(KEY_BLOCKS):
            memory.fetch_vector(
                decay_in + cell * K + block * BK, decays.index(KEY_BLOCKS * slot + block), K - block * BK
            )
        memory.expect(filled, 2 * C * (KEY_BLOCKS * (1 + READS) * BK + SQUARES * C))
        for part in gl.static_range(SQUARES - READS):
            memory.fetch(x_in, place, column + part * C, squares, SQUARES * slot + part, filled)
        for block in gl.static_range(KEY_BLOCKS):
            first = (KEY_BLOCKS * slot + block) * (1 + READS)
            memory.fetch(writes_in, in_prepared(cell), block * BK, keys, first, filled)
            if READS:
                memory.fetch(reads_in, in_prepared(cell), block * BK, keys, first + 1, filled)
        if READS:
            memory.fetch(scores_in, in_prepared(cell), 0, squares, SQUARES * slot + SQUARES - 1, filled)


@gluon.jit
def _carry(
    work: gl.tuple, out: gl.tensor, states_out: gl.tensor, ends: gl.tuple, PART: gl.constexpr, H: gl.constexpr,
    K: gl.constexpr, V: gl.constexpr, REVERSE: gl.constexpr, SUMMARISE: gl.constexpr,
) -> None:  # fmt: skip
    stages, route, column, whose = work
    initial_in, final_out, summaries, summary_decay = ends
    ring, keys, squares, decays = stages
    own, own_summary, earlier, is_last = whose
    BK: gl.constexpr = decays.shape[1]
    KEY_BLOCKS: gl.constexpr = (K + BK - 1) // BK
    SQUARES: gl.constexpr = squares.shape[0] // ring[0].shape[0]
    READS: gl.constexpr = out is not None
    column += PART * C
    state: gl.tuple = ()
    for block in gl.static_range(KEY_BLOCKS):
        part = registers.zeros(BK)
        channels, places, inside = registers.in_state(part, column, block * BK, K, V)
        if initial_in is not None:
            part = gl.load(initial_in + own * K * V + places, inside, 0.0)
        if summaries is not None and not SUMMARISE:
            for distance in range(earlier, 0, -1):
                other = own_summary + (distance if REVERSE else -distance) * H
                part *= gl.load(summary_decay + other * K + channels, channels < K, 0.0)
                part += gl.load(summaries + other * K * V + places, inside, 0.0)
        state += (part,)
    if READS:
        results = memory.new_tiles(out, 1)
    if states_out is not None:
        states = memory.new_tiles(states_out, 1)
    total_decay = (gl.full([BK], 1.0, gl.float32, registers.SPREAD),) * KEY_BLOCKS

    for step in tl.range(route[4], disable_licm=True):
        cell, place = visit(step, route, H, REVERSE)
        slot = memory.receive(ring, step)
        x = transposed(tile_at(squares, SQUARES * slot + PART))
        if READS:
            scores = tile_at(squares, SQUARES * slot + SQUARES - 1)
            result = multiply(x, scores if REVERSE else transposed(scores))
        following: gl.tuple = ()
        totals: gl.tuple = ()
        for block in gl.static_range(KEY_BLOCKS):
            first, decay = (KEY_BLOCKS * slot + block) * (1 + READS), decays.index(KEY_BLOCKS * slot + block)
            rounded = operand(state[block], C)
            if READS:
                result = multiply(rounded, transposed(tile_at(keys, first + 1)), result)
            part = state[block] * registers.by_column(decay, state[block])
            following += (multiply(x, tile_at(keys, first), part),)
            if states_out is not None:
                memory.wait_until_sent()
                memory.share(tile_at(states, 0), rounded)
                memory.send(states_out, in_states(cell, column, C, 1, V), block * BK, states, 0)
            if READS:
                result, _ = finish(1, (result, rounded))
            totals += (total_decay[block] * decay.load(registers.SPREAD) if SUMMARISE else total_decay[block],)
        if READS:
            memory.wait_until_sent(states_out is not None)
            memory.share(transposed(tile_at(results, 0)), result)
            memory.send(out, place, column, results, 0)
        state, total_decay = finish(0, following) if KEY_BLOCKS > 1 else (finish(0, following),), totals
        memory.release(ring, step)

    for block in gl.static_range(KEY_BLOCKS):
        _, places, inside = registers.in_state(state[block], column, block * BK, K, V)
        if SUMMARISE:
            gl.store(summaries + own_summary * K * V + places, state[block], inside)
            spread = block * BK + gl.arange(0, BK, registers.SPREAD)
            gl.store(summary_decay + own_summary * K + spread, total_decay[block], (spread < K) & (column == 0))
        elif final_out is not None and is_last:
            gl.store(final_out + own * K * V + places, state[block], inside)
    memory.wait_until_sent()
    if READS:
        results._keep_alive()
    if states_out is not None:
        states._keep_alive()
