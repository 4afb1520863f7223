"""`gradients_kernel`, mild and steep. A program stays on its multiprocessor, and takes tile after tile of 64 channels.

A tile has a turn for each 64 values, whose slot holds v, d_output, the state and its gradient. The slot of its last
turn holds q, k, the gates and d_scores, and then dq, dk and dg.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.recurrence.access import C, in_states
from fla_layers.ops.recurrence.gluon import decays, memory, registers
from fla_layers.ops.recurrence.gluon.decays import by_channel, exp
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import disguised, finish, multiply, operand, settled, transposed, widened


@gluon.jit(do_not_specialize=["jobs", "sequences", "length"])
def hopper_gla_gradients_kernel(
    q_in: gl.tensor, k_in: gl.tensor, v_in: gl.tensor, g_in: gl.tensor, d_output_in: gl.tensor, states_in: gl.tensor,
    d_states_in: gl.tensor, dq_out: gl.tensor, dk_out: gl.tensor, dg_out: gl.tensor, boundaries: gl.tensor,
    scale: gl.tensor, jobs: gl.tensor, sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, K: gl.constexpr,
    V: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    TURNS: gl.constexpr = (V + C - 1) // C + 1
    # The spare tiles are `earlier` and a scratch. A disguised index keeps their addresses out of registers.
    ring, tiles, spare = memory.new_ring(STAGES), memory.new_slots(q_in, STAGES, 4), memory.new_tiles(q_in, 2)
    decays.as_earlier(tile_at(spare, 0))
    sources, targets = (q_in, k_in, g_in, v_in, d_output_in, states_in, d_states_in), (dq_out, dk_out, dg_out)
    rows, count = (boundaries, sequences, length), memory.count_turns(jobs, TURNS)
    for turn in range(STAGES):
        _fetch(sources, rows, ring, tiles, turn, count, H, K, V, GROUP)
    for last in tl.range(TURNS - 1, count, TURNS, disable_licm=True):
        d_queries, d_keys, d_scores, products = (registers.zeros(C),) * 4
        for turn in tl.range(last - TURNS + 1, last, disable_licm=True):
            slot = memory.receive(ring, turn)
            v, d_output = transposed(tile_at(tiles[0], slot)), tile_at(tiles[1], slot)
            state, d_state = transposed(tile_at(tiles[2], slot)), tile_at(tiles[3], slot)
            started: gl.tuple = (
                multiply(state, transposed(d_output), d_queries),
                multiply(transposed(d_state), v, d_keys),
            )
            started += multiply(d_output, v, d_scores), multiply(state, d_state, products)
            d_queries, d_keys, d_scores, products = finish(0, started)
            _fetch(sources, rows, ring, tiles, turn + STAGES, count, H, K, V, GROUP)
        d_decay, d_scores = settled(registers.diagonal_of(products))[:, None], registers.causal(d_scores * scale)

        slot = memory.receive(ring, last)
        q, k, g = tile_at(tiles[0], slot), tile_at(tiles[1], slot), tile_at(tiles[2], slot)
        memory.share(tile_at(tiles[3], slot), d_scores)
        d_prepared = d_queries, d_keys, tile_at(tiles[3], slot), d_decay
        _, column, place = decays.locate_tile(last // TURNS, rows, H, K)
        sums, total = decays.gate_sums(g, tile_at(spare, disguised(0)))
        if decays.is_mild(total, place[2]):
            dq, dk, first_dg, steps = _mild(q, k, sums, total, d_prepared, scale)
        else:
            scratch = tile_at(spare, disguised(1))
            dq, dk, first_dg, steps = _steep(q, k, sums, total, d_prepared, scale, scratch, place[2])

        transposed(q).store(dq)
        transposed(k).store(dk)
        dg = decays.plus_sums_before(first_dg, steps, tile_at(spare, disguised(0)))
        # The steps cancel at a cliff, but not to the last bit.
        memory.share(transposed(g), gl.where(by_channel(g) <= decays.FLOOR, 0.0, dg))
        for part in gl.static_range(3):
            memory.send(targets[part], place, column, tiles[part], slot)
        memory.wait_until_sent()
        _fetch(sources, rows, ring, tiles, last + STAGES, count, H, K, V, GROUP)


@gluon.jit
def _fetch(
    sources: gl.tuple, rows: gl.tuple, ring: gl.tuple, tiles: gl.tuple, turn: gl.tensor,
    count: gl.tensor, H: gl.constexpr, K: gl.constexpr, V: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    TURNS: gl.constexpr = (V + C - 1) // C + 1
    if turn < count:
        cell, column, place = decays.locate_tile(turn // TURNS, rows, H, K)
        value = turn % TURNS * C
        if value < V:
            slot, filled = memory.refill(ring, turn, 8 * C * C)
            for part in gl.static_range(2):
                memory.fetch(sources[3 + part], place, value, tiles[part], slot, filled)
                memory.fetch(sources[5 + part], in_states(cell, value, C, 1, V), column, tiles[2 + part], slot, filled)
        else:
            slot, filled = memory.refill(ring, turn, 6 * C * C)
            for part in gl.static_range(3):
                own = place[0], place[1] // (GROUP if part < 2 else 1), place[2]
                memory.fetch(sources[part], own, column, tiles[part], slot, filled)


@gluon.jit
def _mild(
    q_tile: gl.shared_memory_descriptor, k_tile: gl.shared_memory_descriptor, sums: gl.tensor, total: gl.tensor,
    d_prepared: gl.tuple, scale: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Returns dq, dk, the first token's dg, and the steps from each token's dg to the next's."""
    d_queries, d_keys, d_scores, d_decay = d_prepared
    centred, half_decay = sums - total * 0.5, exp(total * 0.5)
    reads, writes = exp(centred), exp(-centred)
    q, k = operand(by_channel(q_tile) * reads, C), operand(by_channel(k_tile) * writes, C)
    d_queries *= half_decay * scale
    first_dg = d_decay * half_decay * half_decay + gl.sum(widened(q) * d_queries, 1)[:, None]
    d_keys *= half_decay
    dq, dk, q, k = finish(0, (multiply(k, transposed(d_scores), d_queries), multiply(q, d_scores, d_keys), q, k))
    return (dq * reads).to(gl.bfloat16), (dk * writes).to(gl.bfloat16), first_dg, widened(k) * dk - widened(q) * dq


@gluon.jit
def _steep(
    q_tile: gl.shared_memory_descriptor, k_tile: gl.shared_memory_descriptor, sums: gl.tensor, total: gl.tensor,
    d_prepared: gl.tuple, scale: gl.tensor, scratch: gl.shared_memory_descriptor, count: gl.tensor,
) -> gl.tuple:  # fmt: skip
    d_queries, d_keys, d_scores, d_decay = d_prepared
    dq, dk = d_queries * (exp(sums) * scale), d_keys * exp(total - sums)
    reads = by_channel(q_tile) * dq
    first_dg, steps = (
        settled(d_decay * exp(total) + gl.sum(reads, 1)[:, None]),
        settled(by_channel(k_tile) * dk - reads),
    )

    # A token's score with itself crosses no gate, so it stays out of the steps.
    decays.share_level(scratch, d_scores, -1)
    dq, dk = finish(0, (multiply(transposed(k_tile), scratch, dq), multiply(transposed(q_tile), scratch, dk)))
    decays.mirror(d_scores)
    for level in gl.static_range(decays.LEVELS):
        if count > 1 << level:  # also keeps the compiler from overlapping levels, for which it lacks registers
            decays.share_level(scratch, d_scores, level)
            is_query, factors = decays.is_query(sums, level), decays.level_factors(sums, level)
            tokens = operand(gl.where(is_query, by_channel(q_tile), by_channel(k_tile)) * factors, C)
            d_tokens, tokens = finish(0, (multiply(tokens, scratch), tokens))
            dq, dk = gl.where(is_query, dq + d_tokens * factors, dq), gl.where(is_query, dk, dk + d_tokens * factors)
            steps += gl.where(is_query, -d_tokens, d_tokens) * widened(tokens)
    return dq.to(gl.bfloat16), dk.to(gl.bfloat16), first_dg, steps
