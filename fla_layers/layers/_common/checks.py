"""Checks of the arguments that all layers take. None of them waits for the device."""

import math

import torch
from torch import Tensor

from fla_layers.ops._common.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_boundaries,
    check_device,
    check_dtype,
    check_shape,
)

MASK_DTYPES = (torch.bool, torch.uint8, torch.int8, *INDEX_DTYPES, *FLOAT_DTYPES)


def check_integers(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, expected an integer")
        if value < minimum:
            raise ValueError(f"{name} is {value}, expected at least {minimum}")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, expected a number")
        if not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}, expected a positive finite number")


def check_flags(**values: bool) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, expected True or False")


def check_layer_call(x: Tensor, cu_seqlens: Tensor | None, hidden_size: int) -> None:
    check_dtype("x", x)
    check_shape("x", x, batch=None, time=None, hidden_size=hidden_size)
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, x)


def boolean_mask(attention_mask: Tensor, x: Tensor) -> Tensor:
    """Checks a [B, T] mask of zeros and ones against `x`. Values are checked only on the CPU."""
    check_dtype("attention_mask", attention_mask, MASK_DTYPES)
    check_shape("attention_mask", attention_mask, batch=x.shape[0], time=x.shape[1])
    check_device("attention_mask", attention_mask, x.device)
    mask = attention_mask.bool()
    # An additive mask, or one that numbers packed documents, would be misread.
    readable = attention_mask.dtype != torch.bool and mask.is_cpu and not torch.compiler.is_compiling()
    if readable and (mask != attention_mask).any():
        raise ValueError(f"attention_mask holds {attention_mask[mask != attention_mask][0].item()}, expected 0 or 1")
    return mask
