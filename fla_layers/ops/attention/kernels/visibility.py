"""Which keys a query sees, and the order in which a program visits the tiles that hold them.

A walk has two loops: one over the inner tiles, which need no mask, and one over the edge tiles on both sides of them.
"""

import triton
import triton.language as tl

FAR = tl.constexpr(2**30)  # past any position


@triton.jit
def visible_keys(
    token: tl.tensor, first_query: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    window: tl.tensor, later_keys: tl.tensor, CAUSAL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The first key that each token of a group sees, and the one past its last."""
    end = key_count - query_count + token + 1 if CAUSAL else key_count + token * 0
    end = tl.where(token < query_count, tl.maximum(end, 0), 0)
    if window is None:
        begin = token * 0
    elif later_keys is None:
        begin = tl.maximum(end - window, 0)
    else:
        taken = tl.minimum(tl.maximum(tl.load(later_keys + first_query + token, token < query_count, 0), 0), window)
        begin = tl.maximum(end - (window - taken.to(tl.int32)), 0)
    return begin, end


@triton.jit
def key_range(begin: tl.tensor, end: tl.tensor, present: tl.tensor, window: tl.tensor) -> tl.tuple:
    """Sums up `visible_keys` for a tile: the keys that any row sees, then those that all rows see."""
    if window is None:
        any_begin, all_begin = 0, 0
    else:
        any_begin, all_begin = tl.min(tl.where(begin < end, begin, FAR)), tl.max(begin)
    return any_begin, tl.max(end), all_begin, tl.min(tl.where(present, end, FAR))


@triton.jit
def seen_by_any(key: tl.tensor, ranges: tl.tuple) -> tl.tensor:
    any_begin, any_end, _, _ = ranges
    return (key >= any_begin) & (key < any_end)


@triton.jit
def row_range(
    first_key: tl.tensor, end_key: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    window: tl.tensor, later_keys: tl.tensor, G: tl.constexpr, CAUSAL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The rows that see any key of a tile, then rows that see all of them."""
    any_begin, any_end, all_begin, all_end = 0, query_count, 0, query_count
    if CAUSAL:
        lead = key_count - query_count  # token t is aligned with key t + lead
        any_begin = tl.minimum(tl.maximum(first_key - lead, 0), query_count)
        all_begin = tl.minimum(tl.maximum(end_key - 1 - lead, 0), query_count)
        if window is not None:
            any_end = tl.minimum(tl.maximum(end_key - 1 - lead + window, 0), query_count)
            all_end = tl.minimum(tl.maximum(first_key - lead + window, 0), query_count)
    if window is not None and (later_keys is not None or not CAUSAL):
        all_end = 0
    return any_begin * G, tl.where(first_key < end_key, any_end, 0) * G, all_begin * G, all_end * G


@triton.jit
def plan_walk(ranges: tl.tuple, split: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Returns (first tile, first inner tile, inner tiles, edge tiles) for one of `splits` equal parts of a range."""
    any_begin, any_end, all_begin, all_end = ranges
    first, end = any_begin // SIZE, tl.cdiv(any_end, SIZE)
    share = tl.cdiv(tl.maximum(end - first, 0), splits)
    first += split * share
    end = tl.maximum(tl.minimum(end, first + share), first)
    first_inner = tl.minimum(tl.maximum((all_begin + SIZE - 1) // SIZE, first), end)
    inner = tl.minimum(tl.maximum(all_end // SIZE, first_inner), end) - first_inner
    return first, first_inner, inner, end - first - inner


@triton.jit
def steps_of(walk: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    _, _, inner, edges = walk
    return edges if EDGE else inner


@triton.jit
def tile_start(walk: tl.tuple, step: tl.tensor, EDGE: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    first, first_inner, inner, _ = walk
    tile = first + step + tl.where(first + step < first_inner, 0, inner) if EDGE else first_inner + step
    return tile * SIZE
