"""Turns the ways in which transformers marks packed documents into boundaries."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fla_layers.ops._common.checks import INDEX_DTYPES, check_dtype, check_shape


def find_boundaries(
    x: Tensor, mask: Tensor | None, position_ids: Tensor | None, seq_idx: Tensor | None
) -> Tensor | None:
    """`cu_seqlens` for the rows of `x` laid end to end, or None if no row holds more than one document.

    The number of documents sets a shape, so this waits for the device, once.
    """
    name, marks = ("position_ids", position_ids) if seq_idx is None else ("seq_idx", seq_idx)
    if marks is None:
        return None
    batch, time = x.shape[:2]
    check_dtype(name, marks, INDEX_DTYPES)
    check_shape(name, marks, batch=1 if marks.shape[:1] == (1,) else batch, time=time)
    if batch == 0 or time < 2:
        return None

    # Padding carries arbitrary marks, so each real token is compared with the real token before it.
    marks = marks.to(x.device).expand(batch, time)
    real = torch.ones_like(marks, dtype=torch.bool) if mask is None else mask
    index = torch.arange(time, device=x.device)
    previous = torch.where(real, index, -1).cummax(1).values[:, :-1]
    step = marks[:, 1:] - marks.gather(1, previous.clamp_min(0))
    # Positions may or may not count the masked tokens in between.
    continues = (step >= 1) & (step <= index[1:] - previous) if seq_idx is None else step == 0
    starts = F.pad(real[:, 1:] & (previous >= 0) & ~continues, (1, 0), value=True)

    boundaries = F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()
    if torch.compiler.is_compiling():
        # A graph cannot branch on the count, and one document in each row is valid packing too.
        torch._check(boundaries.shape[0] >= 2)
        return boundaries
    return boundaries if boundaries.shape[0] > batch + 1 else None


def boundaries_across_ranks(
    cu_seqlens: Tensor | None, position_ids: Tensor | None, seq_idx: Tensor | None
) -> Tensor | None:
    """`cu_seqlens` on the CPU, where every layer reads it. A slice of the other marks says too little."""
    if cu_seqlens is not None:
        check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
        return cu_seqlens.cpu()
    if position_ids is not None or seq_idx is not None:
        name = "position_ids" if seq_idx is None else "seq_idx"
        raise ValueError(f"{name} came with process_group, expected cu_seqlens for packed documents, or nothing")
    return None
