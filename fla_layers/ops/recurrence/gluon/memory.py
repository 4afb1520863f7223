"""Tiles in shared memory, the copies that bring and take them, and the rings whose slots they fill."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.tools.ragged_tma import to_ragged_indices

from fla_layers.ops.recurrence.access import C
from fla_layers.ops.recurrence.gluon.registers import ONE_WARP

# Triton has renamed these since 3.6.
sync = getattr(gl, "barrier", None) or gl.thread_barrier
_vector_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


@gluon.jit
def share(tile: gl.shared_memory_descriptor, x: gl.tensor) -> None:
    """Stores `x` for a product or a descriptor to read."""
    tile.store(x.to(tile.dtype))
    hopper.fence_async_shared()
    sync()


@gluon.jit
def new_tiles(tokens: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        tokens.dtype, [COUNT, 1, 1, 1, tokens.block_shape[3], tokens.block_shape[4]], tokens.layout
    )


@gluon.jit
def new_slots(tokens: tma.tensor_descriptor, SLOTS: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    """A buffer for each tile of a slot. Triton 3.9 takes long to trace an index into one that holds them all."""
    buffers: gl.tuple = ()
    for _ in gl.static_range(TILES):
        buffers += (new_tiles(tokens, SLOTS),)
    return buffers


@gluon.jit
def tile_at(tiles: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(index).reshape([tiles.shape[4], tiles.shape[5]])


@gluon.jit
def new_square(DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [C, C], gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth))


@gluon.jit
def new_vectors(COUNT: gl.constexpr, SIZE: gl.constexpr = C) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def fetch(
    tokens: tma.tensor_descriptor,
    place: gl.tuple,
    column: gl.tensor,
    tiles: gl.shared_memory_descriptor,
    index: gl.tensor,
    filled: gl.shared_memory_descriptor,
) -> None:
    """Starts to copy what `load_tokens` would load. The barrier `filled` counts the bytes."""
    wrap, end, row = to_ragged_indices(gl.cast(place[0], gl.int32), place[2], 0)
    _tma_load(tokens, [wrap, end, place[1], row, column], filled, tiles.index(index))


@gluon.jit
def fetch_vector(source: gl.tensor, vector: gl.shared_memory_descriptor, SIZE: gl.constexpr = C) -> None:
    """By one warp, before `expect`. Zeros follow the first SIZE numbers."""
    index = gl.arange(0, vector.shape[0], ONE_WARP)
    _vector_load(vector, source + index, index < SIZE)


@gluon.jit
def expect(filled: gl.shared_memory_descriptor, BYTES: gl.constexpr) -> None:
    """The slot is filled once the vectors that were asked for are there, and so many bytes of tiles."""
    async_copy.mbarrier_arrive(filled)
    sync()
    mbarrier.expect(filled, BYTES)


@gluon.jit
def send(
    tokens: tma.tensor_descriptor,
    place: gl.tuple,
    column: gl.tensor,
    tiles: gl.shared_memory_descriptor,
    index: gl.tensor,
) -> None:
    """Starts to copy a tile out. `wait_until_sent` must come before it is overwritten, or the program ends."""
    wrap, end, row = to_ragged_indices(gl.cast(place[0], gl.int32), place[2], 0)
    _tma_store(tokens, [wrap, end, place[1], row, column], tiles.index(index))


@gluon.jit
def wait_until_sent(BUT: gl.constexpr = 0) -> None:
    tma.store_wait(BUT)
    sync()


@gluon.jit
def new_ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr = 1, READERS: gl.constexpr = 0) -> gl.tuple:
    """The barriers through which some warps pass slots of shared memory to others. Turn n uses slot n % SLOTS.

    READERS are those that `release`. Without any there is no barrier for that, and none may be made: the compiler gives
    an unused one's memory to a tile, and the card writes the barrier over the tile when it switches between processes.
    """
    filled = _new_barriers(SLOTS, WRITERS)
    ring = (filled, _new_barriers(SLOTS, READERS)) if READERS > 0 else (filled,)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def claim(ring: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """Waits until a writer may fill the turn's slot. Returns that, and the barrier which says that it is filled."""
    SLOTS: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % SLOTS), turn // SLOTS & 1 ^ 1)
    return turn % SLOTS, ring[0].index(turn % SLOTS)


@gluon.jit
def refill(ring: gl.tuple, turn: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """`claim` and `expect` for a warp group that fetches tiles for itself."""
    SLOTS: gl.constexpr = ring[0].shape[0]
    sync()
    mbarrier.expect(ring[0].index(turn % SLOTS), BYTES)
    return turn % SLOTS, ring[0].index(turn % SLOTS)


@gluon.jit
def publish(ring: gl.tuple, turn: gl.tensor) -> None:
    hopper.fence_async_shared()
    sync()
    mbarrier.arrive(ring[0].index(turn % ring[0].shape[0]))


@gluon.jit
def receive(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    SLOTS: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[0].index(turn % SLOTS), turn // SLOTS & 1)
    return turn % SLOTS


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor) -> None:
    sync()
    mbarrier.arrive(ring[1].index(turn % ring[1].shape[0]))


@gluon.jit
def count_turns(jobs: gl.tensor, CELLS: gl.constexpr) -> gl.tensor:
    """Of a persistent program. Programs take the jobs in rotation, and each of a job's cells is a turn."""
    return gl.cdiv(jobs - gl.program_id(0), gl.num_programs(0)) * CELLS


@gluon.jit
def cell_at(turn: gl.tensor, CELLS: gl.constexpr) -> gl.tensor:
    return ((gl.program_id(0) + turn // CELLS * gl.num_programs(0)) * CELLS + turn % CELLS).to(gl.int64)
