"""A causal convolution over the last few real tokens of the same document."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fla_layers.layers.parts.positions import inverse, real_tokens_first, reorder
from fla_layers.ops import short_convolution
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.sequences import boundaries_of, to_device


class ConvolutionLayout(NamedTuple):
    """What the convolutions of one call have in common."""

    cu_seqlens: Tensor | None = None
    with_histories: bool = True
    lengths: Tensor | None = None  # the number of real tokens in each sequence
    orders: tuple[Tensor, Tensor] | None = None  # to where each sequence's masked tokens come last, and back


def convolution_layout(
    x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, with_histories: bool
) -> ConvolutionLayout:
    lengths, orders, time = None, None, x.shape[1]
    if mask is not None and with_histories:
        if cu_seqlens is None:
            lengths = mask.sum(1)
        else:
            lengths = boundaries_of(mask[0])[to_device(cu_seqlens, x.device).clamp(0, time)].diff()
    if mask is not None and time > 1:
        order = real_tokens_first(mask, cu_seqlens)
        orders = order, inverse(order)
    return ConvolutionLayout(cu_seqlens, with_histories, lengths, orders)


class ShortConvolution(nn.Module):
    """Filters each channel of [B, T, C] along time, then applies SiLU.

    It has the weights of a depthwise `nn.Conv1d` but is none, since adapters would give it that layout.
    """

    def __init__(self, channels: int, width: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5
        for weight in self.parameters():
            nn.init.uniform_(weight, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, width={self.weight.shape[2]}, bias={self.bias is not None}"

    def forward(
        self,
        x: Tensor,
        history: Tensor | None = None,
        layout: ConvolutionLayout | None = None,
        backend: Backend = "auto",
    ) -> tuple[Tensor, Tensor | None]:
        """`history` has each sequence's last `width - 1` real inputs. Returns the output and the next history."""
        cu_seqlens, with_histories, lengths, orders = ConvolutionLayout() if layout is None else layout
        if history is not None and cu_seqlens is not None and not with_histories:
            # Of the documents in a rank's slice, only the first has a past.
            history = F.pad(history, (0, 0, 0, 0, 0, cu_seqlens.shape[0] - 2))
        x = x if orders is None else reorder(x, orders[0])
        output, history = short_convolution(
            x, self.weight, self.bias, history, with_histories, cu_seqlens=cu_seqlens, lengths=lengths, backend=backend
        )
        return output if orders is None else reorder(output, orders[1]), history
