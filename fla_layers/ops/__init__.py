"""Differentiable functions on tensors, each with a Triton kernel and a PyTorch path."""

from fla_layers.ops.attention import attention
from fla_layers.ops.cascade import KVLevel, cascade_attention
from fla_layers.ops.cumsum import chunk_global_cumsum, chunk_local_cumsum, cumsum, normed_cumsum
from fla_layers.ops.delta import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from fla_layers.ops.fused import (
    cross_entropy,
    gated_rms_norm,
    linear_cross_entropy,
    log_decay,
    rms_norm_linears,
    short_convolution,
    swiglu,
)
from fla_layers.ops.gla import chunk_gla, fused_recurrent_gla
from fla_layers.ops.merge import merge_state, merge_state_in_place, merge_states
from fla_layers.ops.sparse.api.deepseek import (
    compressed_sparse_attention_compress,
    compressed_sparse_attention_indexer_loss,
    compressed_sparse_attention_lightning_indexer,
    compressed_sparse_attention_select,
    compressed_sparse_attention_shared_mqa,
    compressed_sparse_attention_topk_selector,
    grouped_output_projection,
    heavily_compressed_attention,
    heavily_compressed_attention_compress,
)
from fla_layers.ops.sparse.api.minimax import (
    minimax_sparse_attention_block_max,
    minimax_sparse_attention_gathered_gqa,
    minimax_sparse_attention_indexer_loss,
    minimax_sparse_attention_select,
    minimax_sparse_attention_select_topk_blocks,
    minimax_sparse_attention_selected_token_positions,
)
from fla_layers.ops.sparse.api.neighborhood import neighborhood_attention

__all__ = [
    "KVLevel",
    "attention",
    "cascade_attention",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_global_cumsum",
    "chunk_kda",
    "chunk_local_cumsum",
    "compressed_sparse_attention_compress",
    "compressed_sparse_attention_indexer_loss",
    "compressed_sparse_attention_lightning_indexer",
    "compressed_sparse_attention_select",
    "compressed_sparse_attention_shared_mqa",
    "compressed_sparse_attention_topk_selector",
    "cross_entropy",
    "cumsum",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "gated_rms_norm",
    "grouped_output_projection",
    "heavily_compressed_attention",
    "heavily_compressed_attention_compress",
    "linear_cross_entropy",
    "log_decay",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "minimax_sparse_attention_block_max",
    "minimax_sparse_attention_gathered_gqa",
    "minimax_sparse_attention_indexer_loss",
    "minimax_sparse_attention_select",
    "minimax_sparse_attention_select_topk_blocks",
    "minimax_sparse_attention_selected_token_positions",
    "neighborhood_attention",
    "normed_cumsum",
    "rms_norm_linears",
    "short_convolution",
    "swiglu",
]
