from fla_layers.ops.gla.api import MAX_HEAD_SIZE, chunk_gla, fused_recurrent_gla

__all__ = ["MAX_HEAD_SIZE", "chunk_gla", "fused_recurrent_gla"]
