"""The checks of the merges' arguments."""

import math

import torch
from torch import Tensor

from fla_layers.ops.merge.records import InPlace, Pair, Stack
from fla_layers.runtime.checks import check_device, check_dtype

MAX_HEAD_SIZE = 8192


def check_stack(inputs: Stack) -> None:
    _check_state("v", inputs.v, "s", inputs.s, ("states", "heads", "dim"))
    _check_base(inputs.base)


def check_pair(inputs: Pair | InPlace) -> None:
    (v_a, s_a, v_b, s_b), names = inputs[:4], inputs._fields
    _check_state(names[0], v_a, names[1], s_a, ("heads", "dim"))
    _check_state(names[2], v_b, names[3], s_b, ("heads", "dim"))
    check_dtype(names[2], v_b, (v_a.dtype,))
    check_device(names[2], v_b, v_a.device)
    _check_exact_shape(names[2], v_b, v_a.shape, names[0])
    _check_base(inputs.base)


def check_in_place(inputs: InPlace) -> None:
    check_pair(inputs)
    if inputs.mask is not None:
        check_dtype("mask", inputs.mask, (torch.bool,))
        check_device("mask", inputs.mask, inputs.v.device)
        _check_exact_shape("mask", inputs.mask, inputs.v.shape[:-2], "v without its last two axes")
    for name, x in zip(inputs._fields, inputs[:4], strict=False):
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, which merging in place has not: use merge_state")


def _check_state(v_name: str, v: Tensor, s_name: str, s: Tensor, axes: tuple[str, ...]) -> None:
    check_dtype(v_name, v)
    check_dtype(s_name, s)
    check_device(s_name, s, v.device)
    if v.ndim < len(axes):
        raise ValueError(f"{v_name} has shape {list(v.shape)}, expected [..., {', '.join(axes)}]")
    if v.shape[-1] > MAX_HEAD_SIZE:
        raise ValueError(f"{v_name} has head size {v.shape[-1]}, expected at most {MAX_HEAD_SIZE}")
    _check_exact_shape(s_name, s, v.shape[:-1], f"{v_name} without its last axis")


def _check_exact_shape(name: str, x: Tensor, shape: torch.Size, model: str) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {list(shape)} like {model}")


def _check_base(base: float) -> None:
    if isinstance(base, bool) or not isinstance(base, int | float):
        raise TypeError(f"base must be a number, got {type(base).__name__}")
    if not 1 < base < math.inf:
        raise ValueError(f"base is {base}, expected a finite number above 1, such as math.e or 2")
