"""Checks index tables that lie on a GPU, where reading them would make the host wait."""

import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from fla_layers.ops._common.relaunch import remember

# By the tables' ids and versions. Their references tell whether an id has gone to another tensor.
_passed: dict[Hashable, list[weakref.ref]] = {}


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
