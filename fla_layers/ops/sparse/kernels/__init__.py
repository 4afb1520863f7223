"""The sparse ops in Triton. Tensors are contiguous and not empty.

Each `bind_x` plans for a layout, and returns a function like `x` of the PyTorch path. The others run on pieces,
whose layouts may depend on values, so they look their plans up themselves.
"""

from fla_layers.ops.sparse.kernels.attention import bind_attend, bind_attend_backward
from fla_layers.ops.sparse.kernels.loss import divergence
from fla_layers.ops.sparse.kernels.pooling import bind_compress, bind_compress_backward
from fla_layers.ops.sparse.kernels.scores import block_peaks, head_sums, head_sums_backward
from fla_layers.ops.sparse.kernels.selection import bind_block_argmax, bind_block_positions, step_lists, top_k
from fla_layers.ops.sparse.kernels.step import bind_pool_ring, bind_rotate_heads, bind_write_items
