"""How the chunk kernels find, load and store their tiles.

Kernels call the chunk size C, the head count H and the head sizes K and V; BK and BV are the tiles of those.
A cell is one head of one chunk. A tensor of tokens comes as a pointer, or as a descriptor for Hopper's copy engine.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.runtime.locate import locate_sequence, place_chunk, search_chunk

C = tl.constexpr(CHUNK_SIZE)
_MOST_TMA_TOKENS = 2**30


def with_tma(launch: Callable[..., None], tiles: dict[int, tuple[int, int]]) -> Callable[..., None]:
    """`launch`, with descriptors in place of the tensors that TMA can take.

    `tiles` has, by an argument's position, the width of its tiles and the `heads` that make it [tokens, heads, width].
    """
    known: list[dict[int, dict[str, Any]]] = []

    def call(*arguments: Any) -> None:
        if not known:
            known.append({i: fields for i in tiles if (fields := _descriptor_fields(arguments[i], *tiles[i]))})
        operands = list(arguments)
        for index, fields in known[0].items():
            operands[index] = descriptor = object.__new__(TensorDescriptor)  # its fields were validated once
            descriptor.__dict__.update(fields, base=arguments[index])
        launch(*operands)

    return call if tiles else launch


def _descriptor_fields(x: Tensor | None, block: int, heads: int) -> dict[str, Any] | None:
    if x is None or x.shape[-1] % block or x.data_ptr() % 16 or x.numel() > _MOST_TMA_TOKENS * heads * x.shape[-1]:
        return None
    return vars(create_ragged_descriptor(x.view(-1, heads * x.shape[-1]), [CHUNK_SIZE, block])) | {"base": None}


@triton.jit
def locate_cell(
    cell: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor, H: tl.constexpr
) -> tl.tuple:
    """Returns (first token, head, number of tokens)."""
    cell = tl.cast(cell, tl.int32)
    sequence, chunk = search_chunk(cell // H, C, boundaries, sequences, length, 1)
    start, remaining = place_chunk(sequence, chunk.to(tl.int64), C, boundaries, length)
    return start, cell % H, tl.minimum(remaining, C).to(tl.int32)


@triton.jit
def locate_segment(
    number: tl.tensor, size: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """Returns (sequence, segment within it, first token, tokens from there to the sequence's end).

    Without a size, each sequence is one segment.
    """
    if size is None:
        sequence, segment = number.to(tl.int64), 0
        start, end = locate_sequence(sequence, boundaries, length)
        remaining = end - start
    else:
        sequence, segment = search_chunk(number, size, boundaries, sequences, length, 1)
        start, remaining = place_chunk(sequence, segment.to(tl.int64), size, boundaries, length)
    return sequence, segment, start, remaining


@triton.jit
def load_tokens(
    x: tl.tensor, place: tl.tuple, column: tl.tensor, BLOCK: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A [C, BLOCK] tile of x [tokens, H, WIDTH], padded with zeros. `place` is as `locate_cell` returns it."""
    start, head, count = place
    if isinstance(x, tl.tensor_descriptor):
        tile = load_ragged(x, start.to(tl.int32), count, [0, head * WIDTH + column])
    else:
        pointers, inside = _pointers(x, place, column + tl.arange(0, BLOCK), H, WIDTH)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_tokens(
    x: tl.tensor, tile: tl.tensor, place: tl.tuple, column: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    start, head, count = place
    if isinstance(x, tl.tensor_descriptor):
        # Triton's store_ragged does this, but not in the interpreter.
        wrap, end, row = to_ragged_indices(start.to(tl.int32), count, 0)
        x.store([wrap, end, row, head * WIDTH + column], tile.to(x.dtype).reshape(1, 1, C, tile.shape[1]))
    else:
        pointers, inside = _pointers(x, place, column + tl.arange(0, tile.shape[1]), H, WIDTH)
        tl.store(pointers, tile, inside)


@triton.jit
def load_gates(
    g: tl.tensor, place: tl.tuple, column: tl.tensor, BLOCK: tl.constexpr, H: tl.constexpr, GATE_WIDTH: tl.constexpr
) -> tl.tensor:
    """As `load_tokens`, whether g has a gate per channel or per head."""
    if GATE_WIDTH == 1:
        pointers, inside = _pointers(g, place, tl.zeros([BLOCK], tl.int32), H, 1)
        gates = tl.load(pointers, inside, 0.0)
    else:
        gates = load_tokens(g, place, column, BLOCK, H, GATE_WIDTH)
    return gates


@triton.jit
def in_prepared(cell: tl.tensor) -> tl.tuple:
    """A cell's place in the tensors of `Prepared`, taken as [tokens, 1, WIDTH]."""
    return tl.cast(cell, tl.int64) * C, 0, C


@triton.jit
def _pointers(x: tl.tensor, place: tl.tuple, columns: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    start, head, count = place
    rows = tl.arange(0, C)[:, None]
    inside = (rows < count) & (columns[None, :] < WIDTH)
    return x + (start * H + head) * WIDTH + (rows * (H * WIDTH) + columns[None, :]), inside
