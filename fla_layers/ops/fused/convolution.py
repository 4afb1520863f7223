"""The short causal convolution."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.ops.fused import pytorch
from fla_layers.ops.fused.route import (
    check_backward,
    check_floats,
    contiguous,
    kernels,
    needs_gradient,
    runs_kernels,
)
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.checks import check_boundaries, check_index_table, check_shape
from fla_layers.runtime.sequences import Sequences, to_device


def short_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    history: Tensor | None = None,
    output_history: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    lengths: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Filters each channel over the last W tokens of the same sequence, then applies SiLU.

    Args:
        x: [B, T, C].
        weight, bias: [C, 1, W] and [C], as a depthwise `nn.Conv1d` holds them. The last tap is the current token's.
        history: [N, W - 1, C], the inputs before each sequence; zeros by default. It is not modified.
        output_history: Also return the history that continues each sequence.
        cu_seqlens: [N + 1] boundaries from 0 to T, for sequences packed into batch size 1.
        lengths: [N], how many tokens of each sequence the next history follows, where the rest is padding.

    Returns:
        The output [B, T, C], and the next history or None, both in x's dtype.
    """
    check_floats(backend, ("bias", "history"), x=x, weight=weight, bias=bias, history=history)
    check_shape("x", x, batch=None, time=None, channels=None)
    count, _, channels = x.shape
    check_shape("weight", weight, channels=channels, inputs=1, width=None)
    reach = weight.shape[2] - 1
    if reach < 0:
        raise ValueError("weight has width 0, expected at least 1")
    if bias is not None:
        check_shape("bias", bias, channels=channels)
    x = follow_autocast(x)
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, x)
        count = cu_seqlens.shape[0] - 1
        # A tracer cannot read the values.
        is_traced = torch.compiler.is_compiling()
        cu_seqlens = to_device(cu_seqlens, x.device) if is_traced else Sequences.of(x, cu_seqlens).boundaries
    if history is not None:
        check_shape("history", history, sequences=count, reach=reach, channels=channels)
        history = history.to(x.dtype)
    if lengths is not None:
        check_index_table("lengths", lengths, x.device, sequences=count)
        lengths = to_device(lengths, x.device)

    if not runs_kernels(backend, x, weight, bias, history):
        output = pytorch.convolve(x, weight, bias, history, cu_seqlens)
    elif needs_gradient(x, weight, bias, history):
        output = _Convolution.apply(*contiguous(x, weight, bias, history), cu_seqlens)
    else:
        following = x.new_empty(count, reach, channels) if output_history else None
        return kernels().convolve(*contiguous(x, weight, bias, history), cu_seqlens, lengths, following), following
    return output, pytorch.next_history(x, history, cu_seqlens, lengths, reach) if output_history else None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        return kernels().convolve(*tensors, None, None)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        check_backward(d_output)
        return *kernels().convolve_backward(d_output.contiguous(), *ctx.saved_tensors), None
