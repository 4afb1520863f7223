"""Adds up the programs' shares of small weights' gradients, in a fixed order, and rounds each to its weight's dtype."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch, allocator

_ROWS, _COLUMNS = tl.constexpr(256), tl.constexpr(16)


def bind_sum(programs: int, weights: Sequence[Tensor]) -> tuple[Callable[[], Tensor], Callable[[Tensor], tuple]]:
    """What allocates the shares, and what sums them. Each program has a row, with the weights end to end."""
    sizes, device = tuple([x.numel() for x in weights]), weights[0].device
    launch = Launch(sum_shares_kernel, ceil_div(sum(sizes), _COLUMNS.value), device, sizes=sizes, rows=programs)
    buffers = [allocator(x.shape, x.dtype, device) for x in weights]

    def run(shares: Tensor) -> tuple[Tensor, ...]:
        launch(shares, sums := tuple([new() for new in buffers]))
        return sums

    return allocator((programs, sum(sizes)), torch.float32, device), run


@triton.jit(do_not_specialize=["rows"])
def sum_shares_kernel(shares: tl.tensor, sums: tl.tuple, sizes: tl.tuple, rows: tl.tensor) -> None:
    width = sizes[0]
    for index in tl.static_range(1, len(sizes)):
        width += sizes[index]
    column, parts = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.zeros([_ROWS, _COLUMNS], tl.float32)
    for first in range(0, rows, _ROWS):
        row = first + tl.arange(0, _ROWS)[:, None].to(tl.int64)
        parts += tl.load(shares + row * width + column[None, :], (row < rows) & (column[None, :] < width), 0.0)
    total = tl.sum(parts, 0)
    for index in tl.static_range(len(sizes)):
        tl.store(sums[index] + column, total, (column >= 0) & (column < sizes[index]))
        column -= sizes[index]
