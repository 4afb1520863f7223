from fla_layers.ops.attention.across_ranks import attention_across_ranks
from fla_layers.ops.attention.api import attention
from fla_layers.ops.attention.checks import (
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LENGTH,
    check_causal,
    check_keys,
    check_queries,
    checked_keys,
    checked_queries,
    checked_window,
)
from fla_layers.ops.attention.plan import define_attention
from fla_layers.ops.attention.records import AttentionLevel, Inputs, Results

__all__ = [
    "MAX_HEADS", "MAX_HEAD_SIZE", "MAX_LENGTH", "AttentionLevel", "Inputs", "Results", "attention",
    "attention_across_ranks", "check_causal", "check_keys", "check_queries", "checked_keys", "checked_queries",
    "checked_window", "define_attention",
]  # fmt: skip
