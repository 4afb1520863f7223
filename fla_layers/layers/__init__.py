"""Sequence mixers. Each maps [B, T, D] to [B, T, D] as `layer(x, attention_mask=None, cu_seqlens=None, cache=None)`."""

from fla_layers.layers._common.cache import LayerCache, RecurrentCache
from fla_layers.layers._common.levels import LevelCache
from fla_layers.layers.cascade_attention import CascadeAttention
from fla_layers.layers.context_group import ContextGroup
from fla_layers.layers.gated_linear_attention import GatedLinearAttention

__all__ = ["CascadeAttention", "ContextGroup", "GatedLinearAttention", "LayerCache", "LevelCache", "RecurrentCache"]
