"""Sequence mixers. Each maps [B, T, D] to [B, T, D] as `layer(x, attention_mask=None, cu_seqlens=None, cache=None)`."""

from fla_layers.layers._common.cache import RecurrentCache
from fla_layers.layers._common.layer_cache import LayerCache, advancing
from fla_layers.layers._common.levels import LevelCache
from fla_layers.layers._common.sparse_cache import SparseCache
from fla_layers.layers.cascade_attention import CascadeAttention
from fla_layers.layers.compressed_sparse_attention import CompressedSparseAttention
from fla_layers.layers.context_group import ContextGroup
from fla_layers.layers.gated_linear_attention import GatedLinearAttention
from fla_layers.layers.heavily_compressed_attention import HeavilyCompressedAttention
from fla_layers.layers.minimax_sparse_attention import MiniMaxSparseAttention
from fla_layers.layers.neighborhood_attention import NeighborhoodAttention

__all__ = [
    "CascadeAttention",
    "CompressedSparseAttention",
    "ContextGroup",
    "GatedLinearAttention",
    "HeavilyCompressedAttention",
    "LayerCache",
    "LevelCache",
    "MiniMaxSparseAttention",
    "NeighborhoodAttention",
    "RecurrentCache",
    "SparseCache",
    "advancing",
]
