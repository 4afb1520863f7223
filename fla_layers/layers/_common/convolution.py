"""A causal convolution over the last few real tokens of the same document."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fla_layers.ops._common.sequences import owners, to_device


class Timeline(NamedTuple):
    """An order of the tokens in which a plain convolution is right.

    Real tokens close ranks, a gap for its history precedes each new document, and masked tokens go last.
    """

    slots: Tensor  # [B, T], where each token goes
    real_tokens: Tensor  # [B, 1]
    length: int
    # For packed sequences that each have a history: the real tokens before each boundary, as [sequences + 1].
    real_before: Tensor | None = None


def plan_timeline(
    x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, gap: int, with_histories: bool
) -> Timeline | None:
    """None where the tokens are in such an order already."""
    if mask is None and cu_seqlens is None:
        return None
    length = x.shape[1]
    if mask is None:
        mask = x.new_ones(x.shape[:2], dtype=torch.bool)
    slots, real_before = mask.cumsum(1) - 1, None
    if cu_seqlens is not None:
        boundaries = to_device(cu_seqlens, x.device)
        if with_histories:
            real_before = F.pad(slots[0] + 1, (1, 0))[boundaries.clamp(0, length)]
        slots = slots + gap * owners(boundaries, length)
        length = length + gap * (cu_seqlens.shape[0] - 2)
    slots = torch.where(mask, slots, length - (~mask).cumsum(1))
    return Timeline(slots, mask.sum(1, keepdim=True), length, real_before)


class ShortConvolution(nn.Conv1d):
    """Filters each channel of [B, T, C] along time, then applies SiLU."""

    def __init__(self, channels: int, width: int, bias: bool) -> None:
        super().__init__(channels, channels, width, groups=channels, bias=bias)

    def forward(  # type: ignore[override]
        self, x: Tensor, history: Tensor | None = None, timeline: Timeline | None = None
    ) -> tuple[Tensor, Tensor]:
        """`history` has each sequence's last `width - 1` real inputs. Returns the output and the next history."""
        batch, time, channels = x.shape
        reach = self.kernel_size[0] - 1
        real_before = None if timeline is None else timeline.real_before
        if history is None:
            history = x.new_zeros(batch if real_before is None else len(real_before) - 1, reach, channels)
        if time == 0:
            # Still a function of the weights and the history: other ranks wait for the gradients of both.
            return self._filter(F.pad(torch.cat([history[:batch], x], 1), (0, 0, 0, 1)))[:, :0], history

        if timeline is None:
            inputs = torch.cat([history, x], 1)
            # A view would keep the whole prompt alive in the cache.
            return self._filter(inputs).contiguous(), inputs[:, time:].clone()

        slots = timeline.slots[..., None].expand_as(x)
        spread = x.new_zeros(batch, timeline.length, channels).scatter(1, slots, x)
        if real_before is not None:
            gaps = torch.arange(len(history) * reach, device=x.device).view(len(history), reach)
            inputs = F.pad(spread, (0, 0, reach, 0))
            inputs[0, real_before[:-1, None] + gaps] = history.to(x.dtype)
            return self._filter(inputs).gather(1, slots), inputs[0, real_before[1:, None] + gaps]

        inputs = torch.cat([history, spread], 1)
        latest = timeline.real_tokens + torch.arange(reach, device=x.device)
        return self._filter(inputs).gather(1, slots), inputs.gather(1, latest[..., None].expand_as(history))

    def _filter(self, inputs: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return F.silu(super().forward(inputs.mT)).mT
        # The compiler fuses these sums with their neighbours, and cannot lower conv1d for a length found in the data.
        time = inputs.shape[1] - self.kernel_size[0] + 1
        total = inputs.new_zeros(()) if self.bias is None else self.bias
        for offset, tap in enumerate(self.weight[:, 0].unbind(1)):
            total = total + tap * inputs.narrow(1, offset, time)
        return F.silu(total).to(inputs.dtype)
