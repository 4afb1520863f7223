"""Softmax attention in Triton. Each `bind_x` plans for a layout, and returns a function like `x` of the PyTorch path.

Kernels call the number of KV heads H, the query heads of each G, and the head sizes K and V. BM and BN are tiles of
rows and keys, and BK and BV the channels that K and V are padded to. Row r of a group is token r // G and query head
r % G of the program's KV head.
"""

from fla_layers.ops.attention.kernels.gradients import bind_backward
from fla_layers.ops.attention.kernels.outputs import bind_forward
