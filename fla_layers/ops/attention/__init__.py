from fla_layers.ops.attention.api import attention
from fla_layers.ops.attention.checks import MAX_HEAD_SIZE

__all__ = ["MAX_HEAD_SIZE", "attention"]
