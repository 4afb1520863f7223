"""The scans' argument checks, and torch.cumsum's rules for dtypes."""

import operator
from itertools import pairwise

import torch
from torch import Tensor

from fla_layers.runtime.backend import autocast_is_on
from fla_layers.runtime.checks import (
    FLOAT_DTYPES,
    assert_on_device,
    check_boundaries_layout,
    check_device,
    check_dtype,
    check_tensor,
)
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.sequences import boundaries_of, to_device

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
REAL_DTYPES = (torch.bool, *_INTEGER_DTYPES, *FLOAT_DTYPES)
RESULT_DTYPES = (*_INTEGER_DTYPES, *FLOAT_DTYPES, torch.complex64, torch.complex128)
_PYTHON_TYPES: dict[object, torch.dtype] = {int: torch.int64, float: torch.float64, complex: torch.complex128}


def checked_axis(x: Tensor, dim: int) -> int:
    _check_dense("x", x)
    if isinstance(dim, bool) or not (isinstance(dim, int) or hasattr(dim, "__index__")):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    axis, axes = operator.index(dim), max(x.ndim, 1)
    if not -axes <= axis < axes:
        raise IndexError(f"dim is {axis}, expected {-axes} to {axes - 1} for x of shape {list(x.shape)}")
    return axis % axes


def _check_dense(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is {'nested' if x.is_nested else x.layout}, expected a dense tensor")


def checked_dtype(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> torch.dtype:
    dtype = _PYTHON_TYPES.get(dtype, dtype)
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype!r}, expected {' or '.join(map(str, allowed))}")
    return dtype


def default_dtype(x: Tensor, for_integers: torch.dtype) -> torch.dtype:
    if not (x.is_floating_point() or x.is_complex()):
        return for_integers
    if x.dtype in (torch.float16, torch.bfloat16) and not x.is_cpu and autocast_is_on(x):
        return torch.float32
    return x.dtype


def dtype_to_read(source: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """torch.cumsum casts before it sums. Where that is the cast to the accumulator, the kernels do it as they read."""
    accumulates = dtype in (torch.int64, torch.float32, torch.float64)
    return source if accumulates and source in REAL_DTYPES and torch.promote_types(source, dtype) == dtype else dtype


def check_out(out: Tensor, x: Tensor, dtype: torch.dtype | None) -> None:
    _check_dense("out", out)
    check_dtype("out", out, RESULT_DTYPES if dtype is None else (dtype,))
    check_device("out", out, x.device)
    if out.shape != x.shape and out.numel():
        raise ValueError(f"out has shape {list(out.shape)}, expected {list(x.shape)} like x, or an empty tensor")
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        raise RuntimeError(f"cumsum with out= has no gradient, but {'x' if x.requires_grad else 'out'} requires one")


def check_timed_input(name: str, x: Tensor, offsets: Tensor | None, head_first: bool) -> None:
    check_dtype(name, x)
    if x.ndim not in (3, 4):
        layout = "batch, heads, time" if head_first else "batch, time, heads"
        raise ValueError(f"{name} has shape {list(x.shape)}, expected [{layout}] or [{layout}, dim]")
    if offsets is not None:
        if head_first:
            raise ValueError("offsets needs head_first=False and input of shape [1, time, ...], got head_first=True")
        check_boundaries_layout("offsets", offsets, x)


def assert_indices(indices: Tensor, offsets: Tensor, chunk_size: int, device: torch.device) -> None:
    """Has `device` do what `check_indices` does on the CPU."""

    def is_valid() -> Tensor:
        sequence, chunk = to_device(indices, device).long().unbind(1)
        first = boundaries_of((to_device(offsets, device).long().diff() + chunk_size - 1) // chunk_size)
        known = sequence.clamp(0, len(offsets) - 2)
        number = first[known] + chunk
        exists = (sequence == known) & (chunk >= 0) & (number < first[known + 1])
        is_next = number.sort().values == torch.arange(len(indices), device=device)
        return (exists & is_next).all() & (first[-1] == len(indices))

    assert_on_device(is_valid, "indices must list each chunk of offsets once", [indices, offsets], chunk_size)


def check_indices(indices: Tensor, offsets: Tensor, chunk_size: int, device: torch.device) -> None:
    if not (indices.is_cpu and offsets.is_cpu):
        if device.type == "cuda":
            assert_indices(indices, offsets, chunk_size, device)
        return
    expected = [
        [sequence, chunk]
        for sequence, (start, end) in enumerate(pairwise(offsets.tolist()))
        for chunk in range(ceil_div(end - start, chunk_size))
    ]
    if sorted(indices.tolist()) != expected:
        raise ValueError(
            f"indices has {len(indices)} rows that do not match offsets: "
            f"expected each of the {len(expected)} chunks of {chunk_size} tokens once, as (sequence, chunk within it)"
        )
