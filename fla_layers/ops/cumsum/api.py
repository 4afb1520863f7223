"""Running sums along time: within chunks, or over whole sequences."""

import torch
from torch import Tensor

from fla_layers.ops._common.backend import Backend, accumulator_dtype, check_backend
from fla_layers.ops._common.checks import FLOAT_DTYPES, check_boundaries, check_dtype, check_index_table
from fla_layers.ops.cumsum.autograd import scan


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
        indices: a ready-made [chunks, 2] table of (sequence, chunk within it) for `offsets`. It saves building one.
        backend: "auto" takes Triton on a GPU and PyTorch elsewhere.

    Returns:
        The inclusive sums in the shape of `g`: float32, or float64 if `g` is.
    """
    _check_input("g", g, offsets, head_first, backend)
    if isinstance(chunk_size, bool) or not isinstance(chunk_size, int):
        raise TypeError(f"chunk_size must be an int, got {type(chunk_size).__name__}")
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}, expected at least 1")
    if indices is not None:
        if offsets is None:
            raise ValueError("indices lists the chunks of packed sequences, so it needs offsets, got None")
        check_index_table("indices", indices, g.device, chunks=None, columns=2)
    return scan(g, offsets, indices, 2 if head_first else 1, chunk_size, reverse, accumulator_dtype(g.dtype), backend)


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
    _check_input("s", s, offsets, head_first, backend)
    dtype = s.dtype if dtype is None else dtype
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype is {dtype}, expected {' or '.join(map(str, FLOAT_DTYPES))}")
    if dtype == torch.float64:
        s = s.double()
    return scan(s, offsets, None, 2 if head_first else 1, None, reverse, dtype, backend)


def _check_input(name: str, x: Tensor, offsets: Tensor | None, head_first: bool, backend: str) -> None:
    check_backend(backend)
    check_dtype(name, x)
    if x.ndim not in (3, 4):
        layout = "batch, heads, time" if head_first else "batch, time, heads"
        raise ValueError(f"{name} has shape {list(x.shape)}, expected [{layout}] or [{layout}, dim]")
    if offsets is not None:
        if head_first:
            raise ValueError("offsets needs head_first=False and input of shape [1, time, ...], got head_first=True")
        check_boundaries("offsets", offsets, x)
