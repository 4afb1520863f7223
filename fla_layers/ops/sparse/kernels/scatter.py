"""Adds each query's share to the gradients of the keys on its list, with atomics.

Under `torch.use_deterministic_algorithms` every share gets a row of its own, and `index_add_` sums them in order.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.sparse.pattern import Part, Piece, Spans, listed_keys, pieces
from fla_layers.ops.sparse.tiles import choose_scatter_tile
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.gpu import ceil_div, next_power_of_2
from fla_layers.runtime.launch import Launch


class Product(NamedTuple):
    """A slot's share is the sum over its KV head's query heads of factor times vector."""

    factors: Tensor  # [B, T, heads, slots]; may hold anything in a slot without a key
    vectors: Tensor  # [B, T, heads, D]


@triton.jit
def scatter_kernel(
    total: tl.tensor, targets: tl.tensor, scaled: tl.tuple, scale: tl.tensor, plain: tl.tuple, slots: tl.tensor,
    G: tl.constexpr, D: tl.constexpr, BG: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    group = (tl.program_id(0) // tl.cdiv(D, BD)).to(tl.int64)
    channel = tl.program_id(0) % tl.cdiv(D, BD) * BD + tl.arange(0, BD)
    for first in range(0, G, BG):
        member = first + tl.arange(0, BG)
        row, inside = group * G + member, (member < G)[:, None] & (channel < D)
        scaled_vectors = tl.load(scaled.vectors + row[:, None] * D + channel, inside, 0.0)
        if plain is not None:
            plain_vectors = tl.load(plain.vectors + row[:, None] * D + channel, inside, 0.0)
        for start in range(0, slots, BN):
            slot = start + tl.arange(0, BN)
            source, filled = row * slots + slot[:, None], (slot < slots)[:, None] & (member < G)
            share = tl.dot(tl.load(scaled.factors + source, filled, 0.0), scaled_vectors, input_precision=PRECISION)
            share *= scale
            if plain is not None:
                factors = tl.load(plain.factors + source, filled, 0.0)
                share = tl.dot(factors, plain_vectors, share, input_precision=PRECISION)
            target = tl.load(targets + group * slots + slot, slot < slots, -1)[:, None]
            tl.atomic_add(total + target * D + channel, share, (target >= 0) & (channel < D), sem="relaxed")


def scatter_targets(q: Tensor, part: Part) -> Tensor:
    """[queries, kv_heads, slots]: places in a contiguous [keys, kv_heads], or -1."""
    spans, heads = Spans.of(q, part), part.k.shape[2]
    keys, seen = listed_keys(part.pattern.lists, part.pattern.block_size, spans.end[:, None, None])
    first = spans.origin[:, None, None] * heads + torch.arange(heads, device=q.device)[:, None]
    return torch.add(first, keys, alpha=heads).where(seen, -1)


def bind_scatter(q: Tensor, x: Tensor, part: Part) -> Callable[..., None]:
    """For the gradient of `x`, the part's keys or its values, in a float32 `total` of that shape."""
    kv_heads, size = x.shape[2:]
    heads = q.shape[2] // kv_heads
    tile, channels = choose_scatter_tile(next_power_of_2(heads), size, q.dtype)
    launch = Launch(
        scatter_kernel, q.shape[:2].numel() * kv_heads * ceil_div(size, channels), q.device, slots=part.width, G=heads,
        D=size, BG=tile.rows, BN=tile.keys, BD=channels, PRECISION=matmul_precision(q), num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip

    def add(total: Tensor, targets: Tensor, scaled: Product, scale: float, plain: Product | None) -> None:
        if not torch.are_deterministic_algorithms_enabled():
            launch(total, targets, scaled, scale, plain)
            return
        total, own_row = total.flatten(0, 2), torch.arange(targets.numel(), device=total.device).view_as(targets)
        shares, seen = total.new_zeros(own_row.numel(), size), targets >= 0
        launch(shares, own_row.where(seen, -1), scaled, scale, plain)
        # The zeros of empty slots are spread out, since the shares of one key are summed one after another.
        total.index_add_(0, targets.where(seen, own_row % len(total)).flatten(), shares)

    return add


def scatter_pieces(q: Tensor, part: Part) -> Iterator[Piece]:
    per_slot = max(q.shape[2], 16 * part.k.shape[2])  # the factors, or the index tables
    if torch.are_deterministic_algorithms_enabled():
        per_slot = max(per_slot, part.k.shape[2] * max(q.shape[3], part.values.shape[3]))
    return pieces(q, per_slot * part.width)
