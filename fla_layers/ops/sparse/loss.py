"""The loss that teaches an indexer to predict where attention goes.

Its scores would be too many to keep, so each piece's gradients are worked out along with its loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops.sparse.pattern import narrow_pieces
from fla_layers.ops.sparse.plan import new_gradients, path_for, with_placing
from fla_layers.ops.sparse.records import QueryGradients, Scoring
from fla_layers.runtime.backend import accumulator_dtype, needs_gradient
from fla_layers.runtime.derivatives import check_computed
from fla_layers.runtime.op import define_op

_HIDDEN = -1e30  # finite, so that a row without keys makes no NaN


class Loss(NamedTuple):
    indexer: Scoring
    q: Tensor  # from here on the attention's, which is held fixed
    lse: Tensor
    k: Tensor
    scale: float
    backend: str
    mask: Tensor | None = None  # [B, T]; a floating one weighs each query's gradients
    learns: bool = True  # otherwise the gradients are empty


def indexer_loss(indexer: Scoring, attention: Scoring, mask: Tensor | None, backend: str) -> Tensor:
    """The mean KL divergence over KV heads and the queries in `mask` [B, T], under the indexer's pattern."""
    q, k = indexer.q, indexer.part.k
    total = _total(Loss(indexer, *_target(attention), backend, mask, needs_gradient(q, indexer.factors, k)))[0]
    queries = max(q.shape[0] * q.shape[1], 1) if mask is None else mask.sum().clamp_min(1)
    return total / (queries * max(k.shape[2], 1))


def deferred_indexer_losses(indexer: Scoring, attention: Scoring, backend: str) -> Tensor:
    """[B, T] zeros with the gradients of each query's divergence. All the work waits for the backward pass."""
    return _deferred(Loss(indexer, *_target(attention), backend))


def _target(attention: Any) -> tuple[Tensor, Tensor, Tensor, float]:
    return attention.q.detach(), attention.factors.detach(), attention.part.k.detach(), attention.scale


def _bind_total(inputs: Loss) -> Callable[[Loss], tuple[Tensor, ...]]:
    path = path_for(inputs.backend, inputs.indexer.q, inputs.indexer.part, inputs.q, inputs.k)

    def run(inputs: Loss) -> tuple[Tensor, ...]:
        indexer, q, lse, k, scale, _, mask, learns = inputs
        attention = Scoring("softmax", q, lse, indexer.part._replace(k=k), scale)
        total, dq, d_weights, dk = _new_results(inputs)
        # Several tensors of a piece's size are alive at once.
        for piece in narrow_pieces(q, indexer.part, 2 * k.shape[2] * indexer.part.width):
            own, counted = indexer.narrow(piece), None if mask is None else piece.of(mask)
            shares, scores = path.head_sums(attention.narrow(piece), 0.0), path.head_sums(own, _HIDDEN)
            losses, d_scores = path.divergence(shares, scores, None if counted is None else counted.bool())
            if counted is not None and counted.is_floating_point():
                d_scores.mul_(counted[..., None, None])
            total += losses.sum()
            if learns:
                path.head_sums_backward(own, d_scores, QueryGradients(dq, d_weights).narrow(piece), dk)
        return total, dq, d_weights, dk

    return run


def _new_results(inputs: Loss) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The summed loss, and its gradients for the indexer's queries, weights and keys."""
    q, k = inputs.indexer.q, inputs.indexer.part.k
    total = q.new_zeros((), dtype=accumulator_dtype(q.dtype))
    return total, *(new_gradients(q, k) if inputs.learns else new_gradients(q[:0], k[:0]))


def _save_gradients(inputs: Loss, results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    _, q, weights, part, _ = inputs.indexer
    return results[1:], [None if x is None else x.dtype for x in (q, weights, part.k)], inputs.learns


def _scale_gradients(saved: tuple[Any, ...], factor: Tensor, *_: None) -> list[tuple[Any, ...]]:
    gradients, dtypes, learns = saved
    check_computed("indexer_loss", [True], [learns])
    # Without an axis, the factor would be rounded to half precision first.
    dq, d_weights, dk = (
        None if dtype is None else torch.mul(x, factor[None], out=torch.empty_like(x, dtype=dtype))
        for x, dtype in zip(gradients, dtypes, strict=True)
    )
    return [(None, dq, d_weights, [dk])]


def _zeros(inputs: Loss) -> Tensor:
    return inputs.q.new_zeros(inputs.q.shape[:2], dtype=accumulator_dtype(inputs.q.dtype))


def _deferred_gradients(inputs: Loss, d_losses: Tensor) -> list[tuple[Any, ...]]:
    # The kernels round the scores' gradients to half precision, in which small factors would vanish.
    largest = F.pad(d_losses.flatten().abs(), (0, 1), value=torch.finfo(d_losses.dtype).tiny).max()
    results = _total(inputs._replace(mask=d_losses / largest))
    return _scale_gradients(_save_gradients(inputs, results), largest / max(inputs.k.shape[2], 1))


_total = define_op(
    "indexer_loss", plan=partial(with_placing, _bind_total), fake=_new_results, save=_save_gradients,
    backward=_scale_gradients,
)  # fmt: skip
_deferred = define_op("deferred_indexer_losses", plan=lambda _: _zeros, fake=_zeros, backward=_deferred_gradients)
