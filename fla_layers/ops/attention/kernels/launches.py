"""What the launches of the attention kernels share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.attention.kernels.softmax import may_fuse
from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.ops.attention.tiles import Tile, Tiles, choose_channels, choose_tiles, choose_value_channels
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.gpu import gpu_info
from fla_layers.runtime.launch import Launch
from fla_layers.runtime.sequences import Sequences

_MAX_KEY_STRIDE = 2**23  # keeps the offsets within one tile in 32 bits


class Tables(NamedTuple):
    query_boundaries: Tensor | None
    key_boundaries: Tensor | None
    used_keys: Tensor | None
    pages: Tensor | None


def tiles_for(inputs: Inputs) -> Tiles:
    channels = choose_channels(inputs.q.shape[-1], inputs.output_shape[-1])
    return choose_tiles(channels, inputs.q.dtype, gpu_info(inputs.q.device))


def tile_count(level: AttentionLevel, length: int, size: int) -> int:
    return Sequences(level.groups, length, level.cu_seqlens_q).chunk_count(size)


def level_launch(kernel: Any, programs: int, inputs: Inputs, level: AttentionLevel, tile: Tile, **bound: Any) -> Launch:
    """It takes the kernel's own tensors, q, and the arguments from `bind_level`."""
    (*_, queries, heads, key_size), (*_, page_size, kv_heads, value_size) = inputs.q.shape, level.v.shape
    return Launch(
        kernel, programs, inputs.q.device, groups=level.groups, queries=queries, keys=level.max_keys,
        pages=level.k.shape[0], window=inputs.window, scale=inputs.score_scale,
        softcap=None if inputs.softcap is None else float(inputs.softcap),
        H=kv_heads, G=heads // kv_heads, K=key_size, V=value_size, PAGE=None if level.page_table is None else page_size,
        CAUSAL=level.causal, BM=tile.rows, BN=tile.keys,
        BK=choose_channels(key_size, value_size), BV=choose_value_channels(key_size, value_size),
        PRECISION=matmul_precision(inputs.q), num_warps=tile.warps, num_stages=tile.stages,
        enable_fp_fusion=may_fuse(inputs.score_scale), **bound,
    )  # fmt: skip


def bind_level(level: AttentionLevel) -> Callable[[AttentionLevel], tuple]:
    """From such a level to the kernels' arguments `k`, `v`, `tables` and `later_keys`."""
    # Keys are read where they lie if they can be, since they may be a slice of a large pool.
    copies_k, copies_v = (x.stride(-1) != 1 or x.stride(-3) > _MAX_KEY_STRIDE for x in (level.k, level.v))
    k_strides, v_strides = _strides(level.k, copies_k), _strides(level.v, copies_v)

    def arguments(level: AttentionLevel) -> tuple:
        k, v, cu_seqlens_q, cu_seqlens_k, _, page_table, used_keys, later_keys = level
        k, v = k.contiguous() if copies_k else k, v.contiguous() if copies_v else v
        return (k, *k_strides), (v, *v_strides), Tables(cu_seqlens_q, cu_seqlens_k, used_keys, page_table), later_keys

    return arguments


def _strides(x: Tensor, is_copied: bool) -> tuple[int, int, int]:
    *outer, token, head, _ = (torch.empty(x.shape, device="meta") if is_copied else x).stride()
    # The stride of a lone row grows with its length, which must stay out of the compile key.
    return outer[0] if outer and x.shape[0] > 1 else 0, token, head
