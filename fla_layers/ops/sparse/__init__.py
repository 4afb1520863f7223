"""Attention over part of the keys: a band of them, or a list for each query. These names are for the layers."""

from fla_layers.ops.sparse.api.minimax import group_scoring
from fla_layers.ops.sparse.api.neighborhood import Mode, checked_band
from fla_layers.ops.sparse.checks import MAX_BLOCK_SIZE, MAX_HEAD_SIZE, MAX_SHARED_HEAD_SIZE, MAX_TOP_K
from fla_layers.ops.sparse.loss import deferred_indexer_losses, indexer_loss
from fla_layers.ops.sparse.pattern import FAR, Band, Part, SparsePattern
from fla_layers.ops.sparse.plan import (
    attend,
    compress,
    pool_ring,
    rotate_heads,
    select_blocks,
    select_entries,
    write_items,
)
from fla_layers.ops.sparse.records import RingPooling, Rotating, Scoring, Writing, locate_entries
