"""Differentiable functions on tensors, each with a Triton kernel and a PyTorch path."""

from fla_layers.ops.attention import attention
from fla_layers.ops.cascade import KVLevel, cascade_attention
from fla_layers.ops.cumsum import chunk_global_cumsum, chunk_local_cumsum, cumsum, normed_cumsum
from fla_layers.ops.gla import chunk_gla, fused_recurrent_gla
from fla_layers.ops.merge import merge_state, merge_state_in_place, merge_states

__all__ = [
    "KVLevel",
    "attention",
    "cascade_attention",
    "chunk_gla",
    "chunk_global_cumsum",
    "chunk_local_cumsum",
    "cumsum",
    "fused_recurrent_gla",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "normed_cumsum",
]
