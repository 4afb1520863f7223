"""Differentiable functions on tensors, each with a Triton kernel and a PyTorch path."""

from fla_layers.ops.cumsum import chunk_global_cumsum, chunk_local_cumsum
from fla_layers.ops.gla import chunk_gla, fused_recurrent_gla

__all__ = ["chunk_gla", "chunk_global_cumsum", "chunk_local_cumsum", "fused_recurrent_gla"]
