from fla_layers.ops.cascade.api import KVLevel, cascade_attention

__all__ = ["KVLevel", "cascade_attention"]
