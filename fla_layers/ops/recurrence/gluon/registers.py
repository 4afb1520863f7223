"""Tiles in the registers of a warp group, laid out as its products leave them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from fla_layers.ops.recurrence.access import C

ONE_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))  # a number for each token of a chunk
SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # over a warp group


@gluon.jit
def add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """For scans."""
    return a + b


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
def causal(x: gl.tensor, STRICT: gl.constexpr = False) -> gl.tensor:
    own, fixed = column_parts(x)
    return only(x.to(gl.bfloat16), fixed + STRICT <= settled(indices(x)[0] - own))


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
    return gl.inline_asm_elementwise(
        "shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;", "=&r,=r,r", [x], gl.float32, False, 2
    )


@gluon.jit
def settled(x: gl.tensor) -> gl.tensor:
    """`x`, computed here. The compiler would move that to its last use or out of the loop, and run out of registers."""
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, 1)


@gluon.jit
def disguised(index: gl.tensor) -> gl.tensor:
    """The same scalar. Where products in two branches name one tile, ptxas 12.8 may find its address in only one."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [gl.to_tensor(index)], gl.int32, False, 1
    )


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
