"""Adds a decoding step's keys and values to a cache, in place."""

import torch
from torch import Tensor

from fla_layers.ops.fused.route import contiguous, kernels, runs_kernels
from fla_layers.runtime.backend import Backend, check_backend


def append_token(
    keys: Tensor, values: Tensor, used: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, backend: Backend
) -> None:
    """Writes each row's `k` and `v` after the `used` slots of its room, and counts them unless `mask` is False there.

    Args:
        keys, values: [rows * capacity, Hkv, D], contiguous.
        used, mask: [rows].
        k, v: [rows, Hkv, D].
    """
    check_backend(backend)
    if runs_kernels(backend, k):
        kernels().append_token(keys, values, used, *contiguous(k, v, mask))
        return
    rows = torch.arange(len(k), device=k.device)
    for stored, new in ((keys, k), (values, v)):
        stored.unflatten(0, (len(k), -1)).index_put_((rows, used), new)
    used.add_(1 if mask is None else mask)
