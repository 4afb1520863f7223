"""The ops that choose. They return integers, and so have no gradients."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.sparse.pattern import Part, Spans, flatten, narrow_pieces
from fla_layers.ops.sparse.registered.scores import index_scoring
from fla_layers.runtime.dispatch import chosen_path, register_op


def select_entries(q: Tensor, weights: Tensor, part: Part, k: int, backend: str) -> Tensor:
    """[B, T, 1, k]: the keys in reach with the best lightning scores."""
    return _select_entries(q.detach(), weights.detach(), part.k.detach(), *flatten(part.pattern), k, backend)


def select_blocks(q: Tensor, part: Part, size: int, k: int, backend: str) -> Tensor:
    """[B, T, heads, k]: a query's own block, then the earlier ones with the highest peaks."""
    return _select_blocks(q.detach(), part.k.detach(), *flatten(part.pattern), size, k, backend)


@register_op("select_entries")
def _select_entries(
    q: Tensor, weights: Tensor, keys: Tensor, tables: list[Tensor], numbers: list[int], k: int, backend: str
) -> Tensor:
    scoring = index_scoring(q, weights, keys, tables, numbers, 1.0)
    chosen, counts = q.new_empty(*q.shape[:2], 1, k, dtype=torch.int32), Spans.of(q, scoring.part).end
    with chosen_path("sparse", backend, q, *scoring.part.tensors) as path:
        for piece in narrow_pieces(q, scoring.part, max(scoring.part.width, 4 * k)):
            scores = path.head_sums(scoring.narrow(piece), None).flatten(0, 2)
            piece.of(chosen).flatten(0, 2).copy_(path.top_k(scores, counts[piece.start : piece.stop], k))
    return chosen


@register_op("select_blocks")
def _select_blocks(
    q: Tensor, keys: Tensor, tables: list[Tensor], numbers: list[int], size: int, k: int, backend: str
) -> Tensor:
    scoring = index_scoring(q, None, keys, tables, numbers, 1.0)
    local = ((Spans.of(q, scoring.part).end - 1) // size).view(*q.shape[:2], 1).expand(q.shape[:3]).contiguous()
    chosen = q.new_full((*q.shape[:3], k), -1, dtype=torch.int32)
    chosen[..., 0] = local
    with chosen_path("sparse", backend, q) as path:
        if k == 1 or scoring.part.width <= size:
            return chosen
        for piece in narrow_pieces(q, scoring.part, q.shape[2] * max(scoring.part.width // size, 4 * k)):
            own = scoring.narrow(piece)
            if own.part.width <= size:
                continue
            peaks = path.block_peaks(own.q, own.part, size).flatten(0, 2)
            piece.of(chosen).flatten(0, 2)[:, 1:] = path.top_k(peaks, piece.of(local).flatten(), k - 1)
    return chosen


@register_op("top_k")
def top_k(scores: Tensor, counts: Tensor, k: int, backend: str) -> Tensor:
    """[rows, k], from the first `counts` columns of each row."""
    with chosen_path("sparse", backend, scores) as path:
        return path.top_k(scores.contiguous(), counts.contiguous(), k).contiguous()


@register_op("block_argmax")
def block_argmax(scores: Tensor, counts: Tensor, size: int, blocks: int, backend: str) -> Tensor:
    """[rows, blocks]: the best column of each block among the row's first `counts`, or -1."""
    with chosen_path("sparse", backend, scores) as path:
        return path.block_argmax(scores.contiguous(), counts.contiguous(), size)


@register_op("block_positions")
def block_positions(blocks: Tensor, ends: Tensor, size: int, length: int, backend: str) -> tuple[Tensor, Tensor]:
    """[rows, k * size] positions clamped into `length`, and whether each comes before its row's end."""
    with chosen_path("sparse", backend, blocks) as path:
        return path.block_positions(blocks.contiguous(), ends.contiguous(), size, length)


@_select_entries.register_fake
def _(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], 1, rest[-2], dtype=torch.int32)


@_select_blocks.register_fake
def _(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], rest[-2], dtype=torch.int32)


@top_k.register_fake
def _(scores: Tensor, counts: Tensor, k: int, backend: str) -> Tensor:
    return scores.new_empty(scores.shape[0], k, dtype=torch.int32)


@block_argmax.register_fake
def _(scores: Tensor, counts: Tensor, size: int, blocks: int, backend: str) -> Tensor:
    return scores.new_empty(scores.shape[0], blocks, dtype=torch.int64)


@block_positions.register_fake
def _(blocks: Tensor, ends: Tensor, size: int, length: int, backend: str) -> tuple[Tensor, Tensor]:
    shape = blocks.shape[0], blocks.shape[1] * size
    return blocks.new_empty(shape, dtype=torch.int32), blocks.new_empty(shape, dtype=torch.bool)
