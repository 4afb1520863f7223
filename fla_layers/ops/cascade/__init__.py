from fla_layers.ops.cascade.api import KVLevel, cascade_attention
