"""The scans in Triton. docs/scan-kernels.md explains them.

A tile has `chunks` unrelated chunks of `groups * depth` rows by `columns`. It is held as its `parts`: for each of the
`depth` steps within a group, a [chunks, groups, columns] tensor. Parts and groups are in the order of summation, so
only reading and writing know the direction.
"""

from fla_layers.ops.cumsum.kernels.launch import scan

__all__ = ["scan"]
