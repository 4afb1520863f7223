"""Causal attention with no past: PyTorch's fused kernel, or ours where that would hold the whole score matrix."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops import attention
from fla_layers.ops._common.backend import Backend

_MAX_GRID_SIZE = 65535


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """For [B, T, heads, D]."""
    if backend == "auto" and window is None and cu_seqlens is None and _has_fused_kernel(q):
        return _causal_sdpa(q, k, v, scale)
    output, _ = attention(
        q,
        k,
        v,
        causal=True,
        window=window,
        scale=scale,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        backend=backend,
    )
    return output


def _has_fused_kernel(q: Tensor) -> bool:
    if q.numel() == 0:
        return False
    if q.is_cuda:
        return q.dtype != torch.float64 and q.shape[3] % 8 == 0 and q.shape[0] <= _MAX_GRID_SIZE
    return q.is_cpu


def _causal_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    group_size = q.shape[2] // k.shape[2]
    if group_size > 1 and not _takes_grouped_heads(q):
        k, v, group_size = k.repeat_interleave(group_size, 2), v.repeat_interleave(group_size, 2), 1
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if group_size > 1:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)


def _takes_grouped_heads(q: Tensor) -> bool:
    """On CUDA, only where the flash kernel is sure to run, backward too."""
    if not q.is_cuda:
        return True
    return q.dtype.itemsize == 2 and q.shape[3] <= 192 and torch.cuda.get_device_capability(q.device) >= (8, 0)
