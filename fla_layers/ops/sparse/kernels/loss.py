"""The KL divergence between rows of attention weights and rows of index scores."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.kernels.softmax import LOWEST
from fla_layers.ops.sparse.kernels.launches import per_layout
from fla_layers.ops.sparse.tiles import choose_row_tile
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.launch import Launch


@triton.jit(do_not_specialize=["rows", "width"])
def divergence_kernel(
    losses: tl.tensor, shares: tl.tensor, scores: tl.tensor, counted: tl.tensor, rows: tl.tensor, width: tl.tensor,
    H: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    peak, mass = tl.full([BM], LOWEST, tl.float32), tl.zeros([BM], tl.float32)
    totals = tl.zeros([BM, BN], tl.float32)
    for start in range(0, width, BN):
        column = start + tl.arange(0, BN)
        offset, inside = row[:, None] * width + column, (row < rows)[:, None] & (column < width)
        score = tl.load(scores + offset, inside, -float("inf"))
        next_peak = tl.maximum(peak, tl.max(score, 1))
        peak, mass = next_peak, mass * tl.exp(peak - next_peak) + tl.sum(tl.exp(score - next_peak[:, None]), 1)
        totals += tl.load(shares + offset, inside, 0.0)
    total = tl.sum(totals, 1)
    active = total != 0
    if counted is not None:
        active &= tl.load(counted + row // H, row < rows, 0) != 0
    total, log_mass = tl.where(active, total, 1.0), tl.log(tl.where(active, mass, 1.0))

    loss = tl.zeros([BM], tl.float32)
    for start in range(0, width, BN):
        column = start + tl.arange(0, BN)
        offset, inside = row[:, None] * width + column, (row < rows)[:, None] & (column < width)
        target = tl.load(shares + offset, inside & active[:, None], 0.0) / total[:, None]
        log_guess = tl.load(scores + offset, inside, LOWEST) - peak[:, None] - log_mass[:, None]
        loss += tl.sum(tl.where(target == 0, 0.0, target * (tl.log(tl.where(target == 0, 1.0, target)) - log_guess)), 1)
        tl.store(shares + offset, tl.where(active[:, None], tl.exp(log_guess) - target, 0.0), inside)
    tl.store(losses + row, loss, row < rows)


@per_layout
def divergence(shares: Tensor, *_: Tensor | None) -> Callable[..., tuple[Tensor, Tensor]]:
    """KL(shares, normalised | softmax of scores) of [B, T, H, width], and its gradient, which overwrites `shares`.

    Rows without shares, and the tokens not `counted` [B, T], get zeros.
    """
    rows, tile = shares.shape[:3].numel(), choose_row_tile(shares.shape[3])
    launch = Launch(
        divergence_kernel, ceil_div(rows, tile.rows), shares.device, rows=rows, width=shares.shape[3],
        H=shares.shape[2], BM=tile.rows, BN=tile.keys, num_warps=tile.warps,
    )  # fmt: skip

    def run(shares: Tensor, scores: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
        launch(losses := shares.new_empty(shares.shape[:3]), shares, scores, counted)
        return losses, shares

    return run
