"""Both stages of the forward pass, for heads of one tile and no gradient. Nothing prepared is stored.

Two warp groups take a sequence's chunks in turn. Each does all it can without the state, and then waits for that.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla_layers.ops.gla.kernels.hopper.prepare import prepare_tile
from fla_layers.ops.recurrence.access import C
from fla_layers.ops.recurrence.gluon import decays, memory, registers
from fla_layers.ops.recurrence.gluon.memory import tile_at
from fla_layers.ops.recurrence.gluon.registers import finish, multiply, operand, transposed
from fla_layers.runtime.locate import locate_sequence


@gluon.jit(do_not_specialize=["sequences", "length"])
def hopper_gla_single_pass_kernel(
    q_in: gl.tensor, k_in: gl.tensor, g_in: gl.tensor, v_in: gl.tensor, output_out: gl.tensor, initial_in: gl.tensor,
    final_out: gl.tensor, boundaries: gl.tensor, scale: gl.tensor, sequences: gl.tensor, length: gl.tensor,
    H: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    own = gl.program_id(0).to(gl.int64)
    start, end = locate_sequence(own // H, boundaries, length)
    route = start, (own % H).to(gl.int32), end - start
    rows, columns = registers.indices(registers.zeros(C))
    in_states = own * C * C + (rows * C + columns)

    state, handover = memory.new_square(gl.float32), memory.new_ring(2)
    state.store(registers.zeros(C) if initial_in is None else gl.load(initial_in + in_states))
    shared = state, handover, decays.as_earlier(memory.new_square(gl.bfloat16))
    even = memory.new_ring(STAGES), memory.new_tiles(q_in, 4 * STAGES)
    odd = memory.new_ring(STAGES), memory.new_tiles(q_in, 4 * STAGES)
    memory.publish(handover, 0)
    sources = q_in, k_in, g_in, v_in
    gl.warp_specialize(
        [
            (_walk, (sources, output_out, route, shared, even, scale, 0, GROUP)),
            (_walk, (sources, output_out, route, shared, odd, scale, 1, GROUP)),
        ], [4], [248],
    )  # fmt: skip
    if final_out is not None:
        gl.store(final_out + in_states, state.load(registers.accumulator(C)))


@gluon.jit
def _walk(
    sources: gl.tuple, output_out: gl.tensor, route: gl.tuple, shared: gl.tuple, slots: gl.tuple, scale: gl.tensor,
    FIRST: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    state, handover, earlier = shared
    ring, tiles = slots
    AHEAD: gl.constexpr = ring[0].shape[0] - 1
    chunks = gl.cdiv(route[2], C).to(gl.int32)
    for chunk in range(FIRST, gl.minimum(2 * AHEAD, chunks), 2):
        _fetch(sources, route, slots, chunk, GROUP)
    for chunk in tl.range(FIRST, chunks, 2, disable_licm=True):
        first = 4 * memory.receive(ring, chunk // 2)
        q, k = tile_at(tiles, first), tile_at(tiles, first + 1)
        g, v = tile_at(tiles, first + 2), tile_at(tiles, first + 3)
        sums, total = decays.gate_sums(g, earlier)
        memory.wait_until_sent()
        if chunk + 2 * AHEAD < chunks:
            _fetch(sources, route, slots, chunk + 2 * AHEAD, GROUP)

        queries, keys, scores = prepare_tile(tiles, first, sums, total, registers.zeros(C), scale)
        keys, scores = operand(keys, C), operand(registers.causal(scores * scale), C)
        started = multiply(keys, v), multiply(scores, v), keys, scores
        transposed(g).store(queries)
        written, output, _, _ = finish(0, started)

        memory.receive(handover, chunk)
        entering = state.load(registers.accumulator(C))
        state.store(entering * decays.exp(total) + written)
        memory.publish(handover, chunk + 1)
        memory.share(k, entering)
        memory.share(q, finish(0, (multiply(g, k, output),)))
        memory.send(output_out, _place(route, chunk), 0, tiles, first)
    memory.wait_until_sent()


@gluon.jit
def _fetch(sources: gl.tuple, route: gl.tuple, slots: gl.tuple, chunk: gl.tensor, GROUP: gl.constexpr) -> None:
    start, head, count = _place(route, chunk)
    slot, filled = memory.refill(slots[0], chunk // 2, 8 * C * C)
    for part in gl.static_range(4):
        memory.fetch(
            sources[part], (start, head // (GROUP if part < 2 else 1), count), 0, slots[1], 4 * slot + part, filled
        )


@gluon.jit
def _place(route: gl.tuple, chunk: gl.tensor) -> gl.tuple:
    return route[0] + chunk * C, route[1], gl.minimum(route[2] - chunk * C, C).to(gl.int32)
