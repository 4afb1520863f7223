"""The checks that the sparse ops make of their arguments."""

import torch
from torch import Tensor

from fla_layers.ops.attention import MAX_HEADS
from fla_layers.runtime.backend import follow_autocast
from fla_layers.runtime.checks import (
    check_boundaries,
    check_device,
    check_dtype,
    check_index_table,
    check_shape,
)
from fla_layers.runtime.export import is_exporting
from fla_layers.runtime.sequences import to_device

MAX_SHARED_HEAD_SIZE = 512  # where keys are their own values
MAX_BLOCK_SIZE = 2**16
MAX_TOP_K = 2**16
MAX_DILATION = 2**20


def checked_like(name: str, x: Tensor, like: Tensor, **axes: int | None) -> Tensor:
    """Returns `x` after autocast, which must leave it with the dtype of `like`."""
    check_dtype(name, x)
    check_device(name, x, like.device)
    check_shape(name, x, **axes)
    x = follow_autocast(x)
    check_dtype(name, x, (like.dtype,))
    return x


def checked_heads(name: str, q: Tensor, most: int, batch: int | None = None, time: int | None = None) -> Tensor:
    """Returns [batch, time, heads, dim] in the dtype to compute in."""
    check_dtype(name, q)
    check_shape(name, q, batch=batch, time=time, heads=None, dim=None)
    if q.shape[2] > MAX_HEADS or q.shape[3] > most:
        raise ValueError(f"{name} has shape {list(q.shape)}, expected at most {MAX_HEADS} heads of size {most}")
    return follow_autocast(q)


def check_beside(name: str, x: Tensor, q: Tensor, **axes: int | None) -> None:
    """For a floating tensor that need not have the dtype of `q`."""
    check_dtype(name, x)
    check_device(name, x, q.device)
    check_shape(name, x, **axes)


def check_mask(name: str, mask: Tensor, q: Tensor, **axes: int | None) -> None:
    check_dtype(name, mask, (torch.bool,))
    check_device(name, mask, q.device)
    check_shape(name, mask, **axes)


def check_packing(cu_seqlens: Tensor | None, q: Tensor, name: str, keys: Tensor, rate: int = 1) -> None:
    """Packed keys are laid out as the queries are, with one for every `rate` tokens."""
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, q)
        # Export cannot compare a number of entries, which is `unguarded`.
        if not (rate > 1 and is_exporting()) and keys.shape[1] != q.shape[1] // rate:
            raise ValueError(f"{name} has length {keys.shape[1]}, expected {q.shape[1] // rate} with cu_seqlens")


def checked_positions(name: str, positions: Tensor | None, x: Tensor, first: int = 0) -> Tensor:
    """Returns [B, T] for the queries of `x`. None means that they count from `first`."""
    if positions is None:
        return (torch.arange(x.shape[1], device=x.device) + first).expand(x.shape[:2])
    check_index_table(name, positions, x.device, batch=x.shape[0], time=x.shape[1])
    return to_device(positions, x.device).long()
