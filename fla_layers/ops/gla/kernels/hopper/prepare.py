"""`prepare_kernel`, mild and steep. A program stays on its multiprocessor, and takes cell after cell.

A turn is 64 channels. Its slot holds q, k, the gates and a spare tile, and then what is made of them.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.recurrence.access import C, in_prepared, locate_cell
from fla_layers.ops.recurrence.gluon import decays, memory, registers
from fla_layers.ops.recurrence.gluon.decays import by_channel, exp
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import finish, multiply, transposed, widened
from fla_layers.runtime.locate import bisect_chunk


@gluon.jit(do_not_specialize=["jobs", "sequences", "length"])
def hopper_gla_prepare_kernel(
    q_in: gl.tensor, k_in: gl.tensor, g_in: gl.tensor, queries_out: gl.tensor, keys_out: gl.tensor,
    scores_out: gl.tensor, decay_out: gl.tensor, boundaries: gl.tensor, scale: gl.tensor, jobs: gl.tensor,
    sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: gl.constexpr = (K + C - 1) // C
    ring, tiles = memory.new_ring(STAGES), memory.new_tiles(q_in, 4 * STAGES)
    earlier = decays.as_earlier(memory.new_square(gl.bfloat16))
    sources, rows, count = (q_in, k_in, g_in), (boundaries, sequences, length), memory.count_turns(jobs, BLOCKS)
    for turn in range(gl.minimum(STAGES - 1, count)):
        _fetch(sources, rows, ring, tiles, turn, H, GROUP, BLOCKS)
    scores = registers.zeros(C)
    for turn in tl.range(count, disable_licm=True):
        cell, column = memory.cell_at(turn, BLOCKS) // BLOCKS, turn % BLOCKS * C
        first = 4 * memory.receive(ring, turn)
        sums, total = decays.gate_sums(tile_at(tiles, first + 2), earlier)
        memory.wait_until_sent()
        if turn + STAGES - 1 < count:
            _fetch(sources, rows, ring, tiles, turn + STAGES - 1, H, GROUP, BLOCKS)

        queries, keys, scores = prepare_tile(tiles, first, sums, total, gl.where(column == 0, 0.0, scores), scale)
        transposed(tile_at(tiles, first + 2)).store(queries)
        memory.share(transposed(tile_at(tiles, first + 3)), keys)
        memory.send(queries_out, in_prepared(cell), column, tiles, first + 2)
        memory.send(keys_out, in_prepared(cell), column, tiles, first + 3)
        channels = column + registers.indices(sums)[0]
        gl.store(decay_out + cell * K + channels, exp(total), channels < K)
        if turn % BLOCKS == BLOCKS - 1:
            memory.share(tile_at(tiles, first), registers.causal(scores * scale))
            memory.send(scores_out, in_prepared(cell), 0, tiles, first)
    memory.wait_until_sent()


@gluon.jit
def _fetch(
    sources: gl.tuple, rows: gl.tuple, ring: gl.tuple, tiles: gl.shared_memory_descriptor, turn: gl.tensor,
    H: gl.constexpr, GROUP: gl.constexpr, BLOCKS: gl.constexpr,
) -> None:  # fmt: skip
    start, head, count = locate_cell(memory.cell_at(turn, BLOCKS) // BLOCKS, rows[0], rows[1], rows[2], H, bisect_chunk)
    slot, filled = memory.refill(ring, turn, 6 * C * C)
    for part in gl.static_range(3):
        place = start, head // (GROUP if part < 2 else 1), count
        memory.fetch(sources[part], place, turn % BLOCKS * C, tiles, 4 * slot + part, filled)


@gluon.jit
def prepare_tile(
    tiles: gl.shared_memory_descriptor, first: gl.tensor, sums: gl.tensor, total: gl.tensor, scores: gl.tensor,
    scale: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Returns queries and keys as [channels, tokens], and `scores` plus theirs, unscaled.

    It reads q and k from tile `first` and the next, and overwrites them.
    """
    if decays.is_mild(total, C):
        queries, keys, scores = _mild(tile_at(tiles, first), tile_at(tiles, first + 1), sums, total, scores, scale)
    else:
        own = registers.disguised(first)
        queries, keys, scores = _steep(tile_at(tiles, own), tile_at(tiles, own + 1), sums, total, scores, scale)
    return queries, keys, scores


@gluon.jit
def _mild(
    q_tile: gl.shared_memory_descriptor, k_tile: gl.shared_memory_descriptor, sums: gl.tensor, total: gl.tensor,
    scores: gl.tensor, scale: gl.tensor,
) -> gl.tuple:  # fmt: skip
    centred, half_decay = sums - total * 0.5, exp(total * 0.5)
    q, k = by_channel(q_tile) * exp(centred), by_channel(k_tile) * exp(-centred)
    transposed(q_tile).store(q.to(gl.bfloat16))
    memory.share(transposed(k_tile), k)
    scores = multiply(q_tile, transposed(k_tile), scores)
    return (q * (half_decay * scale)).to(gl.bfloat16), (k * half_decay).to(gl.bfloat16), finish(0, (scores,))


@gluon.jit
def _steep(
    q_tile: gl.shared_memory_descriptor, k_tile: gl.shared_memory_descriptor, sums: gl.tensor, total: gl.tensor,
    scores: gl.tensor, scale: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Each level is made ready while the last one's product runs."""
    q, k = transposed(q_tile).load(sums.type.layout), transposed(k_tile).load(sums.type.layout)
    products = multiply(q_tile, transposed(k_tile))
    for level in gl.static_range(decays.LEVELS):
        tokens = gl.where(decays.is_query(sums, level), widened(q), widened(k))
        tokens = (tokens * decays.level_factors(sums, level)).to(gl.bfloat16)
        scores = gl.where(decays.is_paired(scores, level - 1), scores + finish(0, (products,)), scores)
        memory.sync()  # other warps may still be reading it
        memory.share(transposed(q_tile), tokens)
        products = multiply(q_tile, transposed(q_tile))
    queries, keys = (widened(q) * (exp(sums) * scale)).to(gl.bfloat16), (widened(k) * exp(total - sums)).to(gl.bfloat16)
    return queries, keys, gl.where(decays.is_paired(scores, decays.LEVELS - 1), scores + finish(0, (products,)), scores)
