"""A few rows through several linear maps in one launch. When decoding, each product alone is mostly waiting."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.fused.route import is_ordinary
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import on_device_of

MOST_ROWS = 64
MOST_WEIGHTS = 2**25  # larger products keep the card busy by themselves
_BLOCK = 32


def suits_one_launch(x: Tensor, matrices: Sequence[Tensor]) -> bool:
    return (
        len(matrices) > 1
        and x.dtype.itemsize == 2
        and x.numel() <= MOST_ROWS * x.shape[-1]
        and 0 < sum(matrix.numel() for matrix in matrices) <= MOST_WEIGHTS
        and all(is_ordinary(each) and each.is_contiguous() for each in matrices)
        and all(each.dtype == x.dtype and each.device == x.device for each in matrices)
    )


def project_few_rows(x: Tensor, matrices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    rows, sizes = x.numel() // x.shape[-1], tuple(matrix.shape[0] for matrix in matrices)
    outputs = tuple(x.new_empty(*x.shape[:-1], size) for size in sizes)
    stages = 5 if gpu_info(x.device).hopper_or_later else 2
    with on_device_of(x):
        projections_kernel[(sum(ceil_div(size, _BLOCK) for size in sizes),)](
            x, tuple(matrices), outputs, sizes, rows, CHANNELS=x.shape[-1], ROWS=16 if rows <= 16 else MOST_ROWS,
            BLOCK=_BLOCK, STEP=128, num_stages=stages, enable_fp_fusion=True,
        )  # fmt: skip
    return outputs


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
