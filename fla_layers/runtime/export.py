"""Keeps `torch.export` from tying a graph to some of the lengths."""

from typing import Any

import torch


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def unguarded(size: int) -> int:
    """For a size such as `length // 64`, before a tensor gets it.

    Export assumes of a length that 0 and 1 behave like the rest, but guards against both in a size that is derived
    from one. It has no such guards for a size that it cannot see through.
    """
    if not is_exporting():
        return size
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    if has_static_value(size):
        return size
    opaque: Any = torch.zeros((), dtype=torch.int64, device="cpu").add(size).item()
    torch._check(opaque >= 0)
    return opaque
