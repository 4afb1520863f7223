"""Argument checks. The host reads shapes, dtypes and devices only, so torch.compile traces through them."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
MOST_REMEMBERED = 1024
MAX_SCALE = 2e38  # float32 must hold it times log2(e)


def check_tensor(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")


def check_dtype(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> None:
    check_tensor(name, x)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}, expected {' or '.join(map(str, dtypes))}")


def check_floats(optional: tuple[str, ...] = (), **tensors: Any) -> None:
    """All are floating tensors on one device. Those named in `optional` may be None."""
    device = None
    for name, x in tensors.items():
        if x is not None or name not in optional:
            check_dtype(name, x)
            device = x.device if device is None else device
            check_device(name, x, device)


def check_shape(name: str, x: Tensor, **axes: int | None) -> None:
    """`axes` names each axis in order, with its size or None for any."""
    shape = x.shape
    fits = len(shape) == len(axes)
    for size, actual in zip(axes.values(), shape, strict=False):
        fits = fits and (size is None or size == actual)
    if not fits:
        expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} has shape {list(x.shape)}, expected [{expected}]")


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, expected {device} like the other inputs")


def check_index_table(name: str, table: Tensor, device: torch.device, **axes: int | None) -> None:
    """Index tables may stay on the CPU whatever `device` is."""
    check_dtype(name, table, INDEX_DTYPES)
    check_shape(name, table, **axes)
    if not table.is_cpu:
        check_device(name, table, device)


def check_boundaries(name: str, boundaries: Tensor, packed: Tensor) -> None:
    """They cut the [1, time, ...] tensor `packed` into sequences. Values on the CPU are left to the op itself."""
    check_boundaries_layout(name, boundaries, packed)
    assert_boundaries(name, boundaries, packed.shape[1])


def assert_boundaries(name: str, boundaries: Tensor, time: int) -> None:
    if boundaries.is_cuda:
        message = f"{name} must rise from 0 to the number of tokens"
        assert_on_device(lambda: are_boundaries(boundaries, time), message, [boundaries], time)


def check_boundaries_layout(name: str, boundaries: Tensor, packed: Tensor) -> None:
    check_index_table(name, boundaries, packed.device, boundaries=None)
    if boundaries.shape[0] < 2:
        raise ValueError(f"{name} has {boundaries.shape[0]} entries, expected at least 2: [0, ..., total tokens]")
    if packed.shape[0] != 1:
        raise ValueError(f"{name} needs packed input of batch size 1, got batch size {packed.shape[0]}")


def check_integers(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, expected an integer")
        if value < minimum:
            raise ValueError(f"{name} is {value}, expected at least {minimum}")


def check_sizes(most: int, **values: int) -> None:
    check_integers(1, **values)
    for name, value in values.items():
        if value > most:
            raise ValueError(f"{name} is {value}, expected at most {most}")


def check_flags(**values: bool) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, expected True or False")


def checked_scale(scale: float | None, key_size: int, name: str = "scale") -> float:
    if scale is None:
        return max(key_size, 1) ** -0.5
    if isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"{name} must be a number or None, got {type(scale).__name__}")
    if not -MAX_SCALE <= scale <= MAX_SCALE:
        raise ValueError(f"{name} is {scale}, expected a number from {-MAX_SCALE} to {MAX_SCALE}")
    return float(scale)


# By the tables' ids and versions. Their references tell whether an id has gone to another tensor.
_passed: dict[Hashable, list[weakref.ref]] = {}


def remember(found: dict[Hashable, Any], key: Hashable, value: object) -> None:
    """Adds to a cache of bounded size."""
    if len(found) >= MOST_REMEMBERED:
        found.clear()
    found[key] = value


def assert_on_device(is_valid: Callable[[], Tensor], message: str, tables: Sequence[Tensor], *sizes: int) -> None:
    """Fails later, as an index out of range does. All layers get the same tables, so each is checked only once.

    `is_valid` may depend on nothing but `tables`, some of which are on the GPU, and `sizes`.
    """
    if torch.compiler.is_compiling():
        torch._assert_async(is_valid(), message)
        return
    key = message, sizes, *((id(x), 0 if x.is_inference() else x._version) for x in tables)
    if (known := _passed.get(key)) is not None and all(table() is not None for table in known):
        return
    torch._assert_async(is_valid(), message)
    remember(_passed, key, [weakref.ref(x) for x in tables])


def are_boundaries(boundaries: Tensor, total: int | None) -> Tensor:
    """Whether they rise from 0, to `total` unless that is None."""
    is_valid = (boundaries[1:] >= boundaries[:-1]).all() & (boundaries[0] == 0)
    return is_valid if total is None else is_valid & (boundaries[-1] == total)
