"""Where a group's queries and keys lie in memory.

`tables` is a `launches.Tables`. `k` and `v` are each a pointer and the strides of its first three axes.
Whatever the tables hold, every address lies inside its tensor.
"""

import triton
import triton.language as tl

from fla_layers.runtime.locate import clip, locate_sequence

LENGTHS = ["groups", "queries", "keys", "pages", "window"]  # the arguments that stay out of the compile key
_SLICE = tl.constexpr(64)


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
def locate_keys(x: tl.tuple, start: tl.tensor, page: tl.tensor, PAGE: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """Pointers to BN vectors, from key `start` of what `head_of_keys` returned."""
    pointer, page_stride, key_stride = x
    key = tl.arange(0, BN)
    if PAGE is None:
        pointers = pointer + start.to(tl.int64) * key_stride + key * key_stride
    elif BN % PAGE == 0:
        pointers = pointer + page.to(tl.int64) * page_stride + key % PAGE * key_stride
    else:
        pointers = pointer + page.to(tl.int64) * page_stride + ((start + key) % PAGE).to(tl.int64) * key_stride
    return pointers


@triton.jit
def row_index(first_query: tl.tensor, head: tl.tensor, row: tl.tensor, H: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Of each row, in a contiguous [tokens, H * G]."""
    return (first_query * H + head) * G + ((row // G).to(tl.int64) * (H * G) + row % G)


@triton.jit
def load_vectors(pointers: tl.tensor, present: tl.tensor, width: tl.tensor, BD: tl.constexpr) -> tl.tensor:
    """A vector of `width` from each pointer, padded with zeros. `present` is None where all are."""
    channel = tl.arange(0, BD)[None, :]
    if present is None:
        tile = tl.load(pointers[:, None] + channel, channel < width, 0.0)
    else:
        tile = tl.load(pointers[:, None] + channel, present[:, None] & (channel < width), 0.0)
    return tile


@triton.jit
def products_of(
    a: tl.tensor, a_at: tl.tensor, a_present: tl.tensor, b: tl.tensor, b_at: tl.tensor, b_present: tl.tensor,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`a @ b.T`, for tiles that come with the pointers and mask that `load_vectors` read them by.

    The widest float32 tiles fit neither the registers nor a small card's shared memory. Their vectors are read again,
    a slice at a time, and the compiler drops the whole tiles unless something else uses them.
    """
    if a.dtype == tl.float32 and a.shape[1] > 256:
        products = tl.zeros([a.shape[0], b.shape[0]], tl.float32)
        for first in range(0, WIDTH, _SLICE):
            a_slice = load_vectors(a_at + first, a_present, WIDTH - first, _SLICE)
            b_slice = load_vectors(b_at + first, b_present, WIDTH - first, _SLICE)
            products = tl.dot(a_slice, tl.trans(b_slice), products, input_precision=PRECISION)
    else:
        products = tl.dot(a, tl.trans(b), input_precision=PRECISION)
    return products


@triton.jit
def store_vectors(pointers: tl.tensor, tile: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointers[:, None] + channel, tile, present[:, None] & (channel < WIDTH))
