"""Parts for Hopper's kernels in Gluon, the dialect of Triton in which a kernel places its tiles and orders its waits.

A warp group of four warps computes on tiles of 64 rows. Other warps of the program fetch for it, through rings.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import to_ragged_indices

from fla_layers.ops.recurrence.access import C, descriptor_fields, with_descriptors

# Triton has renamed these since 3.6.
sync = getattr(gl, "barrier", None) or gl.thread_barrier
_vector_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


ONE_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))  # a number for each token of a chunk
SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # over a warp group

# Triton 3.9 never frees this class, and so prints a page about leaks at exit. Python clears the modules that it holds.
gl.AutoLayout.modules = [module for name, module in sys.modules.copy().items() if name.startswith("triton")]


def with_tiles(launch: Callable[..., None], tiles: Mapping[int, tuple[int, ...]]) -> Callable[..., None]:
    """As `with_tma`, for tensors of which `suits_gluon` holds. An input at an odd address is copied."""

    def fields_of(x: torch.Tensor, *tile: int) -> dict[str, Any]:
        fields: Any = descriptor_fields(x, *tile)
        layout = gl.NVMMASharedLayout.get_default_for(fields["block_shape"], gl.bfloat16)
        described = TensorDescriptor(x, fields["shape"], fields["strides"], fields["block_shape"], layout)
        return vars(described) | {"base": None}

    described, unaligned = with_descriptors(launch, tiles, TensorDescriptor, fields_of), None

    def call(*arguments: Any) -> None:
        nonlocal unaligned
        if unaligned is None:
            unaligned = [i for i in tiles if arguments[i] is not None and arguments[i].data_ptr() % 16]
        described(*([x.clone() if i in unaligned else x for i, x in enumerate(arguments)] if unaligned else arguments))

    return call


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([C, COLUMNS], 0.0, gl.float32, accumulator(COLUMNS))


@gluon.jit
def indices(like: gl.tensor) -> gl.tuple:
    """The rows of a matrix as [n, 1], and its columns as [1, n]."""
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    return rows[:, None], gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def column_parts(like: gl.tensor) -> gl.tuple:
    """An accumulator's column as (what the thread adds, a constant). Masks made of them need no register for each."""
    columns = indices(like)[1]
    return columns & 6, columns & ~6


@gluon.jit
def causal(x: gl.tensor) -> gl.tensor:
    own, fixed = column_parts(x)
    return only(x.to(gl.bfloat16), fixed <= settled(indices(x)[0] - own))


@gluon.jit
def only(x: gl.tensor, mask: gl.tensor) -> gl.tensor:
    """`where(mask, x, 0)` for bfloat16, two values at a time."""
    bits = gl.where(mask, -1, 0).to(gl.int16)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [x, bits], gl.bfloat16, False, 2)


@gluon.jit
def in_state(like: gl.tensor, value: gl.tensor, channel: gl.tensor, K: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """The channels, offsets and mask of a [values, keys] tile of a [K, V] state, from its first value and channel."""
    rows, columns = indices(like)
    return columns + channel, (columns + channel) * V + (rows + value), (rows + value < V) & (columns + channel < K)


@gluon.jit
def by_row(vector: gl.shared_memory_descriptor, like: gl.tensor) -> gl.tensor:
    return vector.load(gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def by_column(vector: gl.shared_memory_descriptor, like: gl.tensor) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def diagonal_blocks(x: gl.tensor) -> gl.tensor:
    """Those of a [C, C] tile as [4, 16, 16]. Each warp keeps its own, so no value moves."""
    x = x.reshape(4, 16, 2, 2, 16).permute(0, 1, 4, 3, 2)
    first, second = gl.split(x)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8])
    blocks = gl.split(first) + gl.split(second)
    warp = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    own = gl.convert_layout(blocks[0], LAYOUT, assert_trivial=True)
    for index in gl.static_range(1, 4):
        own = gl.where(warp == index, gl.convert_layout(blocks[index], LAYOUT, assert_trivial=True), own)
    return own


@gluon.jit
def block_indices(like: gl.tensor) -> gl.tuple:
    """The rows and the columns of [4, 16, 16] blocks."""
    PLANE: gl.constexpr = gl.SliceLayout(0, like.type.layout)
    rows, columns = gl.arange(0, 16, gl.SliceLayout(1, PLANE)), gl.arange(0, 16, gl.SliceLayout(0, PLANE))
    return rows[:, None][None, :, :], columns[None, :][None, :, :]


@gluon.jit
def diagonal_of(x: gl.tensor) -> gl.tensor:
    blocks = diagonal_blocks(x)
    rows, columns = block_indices(blocks)
    diagonal = gl.sum(gl.where(rows == columns, blocks, 0.0), 2).reshape(C)
    return gl.convert_layout(diagonal, gl.SliceLayout(1, x.type.layout), assert_trivial=True)


@gluon.jit
def operand(x: gl.tensor, COLUMNS: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    """`x` as the left side of a product with so many columns. It stays in its registers."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, accumulator(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def widened(x: gl.tensor) -> gl.tensor:
    """A bfloat16 tile or operand as float32. Left to itself, the compiler converts early and one value at a time."""
    x = gl.convert_layout(x, accumulator(x.shape[1]), assert_trivial=True)
    return gl.inline_asm_elementwise("shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;", "=&r,=r,r", [x], gl.float32, False, 2)


@gluon.jit
def settled(x: gl.tensor) -> gl.tensor:
    """`x`, computed here. The compiler would move that to its last use or out of the loop, and run out of registers."""
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, 1)


@gluon.jit
def transposed(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.permute((1, 0))


@gluon.jit
def multiply(a: gl.base_value, b: gl.shared_memory_descriptor, total: gl.base_value = None) -> gl.base_value:
    """Starts `total + a @ b`. Products end in the order in which they start, and `finish` waits for them."""
    if total is None:
        product = hopper.warpgroup_mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)
    else:
        product = hopper.warpgroup_mma(a, b, total, is_async=True)
    return product


finish = hopper.warpgroup_mma_wait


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
def tile_at(tiles: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(index).reshape([tiles.shape[4], tiles.shape[5]])


@gluon.jit
def new_square(DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [C, C], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def new_vectors(COUNT: gl.constexpr, SIZE: gl.constexpr = C) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def fetch(
    tokens: tma.tensor_descriptor, place: gl.tuple, column: gl.tensor, tiles: gl.shared_memory_descriptor, index: gl.tensor, filled: gl.shared_memory_descriptor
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
def send(tokens: tma.tensor_descriptor, place: gl.tuple, column: gl.tensor, tiles: gl.shared_memory_descriptor, index: gl.tensor) -> None:
    """Starts to copy a tile out. `wait_until_sent` must come before it is overwritten, or the program ends."""
    wrap, end, row = to_ragged_indices(gl.cast(place[0], gl.int32), place[2], 0)
    _tma_store(tokens, [wrap, end, place[1], row, column], tiles.index(index))


@gluon.jit
def wait_until_sent(BUT: gl.constexpr = 0) -> None:
    tma.store_wait(BUT)
    sync()


@gluon.jit
def new_ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    """The barriers through which some warps pass slots of shared memory to others. Turn n uses slot n % SLOTS."""
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), WRITERS)
        mbarrier.init(emptied.index(slot), READERS)
    hopper.fence_async_shared()
    return filled, emptied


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
