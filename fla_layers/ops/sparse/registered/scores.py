"""All index scores at once, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.sparse.pattern import FAR, Part, flatten, unflatten
from fla_layers.ops.sparse.records import QueryGradients, Scoring
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.dispatch import chosen_path, register_op


def index_scores(q: Tensor, weights: Tensor, part: Part, scale: float, backend: str) -> Tensor:
    """[B, T, kv_heads, keys], with -inf for the keys out of reach."""
    return _forward(q, weights, part.k, *flatten(part.pattern), scale, backend)


def index_scoring(
    q: Tensor, weights: Tensor | None, k: Tensor, tables: list[Tensor], numbers: list[int], scale: float
) -> Scoring:
    """From an op's arguments. With weights it is the lightning indexer's, and without them MiniMax's."""
    part = Part(k, None, unflatten(tables, numbers)[0]).placed(q)
    if weights is None:
        return Scoring("linear", q.contiguous(), None, part, scale)
    return Scoring("relu", q.contiguous(), weights.contiguous(), part, scale)


def _of_all_keys(*arguments: Any) -> Scoring:
    """The result's width must follow from shapes alone."""
    scoring = index_scoring(*arguments)
    return scoring._replace(part=scoring.part._replace(pattern=scoring.part.pattern._replace(most_keys=FAR)))


def fresh_gradients(q: Tensor, k: Tensor) -> tuple[QueryGradients, Tensor]:
    """For `head_sums_backward` to write to."""
    dtype = accumulator_dtype(q.dtype)
    of_queries = QueryGradients(q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=dtype))
    return of_queries, k.new_zeros(k.shape, dtype=dtype)


@register_op("index_scores")
def _forward(
    q: Tensor, weights: Tensor, k: Tensor, tables: list[Tensor], numbers: list[int], scale: float, backend: str
) -> Tensor:
    with chosen_path("sparse", backend, q, k) as path:
        return path.head_sums(_of_all_keys(q, weights, k, tables, numbers, scale), -torch.inf).detach()


@register_op("index_scores_backward")
def _backward(
    d_scores: Tensor,
    q: Tensor, weights: Tensor, k: Tensor, tables: list[Tensor], numbers: list[int], scale: float, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    into, dk = fresh_gradients(q, k)
    with chosen_path("sparse", backend, q, k) as path:
        path.head_sums_backward(_of_all_keys(q, weights, k, tables, numbers, scale), d_scores.contiguous(), into, dk)
    return *into, dk


@_forward.register_fake
def _(q: Tensor, weights: Tensor, k: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], k.shape[2], k.shape[1], dtype=accumulator_dtype(q.dtype))


@_backward.register_fake
def _(d_scores: Tensor, q: Tensor, weights: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    into, dk = fresh_gradients(q, k)
    return *into, dk


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, weights, k, tables, *ctx.options = inputs
    ctx.save_for_backward(q, weights, k, *tables)


def _differentiate(ctx: Any, d_scores: Tensor) -> tuple[Any, ...]:
    q, weights, k, *tables = ctx.saved_tensors
    dq, d_weights, dk = _backward(d_scores, q, weights, k, tables, *ctx.options)
    return dq, d_weights.to(weights.dtype), dk.to(k.dtype), [None] * len(tables), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
