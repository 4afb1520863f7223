"""The checks that the sparse ops make of their arguments."""

import torch
from torch import Tensor

from fla_layers.ops.attention.checks import MAX_HEADS, check_beside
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

MAX_HEAD_SIZE = 256
MAX_SHARED_HEAD_SIZE = 512  # where keys are their own values
MAX_BLOCK_SIZE = 2**16
MAX_TOP_K = 2**16
MAX_DILATION = 2**20


def checked_like(name: str, x: Tensor, like: Tensor, **axes: int | None) -> Tensor:
    """Returns `x` after autocast, which must leave it with the dtype of `like`."""
    check_beside(name, x, like, **axes)
    x = follow_autocast(x)
    check_dtype(name, x, (like.dtype,))
    return x


def checked_heads(name: str, q: Tensor, most: int) -> Tensor:
    """Returns [batch, time, heads, dim] in the dtype to compute in."""
    check_dtype(name, q)
    check_shape(name, q, batch=None, time=None, heads=None, dim=None)
    if q.shape[2] > MAX_HEADS or q.shape[3] > most:
        raise ValueError(f"{name} has shape {list(q.shape)}, expected at most {MAX_HEADS} heads of size {most}")
    return follow_autocast(q)


def _check_mask(name: str, mask: Tensor, q: Tensor, **axes: int | None) -> None:
    check_dtype(name, mask, (torch.bool,))
    check_device(name, mask, q.device)
    check_shape(name, mask, **axes)


def without_invalid(lists: Tensor, valid: Tensor | None, q: Tensor, **axes: int | None) -> Tensor:
    """With -1 where `valid` is False. `axes` are those after batch and time."""
    if valid is None:
        return lists
    _check_mask("valid", valid, q, batch=q.shape[0], time=q.shape[1], **axes)
    return to_device(lists, q.device).where(valid, -1)


def checked_target(q: Tensor, lse: Tensor, mask: Tensor | None, index_q: Tensor, most: int) -> Tensor:
    """Checks the attention that an indexer learns from. Returns its queries after autocast."""
    batch, time = index_q.shape[:2]
    q = checked_like("q", checked_heads("q", q, most), index_q, batch=batch, time=time, heads=None, dim=None)
    check_beside("lse", lse, q, batch=batch, time=time, heads=q.shape[2])
    if mask is not None:
        _check_mask("mask", mask, q, batch=batch, time=time)
    return q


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
