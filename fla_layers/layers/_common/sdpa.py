"""PyTorch's fused causal attention, kept away from the inputs for which it would hold the whole score matrix."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_GRID_SIZE = 65535


def has_fused_kernel(q: Tensor) -> bool:
    """For queries [B, T, H, D]."""
    if q.numel() == 0:
        return False
    if q.is_cuda:
        return q.dtype != torch.float64 and q.shape[3] % 8 == 0 and q.shape[0] <= _MAX_GRID_SIZE
    return q.is_cpu


def causal_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    group_size = q.shape[2] // k.shape[2]
    if group_size > 1 and not _takes_grouped_heads(q):
        k, v, group_size = k.repeat_interleave(group_size, 2), v.repeat_interleave(group_size, 2), 1
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if group_size > 1:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _takes_grouped_heads(q: Tensor) -> bool:
    """On CUDA, only where the flash kernel is sure to run, backward too."""
    if not q.is_cuda:
        return True
    return q.dtype.itemsize == 2 and q.shape[3] <= 192 and torch.cuda.get_device_capability(q.device) >= (8, 0)
