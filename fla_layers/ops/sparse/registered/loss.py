"""The loss that teaches an indexer to predict where attention goes.

Its scores would be too many to keep, so each piece's gradients are worked out along with its loss.
"""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops._common.backend import accumulator_dtype, chosen_path
from fla_layers.ops.sparse.reach import flatten, pieces
from fla_layers.ops.sparse.records import Scoring
from fla_layers.ops.sparse.registered.scores import fresh_gradients, index_scoring

_HIDDEN = -1e30  # finite, so that a row without keys makes no NaN


def indexer_loss(indexer: Scoring, attention: Scoring, mask: Tensor | None, backend: str) -> Tensor:
    """The mean KL divergence over KV heads and the queries in `mask` [B, T]. Both scorings have the indexer's reach."""
    _, q, weights, (k, _, reach), scale = indexer
    target = [x.detach() for x in (attention.q, attention.factors, attention.part.k) if x is not None]
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, weights, k))
    total = _forward(q, weights, k, *flatten(reach), scale, target, attention.scale, mask, learns, backend)[0]
    queries = max(q.shape[0] * q.shape[1], 1) if mask is None else mask.sum().clamp_min(1)
    return total / (queries * max(k.shape[2], 1))


@torch.library.custom_op("fla_layers::indexer_loss", mutates_args=())
def _forward(
    q: Tensor, weights: Tensor | None, k: Tensor, tables: list[Tensor], numbers: list[int], scale: float,
    target: list[Tensor], target_scale: float, mask: Tensor | None, learns: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the summed loss and its gradients for q, weights and k, which are empty unless it `learns`."""
    indexer = index_scoring(q, weights, k, tables, numbers, scale)
    target_q, lse, target_k = (x.contiguous() for x in target)
    attention = Scoring("softmax", target_q, lse, indexer.part._replace(k=target_k), target_scale)
    total, into, dk = _results(q, k, learns)
    with chosen_path("sparse", backend, q, *target, *indexer.part.tensors) as path:
        # Several tensors of a piece's size are alive at once.
        for piece in pieces(q, 2 * k.shape[2] * indexer.part.width):
            own, counted = indexer.narrow(piece), None if mask is None else piece.of(mask.contiguous())
            shares, scores = path.head_sums(attention.narrow(piece), 0.0), path.head_sums(own, _HIDDEN)
            losses, d_scores = path.divergence(shares, scores, counted)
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
    ctx.others = [[None] * len(inputs[3]), None, None, [None] * len(inputs[6]), None, None, None, None]
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_total: Tensor, *_: Any) -> tuple[Any, ...]:
    pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
    return *(None if dtype is None else _scaled(x, d_total, dtype) for x, dtype in pairs), *ctx.others


def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    # Without an axis, the factor would be rounded to half precision first.
    return torch.mul(x, factor[None], out=torch.empty_like(x, dtype=dtype))


_forward.register_autograd(_differentiate, setup_context=_save)
