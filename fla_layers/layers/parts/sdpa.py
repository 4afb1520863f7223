"""Causal attention with no past: PyTorch's fused kernel, or ours where PyTorch would hold the whole score matrix."""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional as F

from fla_layers.ops import attention
from fla_layers.runtime.backend import Backend, follow_autocast

_MAX_GRID_SIZE = 65535
_HAS_FLASH = cuda.is_flash_attention_available()  # not in builds for Windows


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """For [B, T, heads, D]."""
    is_plain = window is None and sink is None and softcap is None
    if backend == "auto" and is_plain and cu_seqlens is None and q.numel() > 0:
        q = follow_autocast(q)
        if largest_group := _sdpa_group_size(q, k, v):
            return _causal_sdpa(q, k, v, scale, largest_group)
    output, _ = attention(
        q,
        k,
        v,
        causal=True,
        window=window,
        scale=scale,
        sink=sink,
        softcap=softcap,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        backend=backend,
    )
    return output


def _sdpa_group_size(q: Tensor, k: Tensor, v: Tensor) -> int:
    """How many query heads may share a KV head in SDPA. 0 where it would fall back to its math kernel anyway.

    The compiler cannot trace PyTorch's own `can_use_*` functions, so this holds the part of them that is sure.
    """
    flash, efficient = torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()
    if not (flash or efficient):
        return q.shape[2]  # the caller chose another kernel, as one does for second derivatives
    size, value_size = q.shape[3], v.shape[3]
    if not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        return 0
    if not q.is_cuda:
        return q.shape[2] if q.is_cpu and flash and size == value_size else 0
    if q.dtype == torch.float64 or size % 8 or value_size % 8 or q.shape[0] > _MAX_GRID_SIZE:
        return 0
    if torch.version.hip:  # which cards have a kernel depends on the build
        return int(not torch.compiler.is_compiling() and _has_efficient_kernel(q, v))
    is_ampere_or_later = torch.cuda.get_device_capability(q.device) >= (8, 0)
    if flash and _HAS_FLASH and is_ampere_or_later and q.dtype.itemsize == 2 and size == value_size and size <= 192:
        return q.shape[2]
    return int(efficient and (is_ampere_or_later or q.dtype != torch.bfloat16))


def _has_efficient_kernel(q: Tensor, v: Tensor) -> bool:
    q, v = q[:, :, :1].transpose(1, 2), v[:, :, :1].transpose(1, 2)
    return cuda.can_use_efficient_attention(cuda.SDPAParams(q, q, v, None, 0.0, True, False))


def _causal_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None, largest_group: int) -> Tensor:
    group_size = q.shape[2] // k.shape[2]
    if group_size > largest_group:
        k, v, group_size = k.repeat_interleave(group_size, 2), v.repeat_interleave(group_size, 2), 1
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if group_size > 1:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)
