"""Attention over part of the keys: a band of them, or a list for each query."""

from fla_layers.ops.sparse.api.compressed_sparse import (
    compressed_sparse_attention_compress,
    compressed_sparse_attention_indexer_loss,
    compressed_sparse_attention_lightning_indexer,
    compressed_sparse_attention_select,
    compressed_sparse_attention_shared_mqa,
    compressed_sparse_attention_topk_selector,
)
from fla_layers.ops.sparse.api.heavily_compressed import (
    grouped_output_projection,
    heavily_compressed_attention,
    heavily_compressed_attention_compress,
)
from fla_layers.ops.sparse.api.minimax import (
    group_scoring,
    minimax_sparse_attention_block_max,
    minimax_sparse_attention_gathered_gqa,
    minimax_sparse_attention_indexer_loss,
    minimax_sparse_attention_select,
    minimax_sparse_attention_select_topk_blocks,
    minimax_sparse_attention_selected_token_positions,
)
from fla_layers.ops.sparse.api.neighborhood import Mode, checked_band, neighborhood_attention
from fla_layers.ops.sparse.checks import MAX_BLOCK_SIZE, MAX_SHARED_HEAD_SIZE, MAX_TOP_K
from fla_layers.ops.sparse.loss import deferred_indexer_losses, indexer_loss
from fla_layers.ops.sparse.pattern import Band, Part, SparsePattern
from fla_layers.ops.sparse.plan import attend, compress, select_blocks, select_entries
from fla_layers.ops.sparse.records import Scoring, locate_entries

__all__ = [
    "MAX_BLOCK_SIZE",
    "MAX_SHARED_HEAD_SIZE",
    "MAX_TOP_K",
    "Band",
    "Mode",
    "Part",
    "Scoring",
    "SparsePattern",
    "attend",
    "checked_band",
    "compress",
    "compressed_sparse_attention_compress",
    "compressed_sparse_attention_indexer_loss",
    "compressed_sparse_attention_lightning_indexer",
    "compressed_sparse_attention_select",
    "compressed_sparse_attention_shared_mqa",
    "compressed_sparse_attention_topk_selector",
    "deferred_indexer_losses",
    "group_scoring",
    "grouped_output_projection",
    "heavily_compressed_attention",
    "heavily_compressed_attention_compress",
    "indexer_loss",
    "locate_entries",
    "minimax_sparse_attention_block_max",
    "minimax_sparse_attention_gathered_gqa",
    "minimax_sparse_attention_indexer_loss",
    "minimax_sparse_attention_select",
    "minimax_sparse_attention_select_topk_blocks",
    "minimax_sparse_attention_selected_token_positions",
    "neighborhood_attention",
    "select_blocks",
    "select_entries",
]
