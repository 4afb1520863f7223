"""The two ways through the scores: a program keeps a tile of rows and walks over keys, or the other way round.

Either walk is planned by `plan_walk`, and visits only tiles in which some row sees some key. All tiles of a list count
as edges, which need a mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_layers.ops.attention.kernels.visibility import key_range, plan_walk, seen_by_any, tile_start
from fla_layers.ops.sparse.kernels.place import FAR, key_index, locate, rows_at, tokens_that_see
from fla_layers.runtime.locate import search_chunk


class RowProgram(NamedTuple):
    place: tl.tuple
    rows: tl.tuple
    first_token: tl.tensor
    head_tile: tl.tensor
    seen: tl.tuple  # as `key_range` returns it
    walk: tl.tuple


class KeyProgram(NamedTuple):
    place: tl.tuple
    key: tl.tensor
    index: tl.tensor
    stored: tl.tensor
    used: tl.tensor
    first_reader: tl.tensor
    reader_count: tl.tensor
    walk: tl.tuple


@triton.jit
def own_rows(
    tables: tl.tuple, band: tl.tuple, sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor, S: tl.tuple
) -> tl.tuple:
    """The second axis of the grid splits the walk."""
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows see the most keys, so they start first
    if S.BLOCK:
        # Lists jump about, so one head's keys at a time stay in the GPU's cache.
        head, number = number // (tl.num_programs(0) // S.H), number % (tl.num_programs(0) // S.H)
    else:
        head, number = number % S.H, number // S.H
    head_tile, number = number % S.HEAD_TILES, number // S.HEAD_TILES
    sequence, tile = search_chunk(
        number // band.dilation, S.BT * band.dilation, tables.query_boundaries, sequences, queries, 1
    )
    place = locate(sequence, number % band.dilation, head, tables, band, queries, keys)
    row = tl.arange(0, S.BM)
    rows = rows_at(place, tile * S.BT, row // S.BG, head_tile * S.BG + row % S.BG, band, S)
    seen = key_range(rows.begin, rows.end, rows.present, band.behind)
    if S.BLOCK:
        filled = 0
        for first in range(0, tl.where(tile < place.queries, tables.top_k, 0), 512):
            entry = first + tl.arange(0, 512)
            block = tl.load(_list_of(place, tile, tables, S) + entry, entry < tables.top_k, -1)
            filled = tl.maximum(filled, tl.max(tl.where(block >= 0, entry + 1, 0)))
        walk = plan_walk((0, filled * S.BLOCK, 0, 0), tl.program_id(1), tl.num_programs(1), S.BN)
    else:
        walk = plan_walk(seen, tl.program_id(1), tl.num_programs(1), S.BN)
    return RowProgram(place, rows, tile * S.BT, head_tile, seen, walk)


@triton.jit
def rows_of(own: tl.tuple, row: tl.tensor, band: tl.tuple, S: tl.tuple) -> tl.tuple:
    """The program's rows with the numbers `row`."""
    return rows_at(own.place, own.first_token, row // S.BG, own.head_tile * S.BG + row % S.BG, band, S)


@triton.jit
def next_keys(
    own: tl.tuple, step: tl.tensor, tables: tl.tuple, band: tl.tuple, EDGE: tl.constexpr, S: tl.tuple
) -> tl.tuple:
    """Returns each key's column in the scores, its `key_index`, and whether any row sees it."""
    first, ahead = tile_start(own.walk, step, EDGE, S.BN), tl.arange(0, S.BN)
    column = first + ahead
    if S.BLOCK:
        listed = _list_of(own.place, own.first_token, tables, S)
        if S.BLOCK % S.BN == 0:
            first = _first_key_of(tl.load(listed + first // S.BLOCK), S) + first % S.BLOCK
        else:
            block = tl.load(listed + column // S.BLOCK, column // S.BLOCK < tables.top_k, -1)
            first, ahead = first * 0, _first_key_of(block, S) + column % S.BLOCK
    wanted = seen_by_any(first + ahead, own.seen) if EDGE else tl.full([S.BN], True, tl.int1)
    return column, key_index(own.place, first, ahead, band, S), wanted


@triton.jit
def _first_key_of(block: tl.tensor, S: tl.tuple) -> tl.tensor:
    return tl.minimum(tl.maximum(block, -1), FAR // S.BLOCK + 1).to(tl.int32) * S.BLOCK


@triton.jit
def sees(own: tl.tuple, column: tl.tensor, wanted: tl.tensor, S: tl.tuple) -> tl.tensor:
    """The [rows, keys] mask of an edge."""
    return wanted[None, :] if S.BLOCK else (column >= own.rows.begin[:, None]) & (column < own.rows.end[:, None])


@triton.jit
def _list_of(place: tl.tuple, token: tl.tensor, tables: tl.tuple, S: tl.tuple) -> tl.tensor:
    return tables.blocks + ((place.first_query + token) * S.H + place.head) * tables.top_k


@triton.jit
def own_keys(
    readers: tl.tuple, tables: tl.tuple, band: tl.tuple, sequences: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    S: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """The second axis of the grid splits the walk, each step of which takes `HEAD_TILES` calls of `next_rows`."""
    head, number = tl.program_id(0) % S.H, tl.program_id(0) // S.H
    if S.BLOCK:
        within, number = number % S.KEY_TILES * S.BN + tl.arange(0, S.BN), number // S.KEY_TILES
        sequence, block = search_chunk(number, S.BLOCK, tables.key_boundaries, sequences, keys, 1)
        place = locate(sequence, head * 0, head, tables, band, queries, keys)
        key = tl.where(within < S.BLOCK, block * S.BLOCK + within, FAR)
        first_reader = tl.load(readers.starts + number * S.H + head)
        reader_count = (tl.load(readers.starts + number * S.H + head + 1) - first_reader).to(tl.int32)
        ranges = (0, reader_count, 0, 0)
    else:
        sequence, tile = search_chunk(
            number // band.dilation, S.BN * band.dilation, tables.key_boundaries, sequences, keys, 1
        )
        place = locate(sequence, number % band.dilation, head, tables, band, queries, keys)
        key, first_reader, reader_count = tile * S.BN + tl.arange(0, S.BN), 0, 0
        any_begin, all_end = tokens_that_see(place, tile * S.BN, band)
        all_begin, any_end = tokens_that_see(place, tl.minimum(tile * S.BN + S.BN, place.keys) - 1, band)
        ranges = (any_begin, tl.where(tile * S.BN < place.keys, any_end, 0), all_begin, all_end)
    walk = plan_walk(ranges, tl.program_id(1), tl.num_programs(1), S.BT)
    index = key_index(place, 0, key, band, S)
    return KeyProgram(place, key, index, key < place.stored_keys, key < place.keys, first_reader, reader_count, walk)


@triton.jit
def next_rows(
    own: tl.tuple, step: tl.tensor, row: tl.tensor, readers: tl.tuple, tables: tl.tuple, band: tl.tuple,
    EDGE: tl.constexpr, S: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """Returns the tile's rows with the numbers `row`, and for each what turns a key into its column of the scores."""
    first, ahead, shift = tile_start(own.walk, step // S.HEAD_TILES, EDGE, S.BT), row // S.BG, row * 0
    if S.BLOCK:
        reader, left = own.first_reader + first, own.reader_count - first
        shift = _load_few(readers.shifts + reader, ahead, left, 0, S)
        first, ahead = first * 0, _load_few(readers.tokens + reader, ahead, left, FAR, S)
    return rows_at(own.place, first, ahead, step % S.HEAD_TILES * S.BG + row % S.BG, band, S), shift


@triton.jit
def _load_few(pointer: tl.tensor, ahead: tl.tensor, left: tl.tensor, other: tl.constexpr, S: tl.tuple) -> tl.tensor:
    """A value for each of a tile's tokens. Given a vector, each thread would load it for every row that it holds."""
    if S.BT > 4:
        values = tl.load(pointer + ahead, ahead < left, other)
    else:
        values = ahead
        for token in tl.static_range(S.BT):
            values = tl.where(ahead == token, tl.load(pointer + token, left > token, other), values)
    return values


@triton.jit
def seen_by(own: tl.tuple, rows: tl.tuple) -> tl.tensor:
    """The [keys, rows] mask of an edge."""
    return (own.key[:, None] >= rows.begin) & (own.key[:, None] < rows.end)
