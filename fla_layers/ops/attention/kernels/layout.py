"""Where a group's queries and keys lie in memory.

`tables` is a `launches.Tables`. `k` and `v` are each a pointer and the strides of its first three axes.
Whatever the tables hold, every address lies inside its tensor.
"""

import triton
import triton.language as tl

from fla_layers.runtime.locate import clip, locate_sequence

LENGTHS = ["groups", "queries", "keys", "pages", "window"]  # the arguments that stay out of the compile key


@triton.jit
def locate_group(
    group: tl.tensor, tables: tl.tuple, queries: tl.tensor, keys: tl.tensor, PAGE: tl.constexpr
) -> tl.tuple:
    """Returns the first query, the number of queries, the first key, and the numbers of keys stored and used."""
    first_query, end_query = locate_sequence(group, tables.query_boundaries, queries)
    if PAGE is None:
        first_key, end_key = locate_sequence(group, tables.key_boundaries, keys)
    else:
        first_key = group * 0
        end_key = clip(tl.load(tables.key_boundaries + group + 1) - tl.load(tables.key_boundaries + group), 0, keys)
    stored = end_key - first_key
    used = stored
    if tables.used_keys is not None:
        used = clip(tl.load(tables.used_keys + group), 0, stored)
    return first_query, (end_query - first_query).to(tl.int32), first_key, stored.to(tl.int32), used.to(tl.int32)


@triton.jit
def head_of_keys(x: tl.tuple, group: tl.tensor, first_key: tl.tensor, head: tl.tensor, tables: tl.tuple) -> tl.tuple:
    """Narrows k or v to one head of one group: a pointer, and the strides of pages and of keys."""
    pointer, outer_stride, key_stride, head_stride = x
    pointer += head.to(tl.int64) * head_stride
    if tables.key_boundaries is None:
        pointer += group * outer_stride
    else:
        pointer += first_key * key_stride
    return pointer, outer_stride, key_stride


@triton.jit
def load_pages(
    tables: tl.tuple, group: tl.tensor, key: tl.tensor, present: tl.tensor, keys: tl.tensor, pages: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The page of each key. `present` is None where all keys are."""
    entry = tables.pages + group * (keys // PAGE) + key // PAGE
    page = tl.load(entry) if present is None else tl.load(entry, present, 0)
    return tl.minimum(tl.maximum(page, 0), pages - 1)


@triton.jit
def load_keys(
    x: tl.tuple, start: tl.tensor, page: tl.tensor, present: tl.tensor,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The [BN, BD] tile from key `start` of what `head_of_keys` returned."""
    pointer, page_stride, key_stride = x
    key = tl.arange(0, BN)
    if PAGE is None:
        pointers = pointer + start.to(tl.int64) * key_stride + key * key_stride
    elif BN % PAGE == 0:
        pointers = pointer + page.to(tl.int64) * page_stride + key % PAGE * key_stride
    else:
        pointers = pointer + page.to(tl.int64) * page_stride + ((start + key) % PAGE).to(tl.int64) * key_stride
    return load_vectors(pointers, present, WIDTH, BD)


@triton.jit
def row_index(first_query: tl.tensor, head: tl.tensor, row: tl.tensor, H: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Of each row, in a contiguous [tokens, H * G]."""
    return (first_query * H + head) * G + ((row // G).to(tl.int64) * (H * G) + row % G)


@triton.jit
def load_vectors(pointers: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, BD: tl.constexpr) -> tl.tensor:
    """A vector of WIDTH from each pointer, padded with zeros. `present` is None where all are."""
    channel = tl.arange(0, BD)[None, :]
    if present is None:
        tile = tl.load(pointers[:, None] + channel, channel < WIDTH, 0.0)
    else:
        tile = tl.load(pointers[:, None] + channel, present[:, None] & (channel < WIDTH), 0.0)
    return tile


@triton.jit
def store_vectors(pointers: tl.tensor, tile: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointers[:, None] + channel, tile, present[:, None] & (channel < WIDTH))
