from fla_layers.ops.attention.across_ranks import attention_across_ranks
from fla_layers.ops.attention.api import attention
from fla_layers.ops.attention.checks import MAX_HEAD_SIZE, MAX_HEADS, MAX_LENGTH
from fla_layers.ops.attention.records import AttentionLevel, Inputs, Results
