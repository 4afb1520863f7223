"""`head_prepare_kernel` for unit keys of one tile. A program takes SHARED cells that have the same q and k."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from fla_layers.ops.delta.kernels.factors import FACTORS, factor_rows, in_base_2
from fla_layers.ops.delta.kernels.solve import NORM_EPS
from fla_layers.ops.recurrence.access import C, in_prepared, locate_cell
from fla_layers.ops.recurrence.gluon import memory, registers
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import by_column, by_row, finish, multiply, operand, transposed
from fla_layers.runtime.locate import bisect_chunk

_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # so that a cumsum needs no other warp


@gluon.jit(do_not_specialize=["jobs", "sequences", "length"])
def hopper_prepare_kernel(
    q_in: gl.tensor, k_in: gl.tensor, g_in: gl.tensor, beta_in: gl.tensor, boundaries: gl.tensor,
    factors_out: gl.tensor, scores_out: gl.tensor, solve_out: gl.tensor, scale: gl.tensor, jobs: gl.tensor,
    sequences: gl.tensor, length: gl.tensor, H: gl.constexpr, GROUP: gl.constexpr, SHARED: gl.constexpr,
) -> None:  # fmt: skip
    ring, keys, vectors = memory.new_ring(1), memory.new_tiles(q_in, 2), memory.new_vectors(4)
    q, k, results = tile_at(keys, 0), tile_at(keys, 1), memory.new_tiles(solve_out, 2)
    norm_q, norm_k, high, weights = vectors.index(0), vectors.index(1), vectors.index(2), vectors.index(3)
    sources, rows = (q_in, k_in, g_in, beta_in), (boundaries, sequences, length)
    count = memory.count_turns(jobs, SHARED)
    gates, beta = _fetch(sources, rows, keys, ring, 0, H, GROUP, SHARED)
    for turn in tl.range(count, disable_licm=True):
        cell, is_first = memory.cell_at(turn, SHARED), turn % SHARED == 0
        memory.receive(ring, turn // SHARED)
        scores, overlaps = multiply(q, transposed(k)), multiply(k, transposed(k))
        sums = _gate_sums(gates)
        scores, overlaps = finish(0, (scores, overlaps))
        if is_first:
            squares = multiply(q, transposed(q))
            norm_k.store(gl.rsqrt(registers.diagonal_of(overlaps) + NORM_EPS))
            norm_q.store(gl.rsqrt(registers.diagonal_of(finish(0, (squares,))) + NORM_EPS))
        of_k = norm_k.load(_IN_EACH_WARP)
        numbers = factor_rows(sums, norm_q.load(_IN_EACH_WARP), of_k, beta.to(gl.float32), scale)
        for row in gl.static_range(FACTORS):
            gl.store(factors_out + (cell * FACTORS + row) * C + gl.arange(0, C, _IN_EACH_WARP), numbers[row])
        high.store(sums[0])
        weights.store(of_k * beta)
        memory.wait_until_sent()
        if turn + 1 < count:
            gates, beta = _fetch(sources, rows, keys, ring, turn + 1, H, GROUP, SHARED)

        i, j = registers.indices(scores)
        decays = gl.exp2(gl.where(j <= i, by_row(high, scores) - by_column(high, scores), float("-inf")))
        decays *= by_column(weights, scores)
        weighted = operand(scores * decays * (by_row(norm_q, decays) * scale), C)
        memory.share(tile_at(results, 0), _invert(overlaps * decays * -by_row(norm_k, decays)))
        memory.send(solve_out, in_prepared(cell), 0, results, 0)
        memory.share(tile_at(results, 1), finish(0, (multiply(weighted, tile_at(results, 0)), weighted))[0])
        memory.send(scores_out, in_prepared(cell), 0, results, 1)
    memory.wait_until_sent()


@gluon.jit
def _fetch(
    sources: gl.tuple, rows: gl.tuple, keys: gl.shared_memory_descriptor, ring: gl.tuple, turn: gl.tensor,
    H: gl.constexpr, GROUP: gl.constexpr, SHARED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Returns a turn's gates and beta. If it starts a job, q and k set out."""
    start, head, count = locate_cell(memory.cell_at(turn, SHARED), rows[0], rows[1], rows[2], H, bisect_chunk)
    if turn % SHARED == 0:
        filled = ring[0].index(0)
        memory.expect(filled, 4 * C * keys.shape[5])
        for part in gl.static_range(2):
            memory.fetch(sources[part], (start, head // GROUP, count), 0, keys, part, filled)
    token = gl.arange(0, C, _IN_EACH_WARP)
    own, inside = (start + token) * H + head, token < count
    return gl.load(sources[2] + own, inside, 0.0), gl.load(sources[3] + own, inside, 0.0)


@gluon.jit
def _gate_sums(gates: gl.tensor) -> gl.tuple:
    gates = in_base_2(gates).to(gl.float64)
    sums, total = gl.associative_scan(gates, 0, registers.add), gl.sum(gates, 0)
    high = sums.to(gl.float32)
    return high, (sums - high).to(gl.float32), (total - sums).to(gl.float32), total.to(gl.float32)


@gluon.jit
def _invert(a: gl.tensor) -> gl.tensor:
    """(I - a)^-1 for a lower `a` whose diagonal counts as 0, by the steps of `solve.py`."""
    shared_a, shared_inverse = memory.new_square(gl.float16), memory.new_square(gl.float16)
    shared_a.store(a.to(gl.float16))
    blocks = _invert_blocks(registers.diagonal_blocks(a))
    halves = gl.join(blocks, blocks)
    repeated = gl.join(halves, halves).permute(0, 1, 3, 4, 2).reshape(C, C)
    i, j = registers.indices(a)
    inverse = gl.where(i >> 4 == j >> 4, gl.convert_layout(repeated, a.type.layout, assert_trivial=True), 0.0)
    for level in gl.static_range(4, 6):
        if level > 4:
            memory.sync()  # other warps may still be reading it
        memory.share(shared_inverse, inverse)
        corners = finish(0, (multiply(shared_inverse, shared_a),))
        corners = operand(gl.where((i >> level ^ j >> level) == 1, corners, 0.0), C, gl.float16)
        inverse, _ = finish(0, (multiply(corners, shared_inverse, inverse), corners))
    return inverse


@gluon.jit
def _invert_blocks(a: gl.tensor) -> gl.tensor:
    """Each warp carries its block's inverse and the transpose of that, so that no product needs shared memory."""
    rows, columns = registers.block_indices(a)
    apart, zeros = rows ^ columns, gl.zeros_like(a)
    identity = gl.where(apart == 0, 1.0, zeros)
    flipped_a = _times_transpose(identity, a, zeros)
    inverse, flipped = gl.where(apart == 1, a, identity), gl.where(apart == 1, flipped_a, identity)
    for level in gl.static_range(1, 4):
        half = _times_transpose(inverse, gl.where(apart >> level == 1, flipped_a, 0.0), zeros)
        inverse, flipped = _times_transpose(half, flipped, inverse), _times_transpose(flipped, half, flipped)
    return inverse


@gluon.jit
def _times_transpose(a: gl.tensor, b: gl.tensor, total: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = total.type.layout
    a = gl.convert_layout(a.to(gl.float16), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
    b = gl.convert_layout(b.to(gl.float16).permute(0, 2, 1), gl.DotOperandLayout(1, LAYOUT, 2), assert_trivial=True)
    return mma_v2(a, b, total)
