"""A few rows through several linear maps in one launch. When decoding, each product alone is mostly waiting."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.records import Activation
from fla_layers.runtime.backend import needs_gradient
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import Launch, allocator
from fla_layers.runtime.records import tensors_of

MOST_ROWS = 64
MOST_WEIGHTS = 2**25  # larger products keep the card busy by themselves


def few_rows_launch(inputs: Activation) -> tuple[Launch | None, list[Callable[[], Tensor]]]:
    """With the allocators of its outputs. None where separate products are better."""
    (*leading, channels), device, dtype, matrices = inputs.x.shape, inputs.x.device, inputs.dtype, inputs.matrices
    rows, sizes = inputs.x.numel() // channels, tuple([len(matrix) for matrix in matrices])
    if len(sizes) < 2 or dtype.itemsize != 2 or rows > MOST_ROWS or not 0 < sum(sizes) * channels <= MOST_WEIGHTS:
        return None, []
    if needs_gradient(*tensors_of(inputs)) or not all(x.is_contiguous() and x.dtype == dtype for x in matrices):
        return None, []
    tile_rows, block, stages = (16, 32, 5) if rows <= 16 else (MOST_ROWS, 64, 4)
    launch = Launch(
        projections_kernel, sum(ceil_div(size, block) for size in sizes), device, sizes=sizes, rows=rows,
        CHANNELS=channels, ROWS=tile_rows, BLOCK=block, STEP=128,
        num_stages=stages if gpu_info(device).hopper_or_later else 2,
    )  # fmt: skip
    return launch, [allocator((*leading, size), dtype, device) for size in sizes]


@triton.jit(do_not_specialize=["rows"])
def projections_kernel(
    x_in: tl.tensor, matrices: tl.tuple, outputs: tl.tuple, sizes: tl.tuple, rows: tl.tensor,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program makes BLOCK columns of one output."""
    matrix, output, size, first = matrices[0], outputs[0], tl.cast(sizes[0], tl.int32), tl.program_id(0) * BLOCK
    for index in tl.static_range(1, len(matrices)):
        if first >= size:
            first -= tl.cdiv(size, BLOCK) * BLOCK
            matrix, output, size = matrices[index], outputs[index], tl.cast(sizes[index], tl.int32)

    row, column = tl.arange(0, ROWS)[:, None], first + tl.arange(0, BLOCK)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for offset in range(0, CHANNELS, STEP):
        channel = offset + tl.arange(0, STEP)[None, :]
        x = tl.load(x_in + row * CHANNELS + channel, (row < rows) & (channel < CHANNELS), 0.0)
        inside = (column[:, None] < size) & (channel < CHANNELS)
        total = tl.dot(x, tl.trans(tl.load(matrix + column[:, None] * CHANNELS + channel, inside, 0.0)), total)
    tl.store(output + row * size + column[None, :], total, (row < rows) & (column[None, :] < size))
