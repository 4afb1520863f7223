"""The kernels' side of `Sequences`: from a chunk's number to its tokens."""

import triton
import triton.language as tl


@triton.jit
def locate_chunk(
    number: tl.tensor, size: tl.tensor, boundaries: tl.tensor, table: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """Returns (sequence, chunk within it, first token, tokens from there to the sequence's end), all int64.

    Tokens count through the whole batch. Whatever `boundaries` and `table` hold, they lie inside it.
    """
    number, size = number.to(tl.int64), tl.cast(size, tl.int64)
    sequence = clip(tl.load(table + 2 * number), 0, sequences - 1)
    chunk = clip(tl.load(table + 2 * number + 1), 0, length)
    start, remaining = place_chunk(sequence, chunk, size, boundaries, length)
    return sequence, chunk, start, remaining


@triton.jit
def place_chunk(
    sequence: tl.tensor, chunk: tl.tensor, size: tl.tensor, boundaries: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """The first token of the int64 `chunk` of `sequence`, and the tokens from there to the sequence's end."""
    begin, end = locate_sequence(sequence, boundaries, length)
    start = tl.minimum(begin + chunk * size, end)
    return start, end - start


@triton.jit
def locate_sequence(sequence: tl.tensor, boundaries: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The first token of the int64 `sequence` and the one past its last, inside the batch."""
    if boundaries is None:
        begin = sequence * length
        end = begin + length
    else:
        begin = clip(tl.load(boundaries + sequence), 0, length)
        end = clip(tl.load(boundaries + sequence + 1), begin, length)
    return begin, end


@triton.jit
def search_chunk(
    number: tl.tensor, size: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns row `number` of the chunk table without the table, for calls too short to pay for building it.

    Chunks hold `size` rows. The sequence is int64, and the chunk within it int32.
    """
    if boundaries is None:
        per_sequence = (length * ROWS_PER_TOKEN - 1) // size + 1  # tl.cdiv would overflow just below 2^31
        sequence, chunk = number // per_sequence, number % per_sequence
    else:
        sequence, candidates = 0, sequences
        while candidates > 1:
            step = tl.cdiv(candidates, 256)
            ahead = tl.arange(0, 256) * step
            begin = clip(tl.load(boundaries + sequence + ahead, ahead < candidates, 0), 0, length).to(tl.int32)
            beyond = number - (begin * ROWS_PER_TOKEN // size + sequence + ahead)
            found = tl.max(tl.where((ahead < candidates) & (beyond >= 0), ahead, 0))
            sequence, candidates = sequence + found, tl.minimum(step, candidates - found)
        begin = clip(tl.load(boundaries + sequence), 0, length).to(tl.int32)
        chunk = tl.maximum(number - (begin * ROWS_PER_TOKEN // size + sequence), 0)
    return tl.cast(sequence, tl.int64), chunk


@triton.jit
def bisect_chunk(
    number: tl.tensor, size: tl.tensor, boundaries: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`search_chunk` in more steps, but on scalars alone, which need no layout in Gluon."""
    if boundaries is None:
        sequence, chunk = search_chunk(number, size, boundaries, sequences, length, ROWS_PER_TOKEN)
    else:
        found, first, candidates = 0, 0, sequences
        while candidates > 1:
            half = candidates // 2
            begin = clip(tl.load(boundaries + found + half), 0, length).to(tl.int32)
            middle = begin * ROWS_PER_TOKEN // size + found + half
            if middle <= number:
                found, first = found + half, middle
            candidates -= half
        sequence, chunk = tl.cast(found, tl.int64), number - first
    return sequence, chunk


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
def clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value.to(tl.int64), low), high)
