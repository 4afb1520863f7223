"""Neighborhood attention (Hassani et al., 2022, arXiv:2204.07143) along one axis."""

from typing import Literal, get_args

from torch import Tensor

from fla_layers.ops.attention.checks import checked_qkv
from fla_layers.ops.sparse.checks import MAX_DILATION, MAX_HEAD_SIZE
from fla_layers.ops.sparse.pattern import Band, Part, SparsePattern
from fla_layers.ops.sparse.plan import attend
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_boundaries, check_integers, check_sizes, checked_scale

Mode = Literal["clip", "shift", "causal"]


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int,
    dilation: int = 1,
    *,
    mode: Mode = "clip",
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each token attends to its nearest neighbours among the tokens a multiple of `dilation` away.

    Args:
        q: [B, T, H, K], with K up to 256.
        k, v: [B, T, Hkv, K] and [B, T, Hkv, V], with Hkv a divisor of H and V up to 256.
        mode: "clip" takes `kernel_size // 2` neighbours on each side, and fewer at the ends. "shift", as in NATTEN,
            takes `kernel_size` tokens and slides inwards at the ends; an even size has the extra one on the left.
            "causal" takes the `kernel_size` tokens that end with the query.
        scale: multiplies the scores; K ** -0.5 by default.
        cu_seqlens: [N + 1] boundaries from 0 to T, for sequences packed into batch size 1.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        [B, T, H, V] in v's dtype.
    """
    band = checked_band(kernel_size, dilation, mode)
    q, k, v = checked_qkv(q, k, v, same_length=True, most=MAX_HEAD_SIZE)
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, q)
    part = Part(k, v, SparsePattern(band, cu_seqlens, cu_seqlens))
    return attend(q, [part], None, checked_scale(scale, q.shape[3]), backend)[0]


def checked_band(kernel_size: int, dilation: int, mode: str) -> Band:
    check_integers(1, kernel_size=kernel_size)
    check_sizes(MAX_DILATION, dilation=dilation)
    if mode not in get_args(Mode):
        raise ValueError(f"mode is {mode!r}, expected 'clip', 'shift' or 'causal'")
    return Band.neighborhood(kernel_size, dilation, mode)
