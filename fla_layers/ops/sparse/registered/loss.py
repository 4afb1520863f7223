"""The loss that teaches an indexer to predict where attention goes.

Its scores would be too many to keep, so each piece's gradients are worked out along with its loss.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.sparse.pattern import flatten, narrow_pieces
from fla_layers.ops.sparse.records import Scoring
from fla_layers.ops.sparse.registered.scores import fresh_gradients, index_scoring
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.derivatives import check_computed, first_order_only
from fla_layers.runtime.dispatch import chosen_path, register_op

_HIDDEN = -1e30  # finite, so that a row without keys makes no NaN


def indexer_loss(indexer: Scoring, attention: Scoring, mask: Tensor | None, backend: str) -> Tensor:
    """The mean KL divergence over KV heads and the queries in `mask` [B, T]. Both scorings have the indexer's reach."""
    q, k = indexer.q, indexer.part.k
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, indexer.factors, k))
    total = _forward(*_operands(indexer, attention), mask, learns, backend)[0]
    queries = max(q.shape[0] * q.shape[1], 1) if mask is None else mask.sum().clamp_min(1)
    return total / (queries * max(k.shape[2], 1))


def deferred_indexer_losses(indexer: Scoring, attention: Scoring, backend: str) -> Tensor:
    """[B, T] zeros with the gradients of each query's divergence. All the work waits for the backward pass."""
    return _deferred(*_operands(indexer, attention), backend)


def _operands(indexer: Scoring, attention: Scoring) -> tuple[Any, ...]:
    _, q, weights, (k, _, pattern), scale = indexer
    target = [x.detach() for x in (attention.q, attention.factors, attention.part.k) if x is not None]
    return q, weights, k, *flatten(pattern), scale, target, attention.scale


@register_op("indexer_loss")
def _forward(
    q: Tensor, weights: Tensor | None, k: Tensor, tables: list[Tensor], numbers: list[int], scale: float,
    target: list[Tensor], target_scale: float, mask: Tensor | None, learns: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the summed loss and its gradients for q, weights and k, which are empty unless it `learns`.

    A floating `mask` weighs each query's gradients.
    """
    indexer = index_scoring(q, weights, k, tables, numbers, scale)
    target_q, lse, target_k = (x.contiguous() for x in target)
    attention = Scoring("softmax", target_q, lse, indexer.part._replace(k=target_k), target_scale)
    total, into, dk = _results(q, k, learns)
    with chosen_path("sparse", backend, q, *target, *indexer.part.tensors) as path:
        # Several tensors of a piece's size are alive at once.
        for piece in narrow_pieces(q, indexer.part, 2 * k.shape[2] * indexer.part.width):
            own, counted = indexer.narrow(piece), None if mask is None else piece.of(mask.contiguous())
            shares, scores = path.head_sums(attention.narrow(piece), 0.0), path.head_sums(own, _HIDDEN)
            losses, d_scores = path.divergence(shares, scores, None if counted is None else counted.bool())
            if counted is not None and counted.is_floating_point():
                d_scores.mul_(counted[..., None, None])
            total += losses.sum()
            if learns:
                path.head_sums_backward(own, d_scores, into.narrow(piece), dk)
    return total, *into, dk


def _results(q: Tensor, k: Tensor, learns: bool) -> tuple[Any, ...]:
    total = q.new_zeros((), dtype=accumulator_dtype(q.dtype))
    return total, *(fresh_gradients(q, k) if learns else fresh_gradients(q[:0], k[:0]))


@_forward.register_fake
def _(q: Tensor, weights: Tensor | None, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total, into, dk = _results(q, k, learns=rest[-2])
    return total, *into, dk


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtypes = [None if x is None else x.dtype for x in inputs[:3]]
    ctx.learns = inputs[-2]
    ctx.others = [[None] * len(inputs[3]), None, None, [None] * len(inputs[6]), None, None, None, None]
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_total: Tensor, *_: Any) -> tuple[Any, ...]:
    check_computed("indexer_loss", ctx.needs_input_grad, [ctx.learns] * 3)
    saved = ctx.saved_tensors

    def gradients() -> tuple[Tensor | None, ...]:
        pairs = zip(saved, ctx.dtypes, strict=True)
        return tuple(None if dtype is None else _scaled(x, d_total, dtype) for x, dtype in pairs)

    return *first_order_only("indexer_loss", gradients, d_total, *saved), *ctx.others


def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    # Without an axis, the factor would be rounded to half precision first.
    return torch.mul(x, factor[None], out=torch.empty_like(x, dtype=dtype))


_forward.register_autograd(_differentiate, setup_context=_save)


@register_op("deferred_indexer_losses")
def _deferred(
    q: Tensor, weights: Tensor | None, k: Tensor, tables: list[Tensor], numbers: list[int], scale: float,
    target: list[Tensor], target_scale: float, backend: str,
) -> Tensor:  # fmt: skip
    return _zeros(q)


@_deferred.register_fake
def _zeros(q: Tensor, *_: Any) -> Tensor:
    return q.new_zeros(q.shape[:2], dtype=accumulator_dtype(q.dtype))


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, weights, k, tables, ctx.numbers, ctx.scale, target, ctx.target_scale, ctx.backend = inputs
    ctx.save_for_backward(q, weights, k, *target, *tables)


def _differentiate_deferred(ctx: Any, d_losses: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    gradients = first_order_only("indexer_loss", lambda: _deferred_gradients(ctx, saved, d_losses), d_losses, *saved)
    return *gradients, [None] * len(saved[6:]), None, None, [None] * 3, None, None


def _deferred_gradients(ctx: Any, saved: tuple[Any, ...], d_losses: Tensor) -> tuple[Tensor | None, ...]:
    q, weights, k, *rest = (None if x is None else x.detach() for x in saved)
    target, tables = rest[:3], rest[3:]
    # The kernels round the scores' gradients to half precision, in which small factors would vanish.
    largest = F.pad(d_losses.flatten().abs(), (0, 1), value=torch.finfo(d_losses.dtype).tiny).max()
    operands = q, weights, k, tables, ctx.numbers, ctx.scale, target, ctx.target_scale
    _, *gradients = _forward(*operands, d_losses / largest, True, ctx.backend)
    factor = largest / max(gradients[2].shape[2], 1)
    pairs = zip(gradients, (q, weights, k), strict=True)
    return tuple(None if x is None else _scaled(gradient, factor, x.dtype) for gradient, x in pairs)


_deferred.register_autograd(_differentiate_deferred, setup_context=_save_operands)
