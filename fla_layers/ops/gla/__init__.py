from fla_layers.ops.gla.api import chunk_gla, fused_recurrent_gla, gla_across_ranks
from fla_layers.ops.gla.plan import MAX_HEAD_SIZE

__all__ = ["MAX_HEAD_SIZE", "chunk_gla", "fused_recurrent_gla", "gla_across_ranks"]
