from fla_layers.ops.attention.across_ranks import attention_across_ranks
from fla_layers.ops.attention.api import attention
from fla_layers.ops.attention.checks import MAX_HEAD_SIZE, check_causal, check_keys, check_queries
from fla_layers.ops.attention.plan import define_attention
from fla_layers.ops.attention.records import AttentionLevel, Inputs

__all__ = [
    "MAX_HEAD_SIZE", "AttentionLevel", "Inputs", "attention", "attention_across_ranks", "check_causal", "check_keys",
    "check_queries", "define_attention",
]  # fmt: skip
