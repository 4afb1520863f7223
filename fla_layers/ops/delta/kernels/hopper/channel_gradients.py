"""Both kernels of `channel_gradients.py` in one. A program stays on its multiprocessor, and takes tile after tile.

Tiles are [64 channels, tokens]. Each has a turn for each 64 values, whose slot holds the errors, d_output, dv, the
state and its gradient. The last turn's slot is then the workspace. A key has one gradient as reader, and one as writer.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import FACTORS, MIN_DIVISOR
from fla_layers.ops.recurrence.access import C, in_states
from fla_layers.ops.recurrence.gluon import decays, memory, registers
from fla_layers.ops.recurrence.gluon.decays import by_channel, exp
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import (
    by_column,
    by_row,
    finish,
    multiply,
    operand,
    settled,
    transposed,
    widened,
)

_ROWS = gl.constexpr((rows.NORM_Q.value, rows.NORM_K.value, rows.BETA.value))


@gluon.jit(do_not_specialize=["jobs", "sequences", "length"])
def hopper_channel_gradients_kernel(
    q_in: gl.tensor, k_in: gl.tensor, errors_in: gl.tensor, d_output_in: gl.tensor, dv_in: gl.tensor,
    states_in: gl.tensor, d_states_in: gl.tensor, dq_out: gl.tensor, dk_out: gl.tensor, dg_out: gl.tensor,
    d_beta_out: gl.tensor, g_in: gl.tensor, factors_in: gl.tensor, boundaries: gl.tensor, scale: gl.tensor,
    jobs: gl.tensor, sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, K: gl.constexpr, V: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    TURNS: gl.constexpr = (V + C - 1) // C
    BLOCKS: gl.constexpr = (K + C - 1) // C
    tiles, keys, gates = memory.new_tiles(errors_in, 10), memory.new_tiles(q_in, 2), memory.new_tiles(g_in, 1)
    vectors, ring, arrived = memory.new_vectors(3), memory.new_ring(2), memory.new_ring(1)
    q, k, g, norm_k, beta = tile_at(keys, 0), tile_at(keys, 1), tile_at(gates, 0), vectors.index(1), vectors.index(2)
    sources, tokens = (errors_in, d_output_in, dv_in, states_in, d_states_in), (boundaries, sequences, length)
    count = memory.count_turns(jobs, TURNS)
    for turn in range(2):
        _fetch(sources, tokens, ring, tiles, turn, count, H, K, V)
    for job in tl.range(count // TURNS, disable_licm=True):
        cell, column, place = decays.locate_tile(job, tokens, H, K)
        _, filled = memory.refill(arrived, job, 8 * C * C)
        memory.fetch(q_in, (place[0], place[1] // GROUP, place[2]), column, keys, 0, filled)
        memory.fetch(k_in, (place[0], place[1] // GROUP, place[2]), column, keys, 1, filled)
        memory.fetch(g_in, place, column, gates, 0, filled)
        for row in gl.static_range(3):
            at = factors_in + (cell.to(gl.int64) * FACTORS + _ROWS[row]) * C
            vectors.index(row).store(gl.load(at + gl.arange(0, C, registers.SPREAD)) * (1.0 if row else scale))

        last, totals = (job + 1) * TURNS - 1, (registers.zeros(C),) * 6
        for turn in tl.range(job * TURNS, last + 1, disable_licm=True):
            first = 5 * memory.receive(ring, turn)
            errors = transposed(tile_at(tiles, first))
            d_output, dv = tile_at(tiles, first + 1), tile_at(tiles, first + 2)
            state, d_state = transposed(tile_at(tiles, first + 3)), tile_at(tiles, first + 4)
            started: gl.tuple = (multiply(state, transposed(d_output), totals[0]),)
            started += (multiply(state, transposed(dv), totals[1]),)
            started += multiply(transposed(d_state), errors, totals[2]), multiply(state, d_state, totals[3])
            started += multiply(d_output, errors, totals[4]), multiply(dv, errors, totals[5])
            totals = finish(0, started)
            if turn < last:
                _fetch(sources, tokens, ring, tiles, turn + 2, count, H, K, V)

        first = 5 * (last % 2)
        d_scores, d_overlaps, scratch = tile_at(tiles, first), tile_at(tiles, first + 1), tile_at(tiles, first + 2)
        through, quotient = settled(registers.diagonal_of(totals[3])), settled(registers.diagonal_of(totals[5]))
        memory.sync()
        of_writers = by_column(norm_k, totals[4])
        d_scores.store(registers.causal(totals[4] * by_row(vectors.index(0), totals[4]) * of_writers))
        d_overlaps.store(registers.causal(totals[5] * -by_row(norm_k, totals[5]) * of_writers, STRICT=True))
        earlier, rounded_gates = decays.as_earlier(tile_at(tiles, first + 3)), tile_at(tiles, first + 4)
        of_states = totals[0] * by_column(vectors.index(0), totals[0]), totals[1] * -of_writers, totals[2] * of_writers

        memory.receive(arrived, job)
        transposed(rounded_gates).store(by_channel(g).to(gl.bfloat16))
        sums, total = decays.gate_sums(g, earlier)
        transposed(g).store(sums)
        operands = q, k, g, beta, d_scores, d_overlaps
        if decays.is_mild(total, place[2]):
            dq, dk, d_writers, first_dg, steps = _mild(operands, total, of_states)
        else:
            dq, dk, d_writers, first_dg, steps = _steep(operands, total, of_states, scratch, place[2])

        memory.sync()
        memory.share(scratch, d_writers)
        paths = registers.diagonal_of(finish(0, (multiply(k, scratch),)))
        token, betas = gl.arange(0, C, paths.type.layout), beta.load(paths.type.layout)
        quotient = gl.where(column == 0, quotient, 0.0) / gl.maximum(betas, MIN_DIVISOR)
        own = ((place[0] + token) * H + place[1]) * BLOCKS + column // C
        gl.store(d_beta_out + own, gl.where(betas >= MIN_DIVISOR, quotient, paths), token < place[2])
        memory.sync()
        transposed(q).store(dq)
        transposed(k).store((dk + d_writers * by_column(beta, dk)).to(gl.bfloat16))
        dg = decays.plus_sums_before(first_dg + through[:, None] * exp(total), steps, earlier)
        # The steps cancel at a cliff, but not to the last bit.
        memory.share(transposed(g), gl.where(by_channel(rounded_gates) <= decays.FLOOR, 0.0, dg))
        memory.send(dq_out, place, column, keys, 0)
        memory.send(dk_out, place, column, keys, 1)
        memory.send(dg_out, place, column, gates, 0)
        _fetch(sources, tokens, ring, tiles, last + 2, count, H, K, V)
        memory.wait_until_sent()


@gluon.jit
def _fetch(
    sources: gl.tuple, tokens: gl.tuple, ring: gl.tuple, tiles: gl.shared_memory_descriptor, turn: gl.tensor,
    count: gl.tensor, H: gl.constexpr, K: gl.constexpr, V: gl.constexpr,
) -> None:  # fmt: skip
    TURNS: gl.constexpr = (V + C - 1) // C
    if turn < count:
        cell, column, place = decays.locate_tile(turn // TURNS, tokens, H, K)
        value = turn % TURNS * C
        slot, filled = memory.refill(ring, turn, 10 * C * C)
        for part in gl.static_range(3):
            memory.fetch(sources[part], place, value, tiles, 5 * slot + part, filled)
        for part in gl.static_range(3, 5):
            memory.fetch(sources[part], in_states(cell, value, C, 1, V), column, tiles, 5 * slot + part, filled)


@gluon.jit
def _mild(operands: gl.tuple, total: gl.tensor, of_states: gl.tuple) -> gl.tuple:
    """Returns dq, the readers' dk, the writers' without beta, and the first token's dg and its steps as in GLA."""
    q, k, sums, beta, d_scores, d_overlaps = operands
    centred, half_decay = by_channel(sums) - total * 0.5, exp(total * 0.5)
    queries, readers = operand(by_channel(q) * exp(centred), C), operand(by_channel(k) * exp(centred), C)
    writers = operand(by_channel(k) * exp(-centred) * by_column(beta, centred), C)
    dq, dk, d_writers = of_states[0] * half_decay, of_states[1] * half_decay, of_states[2] * half_decay
    first_dg = settled(gl.sum(widened(queries) * dq + widened(readers) * dk, 1)[:, None])
    dq, dk = multiply(writers, transposed(d_scores), dq), multiply(writers, transposed(d_overlaps), dk)
    d_writers = multiply(queries, d_scores, multiply(readers, d_overlaps, d_writers))
    dq, dk, d_writers, queries, readers, writers = finish(0, (dq, dk, d_writers, queries, readers, writers))
    steps = settled(widened(writers) * d_writers - widened(queries) * dq - widened(readers) * dk)
    memory.sync()  # so that the factors are made again, which is quicker than spilling them
    centred = by_channel(sums) - total * 0.5
    return (dq * exp(centred)).to(gl.bfloat16), dk * exp(centred), d_writers * exp(-centred), first_dg, steps


@gluon.jit
def _steep(
    operands: gl.tuple, total: gl.tensor, of_states: gl.tuple, scratch: gl.shared_memory_descriptor, count: gl.tensor
) -> gl.tuple:
    q, k, sums, beta, d_scores, d_overlaps = operands
    from_start, to_end = exp(by_channel(sums)), exp(total - by_channel(sums))
    dq, dk, d_writers = of_states[0] * from_start, of_states[1] * from_start, of_states[2] * to_end
    reads = by_channel(q) * dq + by_channel(k) * dk
    first_dg = settled(gl.sum(reads, 1)[:, None])
    steps = settled(by_channel(k) * d_writers * by_column(beta, reads) - reads)

    # A token's score with itself crosses no gate, so it stays out of the steps.
    decays.share_level(scratch, d_scores, -1)
    own, d_writers = finish(0, (multiply(transposed(k), scratch), multiply(transposed(q), scratch, d_writers)))
    dq += own * by_column(beta, own)
    decays.mirror(d_scores)
    decays.mirror(d_overlaps)
    for level in gl.static_range(decays.LEVELS):
        if count > 1 << level:  # also keeps the compiler from overlapping levels, for which it lacks registers
            factors = decays.level_factors(by_channel(sums), level)
            dq, d_writers, steps = _add_level((q, k, beta, d_scores, scratch), factors, dq, d_writers, steps, level)
            dk, d_writers, steps = _add_level((k, k, beta, d_overlaps, scratch), factors, dk, d_writers, steps, level)
    return dq.to(gl.bfloat16), dk, d_writers, first_dg, steps


@gluon.jit
def _add_level(
    operands: gl.tuple, factors: gl.tensor, d_readers: gl.tensor, d_writers: gl.tensor, steps: gl.tensor,
    LEVEL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    readers, k, beta, d_pairs, scratch = operands
    decays.share_level(scratch, d_pairs, LEVEL)
    reads = decays.is_query(factors, LEVEL)
    tokens = operand(gl.where(reads, by_channel(readers), by_channel(k) * by_column(beta, factors)) * factors, C)
    d_tokens, tokens = finish(0, (multiply(tokens, scratch), tokens))
    d_readers = gl.where(reads, d_readers + d_tokens * factors, d_readers)
    d_writers = gl.where(reads, d_writers, d_writers + d_tokens * factors)
    return d_readers, d_writers, steps + gl.where(reads, -d_tokens, d_tokens) * widened(tokens)
