"""Checks of the arguments that all layers take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fla_layers.runtime.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_dtype,
    check_integers,
    check_shape,
    check_sizes,
)

MASK_DTYPES = (torch.bool, torch.uint8, torch.int8, *INDEX_DTYPES, *FLOAT_DTYPES)


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, expected a number")
        if not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}, expected a positive finite number")


def checked_range(name: str, limits: Sequence[float]) -> tuple[float, float]:
    """The upper limit may be infinite."""
    is_pair = isinstance(limits, list | tuple) and len(limits) == 2
    if not is_pair or not all(isinstance(x, int | float) and not isinstance(x, bool) for x in limits):
        raise TypeError(f"{name} is {limits!r}, expected two numbers")
    low, high = map(float, limits)
    if not (0 <= low <= high and high > 0 and low < math.inf):
        raise ValueError(f"{name} is {limits!r}, expected (low, high) with 0 <= low <= high and 0 < high")
    return low, high


def checked_product(formula: str, value: float) -> int:
    """Of a size and an expansion, which may be a fraction."""
    if not math.isclose(value, round(value)):
        raise ValueError(f"{formula} is {value:g}, expected a whole number")
    return round(value)


def checked_kv_heads(num_heads: int, num_kv_heads: int | None) -> int:
    """None means one for each query head."""
    num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    check_integers(1, num_heads=num_heads, num_kv_heads=num_kv_heads)
    if num_heads % num_kv_heads:
        raise ValueError(f"num_kv_heads is {num_kv_heads}, expected a divisor of num_heads={num_heads}")
    return num_kv_heads


def checked_head_size(head_dim: int | None, hidden_size: int, num_heads: int, most: int) -> int:
    if head_dim is None:
        if hidden_size % num_heads or hidden_size // num_heads > most:
            raise ValueError(
                f"hidden_size / num_heads is {hidden_size} / {num_heads}, "
                f"expected a whole number up to {most}, or a head_dim"
            )
        return hidden_size // num_heads
    check_sizes(most, head_dim=head_dim)
    return head_dim


def boolean_mask(attention_mask: Tensor, x: Tensor, name: str = "attention_mask", may_wait: bool = False) -> Tensor:
    """Checks a [B, T] mask of zeros and ones against `x`. Unless it `may_wait`, a GPU checks the values by itself."""
    check_dtype(name, attention_mask, MASK_DTYPES)
    check_shape(name, attention_mask, batch=x.shape[0], time=x.shape[1])
    check_device(name, attention_mask, x.device)
    mask = attention_mask.bool()
    if attention_mask.dtype == torch.bool:
        return mask
    if (may_wait or mask.is_cpu) and is_readable(mask):
        check_mask_values(attention_mask, name)
    else:
        torch._assert_async((mask == attention_mask).all(), f"{name} holds other values, expected 0 or 1")
    return mask


def check_none(faults: Tensor, message: str) -> None:
    """Waits for the device. A graph cannot, so there it asserts on the device, as an index out of range does."""
    if not is_readable(faults):
        torch._assert_async(~faults.any(), message)
    elif faults.any():
        raise ValueError(message)


def is_being_captured(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_dynamo_compiling() and torch.cuda.is_current_stream_capturing()


def is_readable(x: Tensor) -> bool:
    """Whether the host can get at its values."""
    return not (torch.compiler.is_compiling() or x.is_meta or is_being_captured(x))


def check_mask_values(attention_mask: Tensor, name: str = "attention_mask") -> None:
    """An additive mask, or one that numbers packed documents, would be misread."""
    if (wrong := attention_mask[attention_mask.bool() != attention_mask]).numel():
        raise ValueError(f"{name} holds {wrong[0].item()}, expected 0 or 1")
