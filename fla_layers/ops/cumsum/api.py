"""Running sums: along any axis, over their total, and along time within chunks or sequences."""

import torch
from torch import Tensor

from fla_layers.ops.cumsum import checks
from fla_layers.ops.cumsum.plan import normed_scan, scan, scan_into
from fla_layers.ops.cumsum.records import Scan, ScanInto
from fla_layers.runtime.backend import Backend, accumulator_dtype
from fla_layers.runtime.checks import FLOAT_DTYPES, check_dtype, check_index_table, check_integers


def cumsum(
    x: Tensor,
    dim: int = 1,
    *,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`torch.cumsum` at the speed of a copy, with the same bits on every run.

    Args:
        x: of any shape and strides.
        dim: the axis to sum along.
        dtype: of the result, to which `x` is cast first. By default that of `out`; else int64 for integers and bool,
            float32 for half precision under a GPU's autocast, and otherwise that of `x`. Half precision accumulates
            in float32.
        reverse: sum from each element to the end.
        out: receives the result, and may be `x`. It has the shape of `x`, or is empty and is resized. No gradient.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The inclusive sums in the shape of `x`.
    """
    axis = checks.checked_axis(x, dim)
    if dtype is not None:
        dtype = checks.checked_dtype("dtype", dtype, checks.RESULT_DTYPES)
    if out is not None:
        checks.check_out(out, x, dtype)
        dtype = out.dtype
    elif dtype is None:
        dtype = checks.checked_dtype("the dtype of x", checks.default_dtype(x, torch.int64), checks.RESULT_DTYPES)

    if x.is_complex() or dtype.is_complex:
        x = x.to(dtype)
    if out is not None and out.shape != x.shape:
        out.resize_(x.shape)
    if dtype.is_complex:
        parts = torch.view_as_real(torch.atleast_1d(x.resolve_conj()))
        sums = torch.view_as_complex(cumsum(parts, axis, reverse=reverse, backend=backend)).view(x.shape)
        return sums if out is None else out.copy_(sums)
    inputs = Scan(x, axis, dtype, backend, bool(reverse), True)
    if out is None:
        return scan(inputs)
    scan_into(ScanInto(out, inputs))
    return out


def normed_cumsum(x: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None, backend: Backend = "auto") -> Tensor:
    """Running sums over their total: from weights to the distribution function that sampling searches.

    For non-negative input with a positive total, the result never decreases, does not move at a zero, and ends at
    exactly 1. A total of zero, inf or NaN makes its whole row NaN.

    Args:
        x: of any shape and strides.
        dim: the axis to sum along.
        dtype: of the result. By default that of `x`; torch's default float for integers and bool, and float32 for half
            precision under a GPU's autocast. Sums accumulate in float32, or float64 if either dtype is.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.
    """
    axis = checks.checked_axis(x, dim)
    check_dtype("x", x, checks.REAL_DTYPES)
    dtype = checks.default_dtype(x, torch.get_default_dtype()) if dtype is None else dtype
    return normed_scan(Scan(x, axis, checks.checked_dtype("dtype", dtype, FLOAT_DTYPES), backend))


def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    offsets: Tensor | None = None,
    indices: Tensor | None = None,
    head_first: bool = True,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Sums along time within each chunk. Unlike the attention ops, it takes heads before time by default.

    Args:
        g: [B, H, T] or [B, H, T, D]; with `head_first=False`, [B, T, H] or [B, T, H, D].
        chunk_size: any positive number. Chunks count from the start of each sequence, in either direction.
        reverse: sum from each token to the end of its chunk.
        offsets: [N + 1] boundaries of packed sequences. Needs `head_first=False` and batch size 1.
        indices: a ready-made [chunks, 2] table of (sequence, chunk within it) for `offsets`. It saves a search.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The inclusive sums in the shape of `g`: float32, or float64 if `g` is.
    """
    checks.check_timed_input("g", g, offsets, head_first)
    check_integers(1, chunk_size=chunk_size)
    if indices is not None:
        if offsets is None:
            raise ValueError("indices lists the chunks of packed sequences, so it needs offsets, got None")
        check_index_table("indices", indices, g.device, chunks=None, columns=2)
    axis = 2 if head_first else 1
    return scan(Scan(g, axis, accumulator_dtype(g.dtype), backend, bool(reverse), False, chunk_size, offsets, indices))


def chunk_global_cumsum(
    s: Tensor,
    dtype: torch.dtype | None = None,
    reverse: bool = False,
    offsets: Tensor | None = None,
    head_first: bool = True,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Sums along time over each whole sequence. Unlike the attention ops, it takes heads before time by default.

    Args:
        s: [B, H, T] or [B, H, T, D]; with `head_first=False`, [B, T, H] or [B, T, H, D].
        dtype: of the result; that of `s` by default. Sums accumulate in float32, or float64 if either dtype is.
        reverse: sum from each token to the end of its sequence.
        offsets: [N + 1] boundaries of packed sequences. Needs `head_first=False` and batch size 1.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The inclusive sums in the shape of `s`.
    """
    checks.check_timed_input("s", s, offsets, head_first)
    dtype = s.dtype if dtype is None else checks.checked_dtype("dtype", dtype, FLOAT_DTYPES)
    return scan(Scan(s, 2 if head_first else 1, dtype, backend, bool(reverse), offsets=offsets))
