"""The sparse ops as torch.library ops, behind functions that take checked arguments and a `SparsePattern`."""

from fla_layers.ops.sparse.registered.attention import attend
from fla_layers.ops.sparse.registered.loss import indexer_loss
from fla_layers.ops.sparse.registered.pooling import compress
from fla_layers.ops.sparse.registered.scores import index_scores
from fla_layers.ops.sparse.registered.selection import (
    block_argmax,
    block_positions,
    select_blocks,
    select_entries,
    top_k,
)

__all__ = [
    "attend",
    "block_argmax",
    "block_positions",
    "compress",
    "index_scores",
    "indexer_loss",
    "select_blocks",
    "select_entries",
    "top_k",
]
