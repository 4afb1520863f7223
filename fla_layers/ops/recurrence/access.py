"""How the chunk kernels find, load and store their tiles.

Kernels call the chunk size C, the number of value heads H and the head sizes K and V; BK and BV are the tiles of those.
A cell is one value head of one chunk. Tokens come through a pointer, or a descriptor for Hopper's copy engine.
"""

from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.records import Inputs, token_strides
from fla_layers.ops.recurrence.tiles import MOST_TMA_ROWS
from fla_layers.runtime.locate import locate_sequence, place_chunk, search_chunk

C = tl.constexpr(CHUNK_SIZE)


def head_layout(x: Tensor, heads: int, stepwise: bool = False) -> tuple[int, int, int, int]:
    """For `load_heads`: (step between tokens, step between heads, head size, how many of `heads` share one of x's)."""
    _, _, own_heads, size = x.shape
    return *(token_strides(x, stepwise) or (own_heads * size, size)), size, heads // own_heads


def head_layouts(inputs: Inputs) -> tuple[tl.constexpr, ...]:
    """Those of q, k and v, which kernels take as QKV. Triton 3.6 cannot pass on a plain tuple from a tuple."""
    return tuple([tl.constexpr(head_layout(x, inputs.v.shape[2])) for x in inputs[:3]])


def with_tma(launch: Callable[..., None], tiles: Mapping[int, tuple[int, ...]]) -> Callable[..., None]:
    """`launch`, with descriptors in place of the tensors that TMA can take.

    `tiles` has, by an argument's position, the width of its tiles, the `heads` that make it [tokens, heads, width],
    and the tiles' height unless that is a chunk.
    """
    return with_descriptors(launch, tiles, TensorDescriptor, descriptor_fields)


def with_descriptors(
    launch: Callable[..., None], tiles: Mapping[int, tuple[int, ...]], kind: type, fields_of: Callable[..., Any]
) -> Callable[..., None]:
    known: list[dict[int, dict[str, Any]]] = []

    def call(*arguments: Any) -> None:
        if not known:
            given = [i for i in tiles if arguments[i] is not None]
            known.append({i: fields for i in given if (fields := fields_of(arguments[i], *tiles[i]))})
        operands = list(arguments)
        for index, fields in known[0].items():
            descriptor: Any = object.__new__(kind)  # its fields were validated once
            operands[index] = descriptor
            descriptor.__dict__.update(fields, base=arguments[index])
        launch(*operands)

    return call if tiles else launch


def descriptor_fields(x: Tensor, block: int, heads: int, height: int = CHUNK_SIZE) -> dict[str, Any] | None:
    if x.data_ptr() % 16 or x.numel() > MOST_TMA_ROWS * heads * x.shape[-1]:
        return None
    size = x.shape[-1]
    token, head = (heads * size, size) if x.is_contiguous() else (x.stride(1), x.stride(2) if heads > 1 else size)
    if token * x.itemsize % 16 or head * x.itemsize % 16:
        return None
    # With an axis for the heads, a tile that is wider than a head gets zeros, not the next head's columns.
    rows = x.as_strided((heads, x.numel() // (heads * size), size), (head, token, 1))
    return vars(create_ragged_descriptor(rows, [1, height, block], ragged_dim=1)) | {"base": None}


@triton.jit
def locate_cell(
    cell: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr,
    SEARCH: tl.constexpr = search_chunk,
) -> tl.tuple:  # fmt: skip
    """Returns (first token, head, number of tokens)."""
    cell = tl.cast(cell, tl.int32)
    sequence, chunk = SEARCH(cell // H, C, boundaries, sequences, length, 1)
    start, remaining = place_chunk(sequence, chunk.to(tl.int64), C, boundaries, length)
    return start, cell % H, tl.minimum(remaining, C).to(tl.int32)


@triton.jit
def locate_segment(
    number: tl.tensor, size: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    SEARCH: tl.constexpr = search_chunk,
) -> tl.tuple:  # fmt: skip
    """Returns (sequence, segment within it, first token, tokens from there to the sequence's end).

    Without a size, each sequence is one segment.
    """
    if size is None:
        sequence, segment = number.to(tl.int64), 0
        start, end = locate_sequence(sequence, boundaries, length)
        remaining = end - start
    else:
        sequence, segment = SEARCH(number, size, boundaries, sequences, length, 1)
        start, remaining = place_chunk(sequence, segment.to(tl.int64), size, boundaries, length)
    return sequence, segment, start, remaining


@triton.jit
def visit(step: tl.tensor, route: tl.tuple, H: tl.constexpr, REVERSE: tl.constexpr) -> tl.tuple:
    """The cell of this step of a sweep, and its place."""
    first_chunk, start, head, tokens, chunks = route
    chunk = tl.cast(tl.maximum(chunks - 1 - step, 0) if REVERSE else step, tl.int64)
    return (first_chunk + chunk) * H + head, (start + chunk * C, head, tl.minimum(tokens - chunk * C, C).to(tl.int32))


@triton.jit
def load_tokens(
    x: tl.tensor, place: tl.tuple, column: tl.tensor, BLOCK: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A [C, BLOCK] tile of x [tokens, H, WIDTH], padded with zeros. `place` is as `locate_cell` returns it."""
    return _load(x, place, column, C, BLOCK, H * WIDTH, WIDTH, WIDTH)


@triton.jit
def load_heads(
    x: tl.tensor, place: tl.tuple, column: tl.tensor, BLOCK: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """The same for q, k or v, which may lie in wider rows and have fewer heads."""
    return _load(x, (place[0], place[1] // LAYOUT[3], place[2]), column, C, BLOCK, LAYOUT[0], LAYOUT[1], LAYOUT[2])


@triton.jit
def load_tile(
    sources: tl.tuple, place: tl.tuple, column: tl.tensor,
    BK: tl.constexpr, H: tl.constexpr, K: tl.constexpr, QKV: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """q, k and a gate for each channel, as [BK, C]."""
    q_in, k_in, g_in = sources
    gates = load_tokens(g_in, place, column, BK, H, K)
    q, k = load_heads(q_in, place, column, BK, QKV[0]), load_heads(k_in, place, column, BK, QKV[1])
    return tl.trans(q), tl.trans(k), tl.trans(gates)


@triton.jit
def load_state(
    states: tl.tensor, cell: tl.tensor, value: tl.tensor, column: tl.tensor, BV: tl.constexpr, BK: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A [BV, BK] tile of a cell's state, from [cells / HEADS, V, HEADS, K]."""
    return _load(states, in_states(cell, value, BV, HEADS, V), column, BV, BK, HEADS * K, K, K)


@triton.jit
def store_tokens(
    x: tl.tensor, tile: tl.tensor, place: tl.tuple, column: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    start, head, count = place
    if isinstance(x, tl.tensor_descriptor):
        wrap, end, row = to_ragged_indices(start.to(tl.int32), count, 0)
        x.store([wrap, end, head, row, column], tile.to(x.dtype).reshape(1, 1, 1, C, tile.shape[1]))
    else:
        pointers, inside = _pointers(x, place, C, tl.arange(0, tile.shape[1]) + column, H * WIDTH, WIDTH, WIDTH)
        tl.store(pointers, tile, inside)


@triton.jit
def add_tokens(
    x: tl.tensor, tile: tl.tensor, place: tl.tuple, column: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Without waiting for what is there. If no other program adds to the same tile, repeats give the same bits."""
    pointers, inside = _pointers(x, place, C, tl.arange(0, tile.shape[1]) + column, H * WIDTH, WIDTH, WIDTH)
    tl.atomic_add(pointers, tile.to(x.dtype.element_ty), inside, sem="relaxed")


@triton.jit
def in_prepared(cell: tl.tensor) -> tl.tuple:
    """A cell's place in the tensors of `Prepared`, taken as [tokens, 1, WIDTH]."""
    return tl.cast(cell, tl.int64) * C, 0, C


@triton.jit
def in_states(cell: tl.tensor, value: tl.tensor, BV: tl.constexpr, HEADS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """The place of BV values of a cell's state, with values for tokens."""
    return cell // HEADS * V + value, (cell % HEADS).to(tl.int32), tl.minimum(V - value, BV)


@triton.jit
def _load(
    x: tl.tensor, place: tl.tuple, column: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, TOKEN: tl.constexpr,
    HEAD: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    start, head, count = place
    if isinstance(x, tl.tensor_descriptor):
        wrap, end, row = to_ragged_indices(start.to(tl.int32), count, 0)
        tile = x.load([wrap, end, head, row, column]).reshape(ROWS, BLOCK)
    else:
        pointers, inside = _pointers(x, place, ROWS, tl.arange(0, BLOCK) + column, TOKEN, HEAD, WIDTH)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def _pointers(
    x: tl.tensor, place: tl.tuple, ROWS: tl.constexpr, columns: tl.tensor, TOKEN: tl.constexpr, HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    start, head, count = place
    rows = tl.arange(0, ROWS)[:, None]
    inside = (rows < count) & (columns[None, :] < WIDTH)
    return x + (start * TOKEN + head * HEAD) + (rows * TOKEN + columns[None, :]), inside
