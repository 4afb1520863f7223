from fla_layers.ops.delta.api import (
    chunk_gated_delta_rule,
    chunk_kda,
    delta_rule_across_ranks,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from fla_layers.ops.delta.plan import MAX_KEY_SIZE
from fla_layers.ops.delta.records import Prepared
from fla_layers.ops.recurrence.checks import MAX_VALUE_SIZE

__all__ = [
    "MAX_KEY_SIZE",
    "MAX_VALUE_SIZE",
    "Prepared",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "delta_rule_across_ranks",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]
