"""The arguments that all attention kernels share."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_layers.ops.attention.kernels.softmax import may_fuse
from fla_layers.ops.attention.records import AttentionLevel, Inputs
from fla_layers.ops.attention.tiles import Tile, Tiles, choose_channels, choose_tiles
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.gpu import gpu_info
from fla_layers.runtime.sequences import Sequences

_MAX_KEY_STRIDE = 2**23  # keeps the offsets within one tile in 32 bits


class Tables(NamedTuple):
    query_boundaries: Tensor | None
    key_boundaries: Tensor | None
    used_keys: Tensor | None
    pages: Tensor | None


def tiles_for(inputs: Inputs) -> Tiles:
    channels = choose_channels(inputs.q.shape[3], inputs.levels[0].v.shape[3])
    return choose_tiles(channels, inputs.q.dtype, gpu_info(inputs.q.device))


def tile_count(level: AttentionLevel, length: int, size: int) -> int:
    return Sequences(level.groups, length, level.cu_seqlens_q).chunk_count(size)


def is_readable(x: Tensor) -> bool:
    """Keys are read where they lie if they can be, since they may be a slice of a large pool."""
    _, token, _, channel = x.stride()
    return channel == 1 and token <= _MAX_KEY_STRIDE


def with_readable_keys(level: AttentionLevel) -> AttentionLevel:
    k, v = (x if is_readable(x) else x.contiguous() for x in (level.k, level.v))
    return level._replace(k=k, v=v)


def launch_options(inputs: Inputs, level: AttentionLevel, tile: Tile) -> dict[str, Any]:
    """Takes a level `with_readable_keys`."""
    pages, page_size, kv_heads, key_size = level.k.shape
    paged = level.page_table is not None
    return {
        "q": inputs.q,
        "k": _strided(level.k),
        "v": _strided(level.v),
        "tables": Tables(level.cu_seqlens_q, level.cu_seqlens_k, level.used_keys, level.page_table),
        "later_keys": level.later_keys,
        "groups": level.groups,
        "queries": inputs.q.shape[1],
        "keys": level.max_keys,
        "pages": pages,
        "window": inputs.window,
        "scale": inputs.scale,
        "H": kv_heads,
        "G": inputs.q.shape[2] // kv_heads,
        "K": key_size,
        "V": level.v.shape[3],
        "PAGE": page_size if paged else None,
        "CAUSAL": level.causal,
        "BM": tile.rows,
        "BN": tile.keys,
        "BD": choose_channels(key_size, level.v.shape[3]),
        "PRECISION": matmul_precision(inputs.q),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": may_fuse(inputs.scale),
    }


def _strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    outer, token, head, _ = x.stride()
    # The stride of a lone row grows with its length, which must stay out of the compile key.
    return x, outer if x.shape[0] > 1 else 0, token, head
