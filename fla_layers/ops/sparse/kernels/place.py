"""The kernels' side of `SparsePattern`: where a sequence lies, and what its tokens see.

With a dilation, a `Place` is one remainder's share of a sequence, and counts only its tokens. Whatever the tables hold,
every address lies inside its tensor.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_layers.ops.attention.kernels.layout import load_vectors
from fla_layers.ops.sparse import pattern
from fla_layers.runtime.locate import clip, locate_sequence

FAR = tl.constexpr(pattern.FAR)


class Place(NamedTuple):
    head: tl.tensor
    first_query: tl.tensor  # in the flattened batch
    queries: tl.tensor
    lead: tl.tensor
    first_key: tl.tensor
    stored_keys: tl.tensor
    keys: tl.tensor


class Rows(NamedTuple):
    """Each is one query head of one token."""

    group: tl.tensor  # its token and KV head, in a contiguous [tokens, H]
    index: tl.tensor  # itself, in a contiguous [tokens, H, G]
    present: tl.tensor
    begin: tl.tensor  # the keys of its band
    end: tl.tensor


@triton.jit
def locate(
    sequence: tl.tensor, remainder: tl.tensor, head: tl.tensor,
    tables: tl.tuple, band: tl.tuple, queries: tl.tensor, keys: tl.tensor,
) -> tl.tuple:  # fmt: skip
    first_query, end_query = locate_sequence(sequence, tables.query_boundaries, queries)
    first_key, end_key = locate_sequence(sequence, tables.key_boundaries, keys)
    used = end_key - first_key
    if tables.used_keys is not None:
        used = clip(tl.load(tables.used_keys + sequence), 0, used)
    lead = remainder
    if tables.leads is not None:
        lead += clip(tl.load(tables.leads + sequence), 0, FAR).to(tl.int32)
    phase = lead % band.dilation
    return Place(
        head,
        first_query + remainder,
        tl.cdiv((end_query - first_query).to(tl.int32) - remainder, band.dilation),
        lead // band.dilation,
        first_key + phase,
        tl.cdiv((end_key - first_key).to(tl.int32) - phase, band.dilation),
        tl.cdiv(used.to(tl.int32) - phase, band.dilation),
    )


@triton.jit
def rows_at(
    place: tl.tuple, first: tl.tensor, ahead: tl.tensor, member: tl.tensor, band: tl.tuple, S: tl.tuple
) -> tl.tuple:
    """Of the tokens `first + ahead`. `member` counts the query heads of the place's KV head."""
    present, position = (ahead < place.queries - first) & (member < S.G), place.lead + first + ahead
    begin = tl.maximum(tl.minimum(position - band.behind, place.keys - band.least), 0)
    end = tl.minimum(tl.maximum((position + band.ahead) // band.rate, band.least), place.keys)
    base, offset = (place.first_query + first * band.dilation) * S.H + place.head, _offset(ahead, band, S)
    return Rows(base + offset, base * S.G + (offset * S.G + member), present, begin, tl.where(present, end, 0))


@triton.jit
def tokens_that_see(place: tl.tuple, key: tl.tensor, band: tl.tuple) -> tl.tuple:
    """The inverse of `rows_at`: the first token whose band holds `key`, and the one past the last."""
    first = tl.where(key < band.least, 0, (key.to(tl.int64) + 1) * band.rate - band.ahead - place.lead)
    end = tl.where(key >= place.keys - band.least, place.queries, key + band.behind + 1 - place.lead)
    return clip(first, 0, place.queries).to(tl.int32), clip(end, 0, place.queries).to(tl.int32)


@triton.jit
def key_index(place: tl.tuple, first: tl.tensor, ahead: tl.tensor, band: tl.tuple, S: tl.tuple) -> tl.tensor:
    """Of the keys `first + ahead`, in a contiguous [keys, H]."""
    return (place.first_key + first * band.dilation) * S.H + place.head + _offset(ahead, band, S)


@triton.jit
def _offset(ahead: tl.tensor, band: tl.tuple, S: tl.tuple) -> tl.tensor:
    """Kept apart from a tile's first token, so that this 64-bit arithmetic on vectors can leave the loop."""
    return ahead.to(tl.int64) * band.dilation * S.H


@triton.jit
def load_pair(k: tl.tensor, v: tl.tensor, index: tl.tensor, present: tl.tensor, S: tl.tuple) -> tl.tuple:
    """Tiles of keys and values. Without `v`, one tile serves as both."""
    key_tile = load_vectors(k + index * S.K, present, S.K, S.BD)
    return key_tile, key_tile if v is None else load_vectors(v + index * S.V, present, S.V, S.BD)


@triton.jit
def load_either(is_first: tl.tensor, first: tl.tensor, second: tl.tensor, rows: tl.tuple, S: tl.tuple) -> tl.tensor:
    """A tile whose rows each come from one of two tensors like q."""
    channel = tl.arange(0, S.BD)
    at, inside = rows.index[:, None] * S.K + channel, rows.present[:, None] & (channel < S.K)
    if S.NVIDIA:
        # Between whole rows of pointers: after a choice between their starts, Triton 3.9 loads two bytes at a time.
        tile = tl.load(tl.where(is_first[:, None], first + at, second + at), inside, 0.0)
    else:  # Triton 3.6 cannot choose between pointers into two tensors there
        tile = tl.load(first + at, inside & is_first[:, None], 0.0)
        tile += tl.load(second + at, inside & ~is_first[:, None], 0.0)
    return tile
