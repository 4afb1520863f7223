"""Launches a kernel on contiguous tensors, with little work on the host."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fla_layers.runtime.backend import check_interpretable
from fla_layers.runtime.launch import Relaunch, on_device_of, remember

_launches: dict[Hashable, Relaunch] = {}


def launch(kernel: Any, programs: int, warps: int, tensors: tuple[Any, ...], *scalars: Any) -> None:
    """The kernel takes `tensors`, of which all but the first may be None, and then `scalars`."""
    layouts = [None if x is None else (x.dtype, x.data_ptr() % 16) for x in tensors]
    key = kernel.fn, programs, warps, tensors[0].get_device(), scalars, *layouts
    relaunch = _launches.get(key)
    if relaunch is None:
        check_interpretable(*tensors)
        relaunch = remember(_launches, key, Relaunch(kernel, programs, num_warps=warps, enable_fp_fusion=True))
    with on_device_of(tensors[0]):
        relaunch(*tensors, *scalars)


def empty_like(x: Tensor | None) -> Tensor | None:
    return None if x is None else torch.empty_like(x)
