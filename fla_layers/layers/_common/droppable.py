"""Which of the latest tokens a cache may still forget."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Droppable(NamedTuple):
    tokens: int = 0
    masked: Tensor | None = None  # [B, at most `tokens`], for the latest of them; those before are all real

    def after(self, tokens: int, mask: Tensor | None, rollback: int) -> "Droppable":
        """After a call of `tokens` more."""
        if not rollback:
            return Droppable()
        if mask is None:
            masked = None if self.masked is None else F.pad(self.masked, (0, min(tokens, rollback)))
        else:
            masked = ~mask[:, -rollback:]
            masked = masked if self.masked is None else torch.cat([self.masked, masked], 1)
        return Droppable(min(self.tokens + tokens, rollback), None if masked is None else masked[:, -rollback:])

    def without(self, n: int) -> tuple["Droppable", Tensor | None]:
        """What is left after dropping `n`, and how many of each row's dropped tokens were masked."""
        if self.masked is None:
            return Droppable(self.tokens - n), None
        kept = max(self.masked.shape[1] - n, 0)
        return Droppable(self.tokens - n, self.masked[:, :kept]), self.masked[:, kept:].sum(1)

    def fork(self, rows: Tensor | list[int]) -> "Droppable":
        return self if self.masked is None else Droppable(self.tokens, self.masked[rows])
