"""The sparse ops in Triton, with the same functions as the PyTorch path. Tensors are contiguous and not empty."""

from fla_layers.ops.sparse.kernels.blocks import block_argmax, block_positions
from fla_layers.ops.sparse.kernels.gradients import attend_backward
from fla_layers.ops.sparse.kernels.loss import divergence
from fla_layers.ops.sparse.kernels.outputs import attend
from fla_layers.ops.sparse.kernels.pooling import compress, compress_backward
from fla_layers.ops.sparse.kernels.ranking import top_k
from fla_layers.ops.sparse.kernels.score_gradients import head_sums_backward
from fla_layers.ops.sparse.kernels.scores import block_peaks, head_sums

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
