"""Softmax attention in Triton, with the same functions as the PyTorch path.

Kernels call the number of KV heads H, the query heads of each G, and the head sizes K and V. BM, BN and BD are tiles of
rows, keys and channels. Row r of a group is token r // G and query head r % G of the program's KV head.
"""

from fla_layers.ops.attention.kernels.gradients import backward
from fla_layers.ops.attention.kernels.outputs import forward, launcher_for
from fla_layers.ops.attention.kernels.plan import is_readable

__all__ = ["backward", "forward", "is_readable", "launcher_for"]
