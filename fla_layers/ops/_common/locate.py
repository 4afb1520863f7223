"""The kernels' side of `Sequences`: from a chunk's number to its tokens."""

import triton
import triton.language as tl


@triton.jit
def locate_chunk(
    number: tl.tensor, size: tl.tensor, boundaries: tl.tensor, table: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """Returns (sequence, chunk within it, first token, tokens from there to the sequence's end), all int64.

    Tokens count through the whole batch. Without a table, every sequence has as many chunks as `length` tokens need.
    Whatever `boundaries` and `table` hold, the tokens lie inside the batch.
    """
    number, size = number.to(tl.int64), tl.cast(size, tl.int64)
    if table is None:
        per_sequence = tl.maximum(tl.cdiv(length, size), 1)
        sequence, chunk = number // per_sequence, number % per_sequence
    else:
        sequence = _clip(tl.load(table + 2 * number), 0, sequences - 1)
        chunk = _clip(tl.load(table + 2 * number + 1), 0, length)
    if boundaries is None:
        begin = sequence * length
        end = begin + length
    else:
        begin = _clip(tl.load(boundaries + sequence), 0, length)
        end = _clip(tl.load(boundaries + sequence + 1), begin, length)
    start = tl.minimum(begin + chunk * size, end)
    return sequence, chunk, start, end - start


@triton.jit
def chunk_number(
    sequence: tl.tensor, token: tl.tensor, size: tl.tensor, boundaries: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """The inverse: the number of the chunk of `sequence` that starts at `token`."""
    if boundaries is None:
        number = sequence * tl.cdiv(length, size) + (token - sequence * length) // size
    else:
        number = token // size + sequence
    return number


@triton.jit
def _clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value.to(tl.int64), low), high)
