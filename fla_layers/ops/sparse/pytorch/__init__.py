"""The sparse ops in plain PyTorch. The functions of the same names in `kernels` say what each returns."""

from fla_layers.ops.sparse.pytorch.attention import attend, attend_backward
from fla_layers.ops.sparse.pytorch.pooling import compress, compress_backward
from fla_layers.ops.sparse.pytorch.scores import block_peaks, divergence, head_sums, head_sums_backward
from fla_layers.ops.sparse.pytorch.selection import block_argmax, block_positions, top_k

__all__ = [
    "attend",
    "attend_backward",
    "block_argmax",
    "block_peaks",
    "block_positions",
    "compress",
    "compress_backward",
    "divergence",
    "head_sums",
    "head_sums_backward",
    "top_k",
]
