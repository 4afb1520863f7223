"""Sequence mixers. Each maps [B, T, D] to [B, T, D] as `layer(x, attention_mask=None, cu_seqlens=None, cache=None)`."""

from fla_layers.layers.caches.base import LayerCache, advancing
from fla_layers.layers.caches.levels import LevelCache
from fla_layers.layers.caches.recurrent import RecurrentCache
from fla_layers.layers.cascade_attention import CascadeAttention
from fla_layers.layers.context_group import ContextGroup
from fla_layers.layers.gated_delta_net import GatedDeltaNet
from fla_layers.layers.gated_linear_attention import GatedLinearAttention
from fla_layers.layers.kimi_delta_attention import KimiDeltaAttention
from fla_layers.layers.mamba2 import Mamba2
from fla_layers.layers.mixer import Mixer
from fla_layers.layers.parts.convolution import ShortConvolution
from fla_layers.layers.parts.norms import GatedRMSNorm
from fla_layers.layers.recurrent_mixer import RecurrentMixer
from fla_layers.layers.registry import register_mixer
from fla_layers.layers.sparse.cache import SparseCache
from fla_layers.layers.sparse.compressed_sparse import CompressedSparseAttention
from fla_layers.layers.sparse.heavily_compressed import HeavilyCompressedAttention
from fla_layers.layers.sparse.minimax import MiniMaxSparseAttention
from fla_layers.layers.sparse.neighborhood import NeighborhoodAttention

__all__ = [
    "CascadeAttention",
    "CompressedSparseAttention",
    "ContextGroup",
    "GatedDeltaNet",
    "GatedLinearAttention",
    "GatedRMSNorm",
    "HeavilyCompressedAttention",
    "KimiDeltaAttention",
    "LayerCache",
    "LevelCache",
    "Mamba2",
    "MiniMaxSparseAttention",
    "Mixer",
    "NeighborhoodAttention",
    "RecurrentCache",
    "RecurrentMixer",
    "ShortConvolution",
    "SparseCache",
    "advancing",
    "register_mixer",
]
