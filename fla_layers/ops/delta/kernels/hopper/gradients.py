"""`head_gradients_kernel` for unit keys of one tile. A program stays on its multiprocessor, and takes cell after cell.

One warp group makes dq and all that depends on pairs of tokens, and another makes dk. Between them they hold all sums
over the values at once, so the next cell's values arrive while they finish this one. A job is SHARED cells in a row
that have the same q and k, whose dq and dk are added up here.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.delta.kernels import factors as rows
from fla_layers.ops.delta.kernels.factors import FACTORS, FLOOR, MIN_DIVISOR, in_base_2
from fla_layers.ops.recurrence.access import C, in_states, locate_cell
from fla_layers.ops.recurrence.gluon import memory, registers
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import ONE_WARP, by_column, by_row, finish, multiply, transposed
from fla_layers.runtime.locate import bisect_chunk

# The sums for each token that the warp groups hand to `_store`.
READS, CROSSING, COLUMN, QUOTIENT, WRITES, RECALLS, THROUGH = map(gl.constexpr, range(7))


@gluon.jit(do_not_specialize=["jobs", "sequences", "length"])
def hopper_gradients_kernel(
    q_in: gl.tensor, k_in: gl.tensor, errors_in: gl.tensor, d_output_in: gl.tensor, dv_in: gl.tensor,
    states_in: gl.tensor, d_states_in: gl.tensor, dq_out: gl.tensor, dk_out: gl.tensor, dg_out: gl.tensor,
    d_beta_out: gl.tensor, g_in: gl.tensor, factors_in: gl.tensor, boundaries: gl.tensor, scale: gl.tensor,
    jobs: gl.tensor, sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, V: gl.constexpr, GROUP: gl.constexpr,
    SHARED: gl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: gl.constexpr = (V + C - 1) // C
    values = memory.new_ring(2, 1, 2), memory.new_tiles(errors_in, 6), memory.new_tiles(states_in, 4)
    keys = memory.new_ring(1, 1, 2), memory.new_tiles(q_in, 2)
    factors = memory.new_ring(2, 1, 2), memory.new_vectors(2 * FACTORS)
    pairs = memory.new_ring(1, 1, 1), memory.new_square(gl.bfloat16), memory.new_square(gl.bfloat16)
    results = memory.new_ring(1, 2, 1), memory.new_tiles(dq_out, 2), memory.new_vectors(THROUGH + 1)
    count = memory.count_turns(jobs, SHARED)
    sources = q_in, k_in, errors_in, d_output_in, dv_in, states_in, d_states_in, factors_in
    targets = dq_out, dk_out, dg_out, d_beta_out
    gl.warp_specialize(
        [
            (_queries, (values, keys, factors, pairs, results, count, scale, BLOCKS, SHARED)),
            (_keys, (values, keys, factors, pairs, results, count, BLOCKS, SHARED)),
            (_fetch, (sources, values, keys, factors, count, boundaries, sequences, length, H, V, GROUP, SHARED)),
            (_store, (targets, g_in, factors_in, results, count, boundaries, sequences, length, H, SHARED)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )


@gluon.jit
def _fetch(
    sources: gl.tuple, values: gl.tuple, keys: gl.tuple, factors: gl.tuple, count: gl.tensor, boundaries: gl.tensor,
    sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, V: gl.constexpr, GROUP: gl.constexpr,
    SHARED: gl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: gl.constexpr = (V + C - 1) // C
    BK: gl.constexpr = keys[1].shape[5]
    for turn in tl.range(count, disable_licm=True):
        cell = memory.cell_at(turn, SHARED)
        place = locate_cell(cell, boundaries, sequences, length, H, bisect_chunk)
        for block in range(BLOCKS):
            slot, filled = memory.claim(values[0], turn * BLOCKS + block)
            memory.expect(filled, 2 * C * (3 * C + 2 * BK))
            for part in gl.static_range(3):
                memory.fetch(sources[2 + part], place, block * C, values[1], 3 * slot + part, filled)
            for part in gl.static_range(2):
                of_state = in_states(cell, block * C, C, 1, V)
                memory.fetch(sources[5 + part], of_state, 0, values[2], 2 * slot + part, filled)
        slot, filled = memory.claim(factors[0], turn)
        for row in gl.static_range(FACTORS):
            memory.fetch_vector(sources[7] + (cell * FACTORS + row) * C, factors[1].index(slot * FACTORS + row))
        memory.expect(filled, 0)
        if turn % SHARED == 0:
            _, filled = memory.claim(keys[0], turn // SHARED)
            memory.expect(filled, 4 * C * BK)
            for part in gl.static_range(2):
                memory.fetch(sources[part], (place[0], place[1] // GROUP, place[2]), 0, keys[1], part, filled)


@gluon.jit
def _values(values: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The errors, d_output and dv as [C, 64], and the state and its gradient as [64, BK]."""
    slot = memory.receive(values[0], turn)
    tokens = tile_at(values[1], 3 * slot), tile_at(values[1], 3 * slot + 1), tile_at(values[1], 3 * slot + 2)
    return tokens + (tile_at(values[2], 2 * slot), tile_at(values[2], 2 * slot + 1))  # noqa: RUF005


@gluon.jit
def _queries(
    values: gl.tuple, keys: gl.tuple, factors: gl.tuple, pairs: gl.tuple, results: gl.tuple, count: gl.tensor,
    scale: gl.tensor, BLOCKS: gl.constexpr, SHARED: gl.constexpr,
) -> None:  # fmt: skip
    q, k, numbers, sums = tile_at(keys[1], 0), tile_at(keys[1], 1), factors[1], results[2]
    upper, shared_paths = memory.new_square(gl.bfloat16), memory.new_square(gl.bfloat16)
    i, j = registers.indices(registers.zeros(C))
    memory.share(upper, gl.where(j >= i, 1.0, 0.0))
    for turn in tl.range(count, disable_licm=True):
        totals: gl.tuple = None, None, None
        for block in gl.static_range(BLOCKS):
            errors, d_output, dv, state, _ = _values(values, turn * BLOCKS + block)
            d_scores = multiply(d_output, transposed(errors), totals[0])
            d_overlaps = multiply(dv, transposed(errors), totals[1])
            dq = multiply(d_output, state, totals[2])
            totals = finish(0, (d_scores, d_overlaps, dq))
            memory.release(values[0], turn * BLOCKS + block)

        d_scores, d_overlaps, dq = totals
        first, quotient = memory.receive(factors[0], turn) * FACTORS, registers.diagonal_of(d_overlaps)
        high, norm_k = numbers.index(first + rows.HIGH), numbers.index(first + rows.NORM_K)
        norm_q, beta = numbers.index(first + rows.NORM_Q), numbers.index(first + rows.BETA)
        decays = gl.exp2(gl.where(j <= i, by_row(high, d_scores) - by_column(high, d_scores), float("-inf")))
        decays *= by_column(norm_k, decays)
        d_scores *= decays * (by_row(norm_q, decays) * scale)
        d_overlaps = gl.where(j < i, d_overlaps * decays * -by_row(norm_k, decays), 0.0)
        memory.claim(pairs[0], turn)
        betas = by_column(beta, decays)
        pairs[1].store((d_scores * betas).to(gl.bfloat16))
        pairs[2].store((d_overlaps * betas).to(gl.bfloat16))
        memory.publish(pairs[0], turn)

        memory.receive(keys[0], turn // SHARED)
        paths = d_scores * finish(0, (multiply(q, transposed(k)),))
        paths += d_overlaps * finish(0, (multiply(k, transposed(k)),))
        memory.share(shared_paths, paths)
        paths = multiply(upper, shared_paths)  # each row plus all below it
        queries = q.load(dq.type.layout)
        dq *= by_row(numbers.index(first + rows.READ_Q), dq)
        reads = gl.sum(dq * queries, 1)
        paths = finish(0, (paths,))
        dq = multiply(pairs[1], k, dq)
        crossing = gl.sum(gl.where(j < i, paths * by_column(beta, paths), 0.0), 1)
        column = registers.diagonal_of(paths)
        dq = finish(0, (dq,))
        if turn % SHARED == SHARED - 1:
            memory.release(keys[0], turn // SHARED)

        _leave(dq, queries, norm_q, results, 0, turn, SHARED)
        sums.index(READS).store(reads)
        sums.index(CROSSING).store(crossing)
        sums.index(COLUMN).store(column)
        sums.index(QUOTIENT).store(quotient)
        memory.publish(results[0], turn)
        memory.release(factors[0], turn)


@gluon.jit
def _keys(
    values: gl.tuple, keys: gl.tuple, factors: gl.tuple, pairs: gl.tuple, results: gl.tuple, count: gl.tensor,
    BLOCKS: gl.constexpr, SHARED: gl.constexpr,
) -> None:  # fmt: skip
    q, k, numbers, sums = tile_at(keys[1], 0), tile_at(keys[1], 1), factors[1], results[2]
    for turn in tl.range(count, disable_licm=True):
        totals: gl.tuple = None, None, None
        for block in gl.static_range(BLOCKS):
            errors, _, dv, state, d_state = _values(values, turn * BLOCKS + block)
            dk = multiply(errors, d_state, totals[0])
            d_reader = multiply(dv, state, totals[1])
            products = multiply(state, transposed(d_state), totals[2])
            totals = finish(0, (dk, d_reader, products))
            memory.release(values[0], turn * BLOCKS + block)

        dk, d_reader, products = totals
        through, first = registers.diagonal_of(products), memory.receive(factors[0], turn) * FACTORS
        memory.receive(keys[0], turn // SHARED)
        own = k.load(dk.type.layout)
        writes, recalls = gl.sum(dk * own, 1), gl.sum(d_reader * own, 1)
        dk *= by_row(numbers.index(first + rows.WRITE), dk)
        dk -= d_reader * by_row(numbers.index(first + rows.READ_K), dk)

        memory.receive(pairs[0], turn)
        dk = multiply(transposed(pairs[2]), k, multiply(pairs[2], k, multiply(transposed(pairs[1]), q, dk)))
        dk = finish(0, (dk,))
        memory.release(pairs[0], turn)
        if turn % SHARED == SHARED - 1:
            memory.release(keys[0], turn // SHARED)

        _leave(dk, own, numbers.index(first + rows.NORM_K), results, 1, turn, SHARED)
        sums.index(WRITES).store(writes)
        sums.index(RECALLS).store(recalls)
        sums.index(THROUGH).store(through)
        memory.publish(results[0], turn)
        memory.release(factors[0], turn)


@gluon.jit
def _leave(
    dx: gl.tensor, x: gl.tensor, inverse_norms: gl.shared_memory_descriptor, results: gl.tuple, PART: gl.constexpr,
    turn: gl.tensor, SHARED: gl.constexpr,
) -> None:  # fmt: skip
    """Takes dq or dk back through the norm, and adds it to the job's."""
    inverse, total = by_row(inverse_norms, dx), tile_at(results[1], PART)
    dx -= x * (gl.sum(dx * x, 1)[:, None] * inverse * inverse)
    memory.claim(results[0], turn)
    if turn % SHARED > 0:
        dx += total.load(dx.type.layout)
    total.store(dx.to(gl.bfloat16))


@gluon.jit
def _store(
    targets: gl.tuple, g_in: gl.tensor, factors_in: gl.tensor, results: gl.tuple, count: gl.tensor,
    boundaries: gl.tensor, sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, SHARED: gl.constexpr,
) -> None:  # fmt: skip
    """Sends dq and dk, and makes dg and d_beta from the sums."""
    token, sums = gl.arange(0, C, ONE_WARP), results[2]
    for turn in tl.range(count, disable_licm=True):
        cell = memory.cell_at(turn, SHARED)
        start, head, tokens = locate_cell(cell, boundaries, sequences, length, H, bisect_chunk)
        own, inside, numbers = (start + token) * H + head, token < tokens, factors_in + cell * FACTORS * C + token
        is_cliff = in_base_2(gl.load(g_in + own, inside, 0.0)) <= FLOOR
        beta, decay = gl.load(numbers + rows.BETA * C), gl.load(numbers + rows.DECAY * C)
        to_end, read_k = gl.load(numbers + rows.TO_END * C), gl.load(numbers + rows.READ_K * C)

        memory.receive(results[0], turn)
        if turn % SHARED == SHARED - 1:
            for part in gl.static_range(2):
                memory.send(targets[part], (start, head // SHARED, tokens), 0, results[1], part)
        writes = sums.index(WRITES).load(ONE_WARP) * to_end
        quotient = sums.index(QUOTIENT).load(ONE_WARP) / gl.maximum(beta, MIN_DIVISOR)
        d_beta = gl.where(beta >= MIN_DIVISOR, quotient, sums.index(COLUMN).load(ONE_WARP) + writes)
        gl.store(targets[3] + own, d_beta, inside)

        writes = gl.where(token < tokens - 1, beta * writes, 0.0)
        steps = sums.index(READS).load(ONE_WARP) - sums.index(RECALLS).load(ONE_WARP) * read_k - writes
        dg = gl.associative_scan(steps, 0, registers.add, reverse=True) + gl.sum(writes, 0)
        dg += decay * gl.sum(sums.index(THROUGH).load(ONE_WARP), 0)
        gl.store(targets[2] + own, gl.where(is_cliff, 0.0, dg + sums.index(CROSSING).load(ONE_WARP)), inside)
        memory.wait_until_sent()
        memory.release(results[0], turn)
