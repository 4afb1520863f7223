"""Cuts the queries into tiles of neighbours, and finds the keys that each tile needs. A tile reads a key once."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from fla_layers.ops.sparse.pattern import FEW_SCORES, Part, Spans, listed_keys, piece_elements
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.sequences import boundaries_of, ranges

_MOST_QUERIES = 64


class Tiles(NamedTuple):
    """As many tiles as have a bounded number of scores together. An axis of KV heads may have size 1 for all."""

    queries: Tensor  # [tiles, m], in the flattened batch; a short tile repeats its last
    present: Tensor  # [tiles, m]
    keys: Tensor  # [tiles, kv_heads, n], in a contiguous [keys, kv_heads]
    counts: Tensor  # [tiles, kv_heads, m, n]: how often each query sees each key
    places: Tensor | None  # [tiles, kv_heads, m, slots]: where in `keys` a list's slot is; n for an empty slot

    def rows(self, x: Tensor) -> Tensor:
        """From [B, T, heads, D] to [tiles, kv_heads, m * group, D]: a KV head meets all its query heads at once."""
        x = x.flatten(0, 1)[self.queries].to(accumulator_dtype(x.dtype))
        return rearrange(x, "t m (h g) d -> t h (m g) d", h=self.keys.shape[1])

    def write_rows(self, x: Tensor, rows: Tensor, add: bool = False) -> None:
        own = rearrange(rows, "t h (m g) d -> t m (h g) d", m=self.queries.shape[1])[self.present]
        flat, index = x.flatten(0, 1), self.queries[self.present]
        flat[index] = (own + flat[index] if add else own).to(x.dtype)

    def read_keys(self, x: Tensor) -> Tensor:
        """From [B, keys, kv_heads, D] to [tiles, kv_heads, n, D]. What no query sees may hold NaN, and becomes 0."""
        keys = x.flatten(0, 2)[self.keys].to(accumulator_dtype(x.dtype))
        return keys.masked_fill_(~self.counts.any(2)[..., None], 0)

    def add_to_keys(self, total: Tensor, shares: Tensor) -> None:
        shares = shares.masked_fill_(~self.counts.any(2)[..., None], 0)
        total.flatten(0, 2).index_add_(0, self.keys.flatten(), shares.flatten(0, 2))

    def by_query(self, scores: Tensor) -> Tensor:
        """A view of [tiles, kv_heads, m * group, n] as [tiles, kv_heads, m, group, n]."""
        return scores.unflatten(2, (self.queries.shape[1], -1))

    def hide(self, scores: Tensor, value: float) -> Tensor:
        self.by_query(scores).masked_fill_((self.counts == 0)[:, :, :, None], value)
        return scores

    def repeat(self, weights: Tensor) -> Tensor:
        """A key that a list names twice weighs twice."""
        if self.places is not None:
            self.by_query(weights).mul_(self.counts[:, :, :, None])
        return weights


def tiles_of(q: Tensor, part: Part) -> Iterator[Tiles]:
    """Leaves out the tiles that see nothing."""
    if not q.shape[:3].numel() or not part.k.shape[:3].numel() or not part.width:
        return
    spans, budget = Spans.of(q, part), piece_elements(q.device) // 2
    listed = part.pattern.slots or part.k.shape[1]
    widest = int((spans.end - spans.begin).max())
    size = _MOST_QUERIES
    while size > 1 and size * q.shape[2] * max(min(widest + size, size * listed), part.pattern.slots) > budget:
        size //= 2
    order, firsts, sizes = _neighbours(spans, size)
    widths = (spans.end[order[firsts + sizes - 1]] - spans.begin[order[firsts]]).minimum(sizes * listed)
    least_width = max(part.pattern.slots, q.shape[3])
    for size, tiles in _of_similar_shape(torch.stack([firsts, sizes, widths], 1), least_width, q.shape[2]):
        per_key = max(size * q.shape[2], part.k.shape[2] * max(q.shape[3], part.values.shape[3]))
        start, sorted_widths, rank = 0, tiles[:, 2].tolist(), torch.arange(size, device=q.device)
        while start < len(sorted_widths) and sorted_widths[start] > 0:
            count = max(budget // (per_key * max(sorted_widths[start], least_width)), 1)
            first, own_size, _ = tiles[start : start + count].split(1, 1)
            queries = order[first + rank.minimum(own_size - 1)]
            yield _with_keys(queries, rank < own_size, spans, part, sorted_widths[start])
            start += count


def _neighbours(spans: Spans, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """An order of the queries, and the start and size in it of each tile. A tile's keys count from one origin."""
    group, order = (spans.sequence * (spans.origin.max() + 1) + spans.origin).sort(stable=True)
    sizes = group.unique_consecutive(return_counts=True)[1]
    if int(sizes.max()) <= most:
        return order, sizes.cumsum(0) - sizes, sizes
    tiles = (sizes + most - 1) // most
    firsts = boundaries_of(sizes)[:-1].repeat_interleave(tiles) + most * ranges(torch.zeros_like(tiles), tiles)
    return order, firsts, firsts.diff(append=firsts.new_full((1,), len(order)))


def _of_similar_shape(tiles: Tensor, least_width: int, heads: int) -> Iterator[tuple[int, Tensor]]:
    """Groups rows of (start, size, width): padded to one shape, short sequences would cost as much as long ones.

    Yields each group's largest size, and its tiles from the widest down.
    """
    tiles = tiles[tiles[:, 2].argsort(descending=True, stable=True)]
    _, size, width = tiles.amax(0).tolist()
    excess = len(tiles) * size * max(width, least_width) - FEW_SCORES // heads
    sizes, widths = tiles[:, 1], tiles[:, 2].clamp_min(least_width)
    if excess <= 0 or excess <= 2 * int((sizes * widths).sum()):
        yield size, tiles
        return
    size_class, width_class = ((x.float().log2() / 2).ceil().long() for x in (sizes, widths))  # powers of 4
    shapes = size_class * 32 + width_class
    for shape in shapes.unique().tolist():
        alike = tiles[shapes == shape]
        yield int(alike[:, 1].max()), alike


def _with_keys(queries: Tensor, present: Tensor, spans: Spans, part: Part, width: int) -> Tiles:
    begin, end = spans.begin[queries][:, None, :, None], (spans.end[queries] * present)[:, None, :, None]
    if part.pattern.blocks is None:
        keys, places = begin[:, :, 0] + torch.arange(width, device=queries.device), None
        counts = (keys[:, :, None] >= begin) & (keys[:, :, None] < end)
    else:
        keys, places = _union(part.pattern.lists[queries].transpose(1, 2), part.pattern.block_size, end)
        counts = places.new_zeros(*places.shape[:3], keys.shape[2] + 1, dtype=torch.int32)
        counts = counts.scatter_add_(3, places, counts.new_ones(()).expand_as(places))[..., :-1]
    heads, last = part.k.shape[2], part.k.shape[:2].numel() - 1
    keys = (spans.origin[queries[:, :1, None]] + keys * part.pattern.band.dilation).clamp(0, last)
    return Tiles(queries, present, keys * heads + torch.arange(heads, device=keys.device)[:, None], counts, places)


def _union(lists: Tensor, size: int, end: Tensor) -> tuple[Tensor, Tensor]:
    """For [tiles, kv_heads, m, top_k] blocks: the keys of the distinct ones, and the place of each slot among them."""
    seen = listed_keys(lists, size, end)[1]
    blocks, order = lists.long().where(seen[..., ::size], 0).flatten(2).sort()
    ranks = (blocks.diff(prepend=blocks[..., :1]) > 0).cumsum(2)
    distinct = blocks.new_zeros(*blocks.shape[:2], int(ranks.max()) + 1).scatter_(2, ranks, blocks)
    keys = listed_keys(distinct, size, end[:, :, 0])[0]
    places = listed_keys(torch.empty_like(ranks).scatter_(2, order, ranks).view(lists.shape), size, end)[0]
    return keys, places.where(seen, keys.shape[2])
