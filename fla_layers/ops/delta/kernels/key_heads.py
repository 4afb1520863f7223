"""From the value heads' dq and dk to those of q and k: the sum over a group, and the way back through the L2 norm."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.delta.kernels.solve import NORM_EPS
from fla_layers.ops.recurrence.access import head_layout
from fla_layers.runtime.gpu import ceil_div, next_power_of_2
from fla_layers.runtime.launch import Launch, allocator


def bind_key_heads(x: Tensor, parts: int, normalize: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """The result takes q or k, and `parts` gradients for each of its heads, which it may overwrite."""
    if parts == 1 and not normalize:
        return lambda _, dx: dx
    batch, time, heads, size = x.shape
    width, rows, new = next_power_of_2(size), batch * time * heads, allocator(x.shape, x.dtype, x.device)
    block = 2048 // max(width, 16)
    launch = Launch(
        key_heads_kernel, ceil_div(rows, block), x.device, rows=rows, H=heads, X=head_layout(x, heads), PARTS=parts,
        ROWS=block, BK=width, NORMALIZE=normalize,
    )  # fmt: skip

    def key_heads(x: Tensor, dx: Tensor) -> Tensor:
        launch(x, dx, out := dx if parts == 1 else new())
        return out

    return key_heads


@triton.jit(do_not_specialize=["rows"])
def key_heads_kernel(
    x_in: tl.tensor, parts_in: tl.tensor, dx_out: tl.tensor, rows: tl.tensor, H: tl.constexpr, X: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = X[2]
    row, channels = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BK)[None, :]
    inside, dx = (row < rows) & (channels < K), tl.zeros([ROWS, BK], tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=min(PARTS, 4)):
        dx += tl.load(parts_in + (row * PARTS + part) * K + channels, inside, 0.0)
    if NORMALIZE:
        x = tl.load(x_in + row // H * X[0] + row % H * X[1] + channels, inside, 0.0).to(tl.float32)
        dx -= x * (tl.sum(x * dx, 1) / (tl.sum(x * x, 1) + NORM_EPS))[:, None]
    tl.store(dx_out + row * K + channels, dx, inside)
