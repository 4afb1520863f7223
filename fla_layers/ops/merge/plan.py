"""The merges as ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.merge import pytorch
from fla_layers.ops.merge.checks import check_in_place, check_pair, check_stack
from fla_layers.ops.merge.records import Backward, InPlace, Pair, Stack
from fla_layers.runtime.backend import accumulator_dtype, backend_module
from fla_layers.runtime.op import define_op, plan_stage
from fla_layers.runtime.records import made_contiguous


def _plan(name: str, inputs: Any) -> Callable[[Any], Any]:
    return plan_stage(backend_module(__package__, inputs.backend, inputs[0]), name, inputs)


def _plan_in_place(inputs: InPlace) -> Callable[[InPlace], None]:
    merge = _plan("in_place", inputs)

    def merge_copies(inputs: InPlace) -> None:
        merge(copies := made_contiguous(inputs))
        for target, merged in zip(inputs[:2], copies[:2], strict=True):
            if merged is not target:
                target.copy_(merged)

    return merge if inputs.v.is_contiguous() and inputs.s.is_contiguous() else merge_copies


def _widen(names: tuple[str, ...], inputs: Any) -> Any:
    return inputs._replace(**{name: getattr(inputs, name).to(accumulator_dtype(inputs[0].dtype)) for name in names})


def _fake_stack(inputs: Stack) -> tuple[Tensor, Tensor]:
    *leading, _, heads, size = inputs.v.shape
    return inputs.v.new_empty(*leading, heads, size), inputs.s.new_empty(*leading, heads)


def _fake_pair(inputs: Pair) -> tuple[Tensor, Tensor]:
    return inputs.v_a.new_empty(inputs.v_a.shape), inputs.s_a.new_empty(inputs.s_a.shape)


def _fake_in_place(inputs: InPlace) -> None:
    return None


def _fake_backward(task: Backward) -> tuple[Tensor, Tensor]:
    return task.v.new_empty(task.v.shape), task.weights.new_empty(task.weights.shape)


def _lse_gradient(weights: Tensor, dots: Tensor, d_merged_s: Tensor | None, base: float) -> Tensor:
    # The mean of the dots stands for the merged v, which has lost digits to its dtype.
    absent = weights == 0
    dots = dots.masked_fill(absent, 0)
    slope = math.log(base) * (dots - (weights * dots).sum(-2, keepdim=True))
    return (weights * (slope if d_merged_s is None else slope + d_merged_s.unsqueeze(-2))).masked_fill(absent, 0)


def _stack_backward(inputs: Stack, d_v: Tensor | None, d_s: Tensor | None) -> tuple[Tensor, ...]:
    weights, _ = pytorch.shares(inputs.s, math.log(inputs.base))
    d_v = _fake_stack(inputs)[0].zero_() if d_v is None else d_v
    dv, dots = merge_backward(Backward(inputs.v, weights, d_v, inputs.backend))
    return dv, _lse_gradient(weights, dots, d_s, inputs.base)


def _pair_backward(inputs: Pair, d_v: Tensor | None, d_s: Tensor | None) -> tuple[Tensor, ...]:
    v_a, s_a, v_b, s_b, base, backend = inputs
    weights, _ = pytorch.shares(torch.stack([s_a, s_b], -2), math.log(base))
    d_v = torch.zeros_like(v_a) if d_v is None else d_v
    dv_a, dots_a = merge_backward(Backward(v_a.unsqueeze(-3), weights[..., :1, :], d_v, backend))
    dv_b, dots_b = merge_backward(Backward(v_b.unsqueeze(-3), weights[..., 1:, :], d_v, backend))
    ds_a, ds_b = _lse_gradient(weights, torch.cat([dots_a, dots_b], -2), d_s, base).unbind(-2)
    return dv_a.squeeze(-3), ds_a, dv_b.squeeze(-3), ds_b


merge_stack = define_op(
    "merge_stack", check=check_stack, cast=partial(_widen, ("s",)), plan=partial(_plan, "stack"), fake=_fake_stack,
    backward=_stack_backward,
)  # fmt: skip
merge_pair = define_op(
    "merge_pair", check=check_pair, cast=partial(_widen, ("s_a", "s_b")), plan=partial(_plan, "pair"), fake=_fake_pair,
    backward=_pair_backward,
)  # fmt: skip
merge_in_place = define_op(
    "merge_in_place", check=check_in_place, cast=partial(_widen, ("s_other",)), plan=_plan_in_place,
    fake=_fake_in_place, mutates=("v", "s"),
)  # fmt: skip
merge_backward = define_op("merge_backward", plan=partial(_plan, "backward"), fake=_fake_backward)
