"""Joins softmax attention over separate keys into attention over all of them.

A state is a pair: the output v, and the log-sum-exp s of the scores behind it. The empty state is (0, -inf).
"""

import math

import torch
from torch import Tensor

from fla_layers.ops.merge import autograd
from fla_layers.runtime.backend import Backend, accumulator_dtype, check_backend
from fla_layers.runtime.checks import check_device, check_dtype

MAX_HEAD_SIZE = 8192


def merge_state(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, *, base: float = math.e, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Merges two states.

    Args:
        v_a, v_b: [..., heads, D], of one dtype, with D up to 8192. Where s is -inf they are ignored, NaN or not.
        s_a, s_b: [..., heads].
        base: of the logarithms, taken and returned. FlashInfer's is 2.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        v in the dtype of v_a, and s in float32 (float64 if v is).
    """
    check_backend(backend)
    _check_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)
    return autograd.merge_pair(v_a, _widen(s_a, v_a), v_b, _widen(s_b, v_b), _log_of(base), backend)


def merge_state_in_place(
    v: Tensor,
    s: Tensor,
    v_other: Tensor,
    s_other: Tensor,
    mask: Tensor | None = None,
    *,
    base: float = math.e,
    backend: Backend = "auto",
) -> None:
    """Like `merge_state`, but overwrites v and s, and has no gradient.

    `mask` is a bool tensor over the axes before the heads. False leaves a row as it is.
    """
    check_backend(backend)
    _check_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    if mask is not None:
        check_dtype("mask", mask, (torch.bool,))
        check_device("mask", mask, v.device)
        _check_exact_shape("mask", mask, v.shape[:-2], "v without its last two axes")
    for name, x in (("v", v), ("s", s), ("v_other", v_other), ("s_other", s_other)):
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, which merging in place has not: use merge_state")
    autograd.merge_in_place(v, s, v_other, _widen(s_other, v), mask, _log_of(base), backend)


def merge_states(v: Tensor, s: Tensor, *, base: float = math.e, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """Merges any number of states: v is [..., states, heads, D] and s is [..., states, heads].

    The rest is as in `merge_state`. Merging no states gives the empty one.
    """
    check_backend(backend)
    _check_state("v", v, "s", s, ("states", "heads", "dim"))
    return autograd.merge_stack(v, _widen(s, v), _log_of(base), backend)


def _check_pair(names: tuple[str, str, str, str], v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> None:
    _check_state(names[0], v_a, names[1], s_a, ("heads", "dim"))
    _check_state(names[2], v_b, names[3], s_b, ("heads", "dim"))
    check_dtype(names[2], v_b, (v_a.dtype,))
    check_device(names[2], v_b, v_a.device)
    _check_exact_shape(names[2], v_b, v_a.shape, names[0])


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


def _widen(s: Tensor, v: Tensor) -> Tensor:
    return s.to(accumulator_dtype(v.dtype))


def _log_of(base: float) -> float:
    if isinstance(base, bool) or not isinstance(base, int | float):
        raise TypeError(f"base must be a number, got {type(base).__name__}")
    if not 1 < base < math.inf:
        raise ValueError(f"base is {base}, expected a finite number above 1, such as math.e or 2")
    return math.log(base)
