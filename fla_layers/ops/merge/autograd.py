"""The merges as torch.library ops."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.merge import pytorch
from fla_layers.runtime.dispatch import chosen_path, register_op, shortest_way


def _contiguous(*tensors: Tensor) -> list[Tensor]:
    return [x.contiguous() for x in tensors]


def _stack(v: Tensor, s: Tensor, log_base: float, backend: str) -> tuple[Tensor, Tensor]:
    with chosen_path("merge", backend, v) as path:
        merged_v, merged_s = path.merge_stack(*_contiguous(v, s), log_base, v.dtype)
    return merged_v, merged_s.detach()  # autograd forbids changing a view that an op made in place


def _pair(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, log_base: float, backend: str) -> tuple[Tensor, Tensor]:
    with chosen_path("merge", backend, v_a) as path:
        merged_v, merged_s = path.merge_pair(*_contiguous(v_a, s_a, v_b, s_b), log_base)
    return merged_v, merged_s.detach()


def _in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None, log_base: float, backend: str
) -> None:
    with chosen_path("merge", backend, v) as path:
        path.merge_in_place(v, s, *_contiguous(v_other, s_other), mask, log_base)
    torch.autograd.graph.increment_version((v, s))  # autograd sees no write by a kernel


stack_op = register_op("merge_stack")(_stack)
pair_op = register_op("merge_pair")(_pair)
in_place_op = register_op("merge_in_place", mutates_args=("v", "s"))(_in_place)
merge_stack = shortest_way(stack_op, _stack)
merge_pair = shortest_way(pair_op, _pair)
merge_in_place = shortest_way(in_place_op, _in_place)


@register_op("merge_spread")
def _spread(d_merged: Tensor, v: Tensor, weights: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    with chosen_path("merge", backend, v) as path:
        return path.spread(*_contiguous(d_merged, v, weights))


@stack_op.register_fake
def _(v: Tensor, s: Tensor, log_base: float, backend: str) -> tuple[Tensor, Tensor]:
    return v.new_empty(*v.shape[:-3], *v.shape[-2:]), s.new_empty(*s.shape[:-2], s.shape[-1])


@pair_op.register_fake
def _(v_a: Tensor, s_a: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return v_a.new_empty(v_a.shape), s_a.new_empty(s_a.shape)


@_spread.register_fake
def _(d_merged: Tensor, v: Tensor, weights: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), weights.new_empty(weights.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.log_base, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _lse_gradient(weights: Tensor, dots: Tensor, d_merged_s: Tensor, log_base: float) -> Tensor:
    # The mean of the dots stands for the merged v, which has lost digits to its dtype.
    absent = weights == 0
    dots = dots.masked_fill(absent, 0)
    advantage = dots - (weights * dots).sum(-2, keepdim=True)
    return (weights * (log_base * advantage + d_merged_s.unsqueeze(-2))).masked_fill(absent, 0)


def _stack_backward(ctx: Any, d_merged_v: Tensor, d_merged_s: Tensor) -> tuple[Tensor | None, ...]:
    v, s = ctx.saved_tensors
    weights, _ = pytorch.shares(s, ctx.log_base)
    dv, dots = _spread(d_merged_v, v, weights, ctx.backend)
    return dv, _lse_gradient(weights, dots, d_merged_s, ctx.log_base), None, None


def _pair_backward(ctx: Any, d_merged_v: Tensor, d_merged_s: Tensor) -> tuple[Tensor | None, ...]:
    v_a, s_a, v_b, s_b = ctx.saved_tensors
    weights, _ = pytorch.shares(torch.stack([s_a, s_b], -2), ctx.log_base)
    dv_a, dots_a = _spread(d_merged_v, v_a.unsqueeze(-3), weights[..., :1, :], ctx.backend)
    dv_b, dots_b = _spread(d_merged_v, v_b.unsqueeze(-3), weights[..., 1:, :], ctx.backend)
    ds_a, ds_b = _lse_gradient(weights, torch.cat([dots_a, dots_b], -2), d_merged_s, ctx.log_base).unbind(-2)
    return dv_a.squeeze(-3), ds_a, dv_b.squeeze(-3), ds_b, None, None


stack_op.register_autograd(_stack_backward, setup_context=_save)
pair_op.register_autograd(_pair_backward, setup_context=_save)
