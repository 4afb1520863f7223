"""`delta_sweep_kernel` for a delta rule with one tile of keys. One warp fetches, and a warp group holds 64 values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.channel_prepare import QUERIES, READ_KEYS, WRITE_KEYS, in_decayed
from fla_layers.ops.delta.kernels.factors import FACTORS
from fla_layers.ops.delta.kernels.segments import cut_at
from fla_layers.ops.recurrence.access import C, in_prepared, in_states, locate_segment, visit
from fla_layers.ops.recurrence.gluon import memory, registers
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import by_column, by_row, finish, multiply, operand, transposed
from fla_layers.runtime.locate import bisect_chunk, chunk_number

_ROWS = gl.constexpr((rows.READ_Q.value, rows.READ_K.value, rows.WRITE.value, rows.DECAY.value))


@gluon.jit(do_not_specialize=["segment_size", "sequences", "length"])
def hopper_sweep_kernel(
    q_in: gl.tensor, k_in: gl.tensor, scores_in: gl.tensor, solve_in: gl.tensor, x_in: gl.tensor, out: gl.tensor,
    states_out: gl.tensor, final_out: gl.tensor, factors: gl.tensor, decay_in: gl.tensor, initial_in: gl.tensor,
    boundaries: gl.tensor, cut_states: gl.tensor, transitions: gl.tensor, segment_size: gl.tensor,
    sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, K: gl.constexpr, V: gl.constexpr, GROUP: gl.constexpr,
    BV: gl.constexpr, BLOCKS: gl.constexpr, REVERSE: gl.constexpr, SUMMARISE: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    VALUE_BLOCKS: gl.constexpr = (V + BV - 1) // BV
    WIDE: gl.constexpr = BV // C
    READS: gl.constexpr = REVERSE or (out is not None and states_out is None)  # q and the scores
    program = gl.program_id(0)
    block, head = program % BLOCKS, program // BLOCKS % H
    sequence, segment, start, remaining = locate_segment(
        program // (BLOCKS * H), segment_size, boundaries, sequences, length, bisect_chunk
    )
    is_values, own = block < VALUE_BLOCKS, (sequence * H + head) * K * V
    column = gl.where(is_values, block, block - VALUE_BLOCKS) * BV
    tokens, is_first, is_last, entry, exit = remaining, is_values, is_values, own, own
    if segment_size is not None:
        tokens = gl.minimum(remaining, segment_size)
        is_first, is_last = segment == 0, remaining == tokens
        entry, exit = cut_at(start, segment_size, head, H), cut_at(start + tokens, segment_size, head, H)
        if REVERSE:
            is_first, is_last, entry, exit = is_last, is_first, exit, entry
        if ((remaining == 0) & (segment > 0)) | (SUMMARISE & (is_last | (is_first & ~is_values))):
            return
    route = chunk_number(sequence, start, C, boundaries, length), start, head, tokens, gl.cdiv(tokens, C).to(gl.int32)

    stages = (
        memory.new_ring(STAGES, 1, WIDE), memory.new_tiles(k_in, STAGES * (1 + READS + (decay_in is not None))),
        memory.new_tiles(x_in, STAGES * (1 + READS + WIDE)), memory.new_vectors(STAGES * 4),
        memory.new_vectors(STAGES, k_in.block_shape[4]),
    )  # fmt: skip
    ends = own, entry, exit, is_first, is_last, is_values
    sources = q_in, k_in, scores_in, solve_in, x_in, factors
    tensors = out, states_out, initial_in, final_out, cut_states, transitions
    if WIDE == 1:
        gl.warp_specialize(
            [
                (_carry, (stages, route, ends, tensors, column, 0, H, K, V, REVERSE, SUMMARISE, READS)),
                (_fetch, (stages, route, sources, decay_in, column, is_values, H, K, GROUP, REVERSE, READS)),
            ], [1], [40],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_carry, (stages, route, ends, tensors, column, 0, H, K, V, REVERSE, SUMMARISE, READS)),
                (_carry, (stages, route, ends, tensors, column + C, 1, H, K, V, REVERSE, SUMMARISE, READS)),
                (_fetch, (stages, route, sources, decay_in, column, is_values, H, K, GROUP, REVERSE, READS)),
            ], [4, 1], [232, 40],
        )  # fmt: skip


@gluon.jit
def _fetch(
    stages: gl.tuple, route: gl.tuple, sources: gl.tuple, decay_in: gl.tensor, column: gl.tensor, is_values: gl.tensor,
    H: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr, REVERSE: gl.constexpr, READS: gl.constexpr,
) -> None:  # fmt: skip
    ring, keys, squares, vectors, decays = stages
    q_in, k_in, scores_in, solve_in, x_in, factors = sources
    KEYS: gl.constexpr = keys.shape[0] // ring[0].shape[0]
    SQUARES: gl.constexpr = squares.shape[0] // ring[0].shape[0]
    for step in range(route[4]):
        cell, place = visit(step, route, H, REVERSE)
        of_keys, of_x = (place[0], place[1] // GROUP, place[2]), (place[0], place[1], gl.where(is_values, place[2], 0))
        slot, filled = memory.claim(ring, step)
        for index in gl.static_range(4):
            memory.fetch_vector(factors + (cell * FACTORS + _ROWS[index]) * C, vectors.index(4 * slot + index))
        if decay_in is not None:
            memory.fetch_vector(decay_in + cell * K, decays.index(slot), K)
        memory.expect(filled, 2 * C * (KEYS * keys.shape[5] + SQUARES * C))
        memory.fetch(k_in, of_keys if decay_in is None else in_decayed(cell, READ_KEYS), 0, keys, KEYS * slot, filled)
        if decay_in is not None:
            memory.fetch(k_in, in_decayed(cell, WRITE_KEYS), 0, keys, KEYS * slot + KEYS - 1, filled)
        memory.fetch(solve_in, in_prepared(cell), 0, squares, SQUARES * slot, filled)
        if READS:
            memory.fetch(
                q_in, of_keys if decay_in is None else in_decayed(cell, QUERIES), 0, keys, KEYS * slot + 1, filled
            )
            memory.fetch(scores_in, in_prepared(cell), 0, squares, SQUARES * slot + 1, filled)
        for part in gl.static_range(SQUARES - 1 - READS):
            memory.fetch(x_in, of_x, column + part * C, squares, SQUARES * slot + 1 + READS + part, filled)


@gluon.jit
def _carry(
    stages: gl.tuple, route: gl.tuple, ends: gl.tuple, tensors: gl.tuple, column: gl.tensor, PART: gl.constexpr,
    H: gl.constexpr, K: gl.constexpr, V: gl.constexpr, REVERSE: gl.constexpr, SUMMARISE: gl.constexpr,
    READS: gl.constexpr,
) -> None:  # fmt: skip
    ring, keys, squares, vectors, decays = stages
    own, entry, exit, is_first, is_last, is_values = ends
    out, states_out, initial_in, final_out, cut_states, transitions = tensors
    KEYS: gl.constexpr = keys.shape[0] // ring[0].shape[0]
    SQUARES: gl.constexpr = squares.shape[0] // ring[0].shape[0]
    BK: gl.constexpr = keys.shape[5]
    PER_CHANNEL: gl.constexpr = KEYS > 1 + READS
    state = registers.zeros(BK)
    values, channels = registers.indices(state)
    values += column
    places, inside = channels * V + values, (values < V) & (channels < K)
    if initial_in is not None and is_first:
        state = gl.load(initial_in + own + places, inside, 0.0)
    if SUMMARISE:
        state = gl.where(is_values, state, (values == channels).to(gl.float32))
    elif cut_states is not None and not is_first:
        state = gl.load(cut_states + entry * K * V + places, inside, 0.0)
    if out is not None:
        results = memory.new_tiles(out, 1)
    if states_out is not None:
        states = memory.new_tiles(states_out, 1)

    for step in range(route[4]):
        cell, place = visit(step, route, H, REVERSE)
        rounded = operand(state, C)
        slot = memory.receive(ring, step)
        readers, solve = tile_at(keys, KEYS * slot), tile_at(squares, SQUARES * slot)
        writers = tile_at(keys, KEYS * slot + KEYS - 1) if PER_CHANNEL else readers
        shared_x = transposed(tile_at(squares, SQUARES * slot + 1 + READS + PART))
        read_k, write = vectors.index(4 * slot + 1), vectors.index(4 * slot + 2)
        recalled = multiply(rounded, transposed(writers if REVERSE else readers))
        if READS:
            q, scores = tile_at(keys, KEYS * slot + 1), tile_at(squares, SQUARES * slot + 1)
            read_q = vectors.index(4 * slot)
            result = multiply(shared_x, scores) if REVERSE else multiply(rounded, transposed(q))
        if out is not None:
            memory.wait_until_sent()
        if states_out is not None:
            tile_at(states, 0).store(rounded)
        x = shared_x.load(registers.accumulator(C)).to(gl.float32)
        state *= by_column(decays.index(slot), state) if PER_CHANNEL else by_row(vectors.index(4 * slot + 3), state)

        if REVERSE:
            state = multiply(operand(x * by_column(read_q, x), BK), q, state)
            recalled, _ = finish(2, (recalled, rounded))
            recalled = operand(recalled * by_column(write, x), C)
            result, _ = finish(0, (multiply(recalled, solve, result), recalled))
            written = operand(result * -by_column(read_k, x), BK)
        else:
            recalled = finish(1 if READS else 0, (recalled,))
            residuals = operand(x - recalled * by_column(read_k, x), C)
            errors = multiply(residuals, transposed(solve))
            if READS:
                result, _ = finish(1, (result, rounded))
                result = multiply(residuals, transposed(scores), result * by_column(read_q, x))
            errors = finish(1 if READS else 0, (errors,))
            written = operand(errors * by_column(write, x), BK)
            if not READS:
                result = errors
        state = multiply(written, readers if REVERSE else writers, state)
        if READS and not REVERSE:
            result, _ = finish(1, (result, residuals))
        if out is not None:
            memory.share(transposed(tile_at(results, 0)), result)
            memory.send(out, place, column, results, 0)
        if states_out is not None:
            memory.send(states_out, in_states(cell, column, C, 1, V), 0, states, 0)
        state, _ = finish(0, (state, written))
        memory.release(ring, step)

    if SUMMARISE:  # by masks, since Triton 3.6 fails on a store in a branch that proves dead
        gl.store(cut_states + exit * K * V + places, state, inside & is_values)
        in_transition = (values < K) & (channels < K) & ~is_values
        gl.store(transitions + exit * K * K + (channels * K + values), state, in_transition)
    elif final_out is not None and is_last:
        gl.store(final_out + own + places, state, inside)
    if out is not None:
        memory.wait_until_sent()
        results._keep_alive()
    if states_out is not None:
        states._keep_alive()
