"""The scan as a torch.library op. Its gradient is the same scan in the other direction."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fla_layers.ops._common.backend import uses_triton
from fla_layers.ops._common.card import ceil_div
from fla_layers.ops._common.sequences import Sequences
from fla_layers.ops.cumsum import pytorch


@torch.library.custom_op("fla_layers::scan", mutates_args=())
def scan(
    x: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    chunk_size: int | None,
    reverse: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """Sums along `axis` within chunks, or within whole sequences if `chunk_size` is None."""
    view = x.reshape(x.shape[:axis].numel(), x.shape[axis], x.shape[axis + 1 :].numel())
    sequences = Sequences.of(view, offsets, "offsets")
    if offsets is not None and indices is not None and chunk_size is not None:
        _check_indices(indices, offsets, chunk_size)
    on_triton = uses_triton(backend, x)
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=dtype)

    if on_triton:
        from fla_layers.ops.cumsum import kernel

        sums = kernel.scan(view, sequences, chunk_size, reverse, dtype, indices)
    else:
        sums = pytorch.scan(view, sequences, chunk_size, reverse, dtype).contiguous()
    return sums.view(x.shape).detach()  # autograd would forbid changing a view in place


def _check_indices(indices: Tensor, offsets: Tensor, chunk_size: int) -> None:
    if indices.device.type != "cpu" or offsets.device.type != "cpu":
        return
    expected = [
        [sequence, chunk]
        for sequence, (start, end) in enumerate(pairwise(offsets.tolist()))
        for chunk in range(ceil_div(end - start, chunk_size))
    ]
    if sorted(indices.tolist()) != expected:
        raise ValueError(
            f"indices has {len(indices)} rows that do not match offsets: "
            f"expected each of the {len(expected)} chunks of {chunk_size} tokens once, as (sequence, chunk within it)"
        )


@scan.register_fake
def _(
    x: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    axis: int,
    chunk_size: int | None,
    reverse: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, offsets, indices, ctx.axis, ctx.chunk_size, ctx.reverse, _, ctx.backend = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(offsets, indices)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, indices = ctx.saved_tensors
    if ctx.dtype == torch.float64:
        grad = grad.double()
    return scan(grad, offsets, indices, ctx.axis, ctx.chunk_size, not ctx.reverse, ctx.dtype, ctx.backend), *[None] * 7


scan.register_autograd(_backward, setup_context=_save)
