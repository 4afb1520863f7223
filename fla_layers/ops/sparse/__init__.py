"""Attention over part of the keys: a band of them, or a list for each query."""

from fla_layers.ops.sparse.compressed_sparse import (
    compressed_sparse_attention_compress,
    compressed_sparse_attention_indexer_loss,
    compressed_sparse_attention_lightning_indexer,
    compressed_sparse_attention_select,
    compressed_sparse_attention_shared_mqa,
    compressed_sparse_attention_topk_selector,
)
from fla_layers.ops.sparse.heavily_compressed import (
    grouped_output_projection,
    heavily_compressed_attention,
    heavily_compressed_attention_compress,
)
from fla_layers.ops.sparse.minimax import (
    minimax_sparse_attention_block_max,
    minimax_sparse_attention_gathered_gqa,
    minimax_sparse_attention_indexer_loss,
    minimax_sparse_attention_select,
    minimax_sparse_attention_select_topk_blocks,
    minimax_sparse_attention_selected_token_positions,
)
from fla_layers.ops.sparse.neighborhood import neighborhood_attention

__all__ = [
    "compressed_sparse_attention_compress",
    "compressed_sparse_attention_indexer_loss",
    "compressed_sparse_attention_lightning_indexer",
    "compressed_sparse_attention_select",
    "compressed_sparse_attention_shared_mqa",
    "compressed_sparse_attention_topk_selector",
    "grouped_output_projection",
    "heavily_compressed_attention",
    "heavily_compressed_attention_compress",
    "minimax_sparse_attention_block_max",
    "minimax_sparse_attention_gathered_gqa",
    "minimax_sparse_attention_indexer_loss",
    "minimax_sparse_attention_select",
    "minimax_sparse_attention_select_topk_blocks",
    "minimax_sparse_attention_selected_token_positions",
    "neighborhood_attention",
]
