"""A causal convolution over the last few real tokens of the same document."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fla_layers.layers.checks import boolean_mask
from fla_layers.layers.parts.positions import inverse, real_tokens_first, reorder, zero_masked
from fla_layers.ops.fused import convolution_step, short_convolution
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.sequences import boundaries_of, to_device


class ConvolutionLayout(NamedTuple):
    """What the convolutions of one call have in common."""

    cu_seqlens: Tensor | None
    with_histories: bool
    lengths: Tensor | None  # the number of real tokens in each sequence
    orders: tuple[Tensor, Tensor] | None  # to where each sequence's masked tokens come last, and back
    in_place: bool  # whether this is a step that may overwrite the histories


def convolution_layout(
    x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, with_histories: bool, in_place: bool = False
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
    return ConvolutionLayout(cu_seqlens, with_histories, lengths, orders, in_place and time == 1)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, layout: ConvolutionLayout, backend: Backend
) -> tuple[Tensor, Tensor | None]:
    """`short_convolution` over the real tokens alone."""
    cu_seqlens, with_histories, lengths, orders, in_place = layout
    if in_place and history is not None:
        return convolution_step(x, weight, bias, history, lengths, backend)
    x = x if orders is None else reorder(x, orders[0])
    output, history = short_convolution(
        x, weight, bias, history, with_histories, cu_seqlens=cu_seqlens, lengths=lengths, backend=backend
    )
    return output if orders is None else reorder(output, orders[1]), history


class ShortConvolution(nn.Module):
    """Filters each channel of [B, T, C] along time, then applies SiLU.

    It has the weights of a depthwise `nn.Conv1d` but is none, since adapters would give it that layout.

    Args:
        channels: C.
        width: How many real tokens an output sees, its own included.
        bias: Whether each channel has one.
    """

    def __init__(self, channels: int, width: int = 4, bias: bool = False) -> None:
        super().__init__()
        check_integers(1, channels=channels, width=width)
        self.width = width
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and the bias uniformly, up to `width ** -0.5` in size."""
        bound = self.width**-0.5
        for weight in self.parameters():
            nn.init.uniform_(weight, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, width={self.width}, bias={self.bias is not None}"

    def forward(
        self,
        x: Tensor,
        history: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        backend: Backend = "auto",
        layout: ConvolutionLayout | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and the next history.

        Args:
            history: [sequences, width - 1, C], each sequence's last real inputs. None means zeros.
            mask: [B, T], zero at tokens to skip.
            cu_seqlens: Boundaries of the sequences packed in a batch of one row.
            layout: Takes the place of those two, for several convolutions that share them.
        """
        if layout is None:
            mask = None if mask is None else boolean_mask(mask, x, "mask")
            x, layout = zero_masked(x, mask), convolution_layout(x, mask, cu_seqlens, with_histories=True)
        return convolve(x, self.weight, self.bias, history, layout, backend)
