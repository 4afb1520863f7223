"""From gates to decays, on the PyTorch path."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.ops.cumsum import chunk_local_cumsum
from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.records import GATE_FLOOR, MILD_LOG_DECAY


class Decays:
    """The decays within each chunk, as [chunks, HV, C, K or 1] factors that never overflow. It takes over `gates`."""

    def __init__(self, gates: Tensor) -> None:
        self.gates = gates.clamp_(min=GATE_FLOOR)
        sums = _sums(self.gates, CHUNK_SIZE)
        total = sums[:, :, -1:]
        # Looking at the values would make another device wait, so there all gates count as steep.
        self.mild = total.device.type == "cpu" and bool((total > MILD_LOG_DECAY).all())
        self.to_end = (total - sums if self.mild else _sums_after(self.gates, CHUNK_SIZE)).exp_()
        self.from_start = sums.exp_()

    def pairings(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields (a, b, pairs). The decay from token j to a later i is the sum of their a[i] * b[j] * pairs[i, j].

        Where j is not before i, `pairs` is 0, but a[i] * b[j] may overflow.
        """
        rows = torch.arange(CHUNK_SIZE, device=self.gates.device)
        i, j = rows[:, None], rows[None, :]
        if self.mild:
            half = self.from_start[:, :, -1:].rsqrt()
            yield self.from_start * half, self.to_end * half, (j < i).to(half)
        elif self.gates.shape[3] == 1:
            one = self.gates.new_ones(())
            yield one, one, _sums(self.gates.where(j < i, 0), CHUNK_SIZE).exp_().tril_(-1)
        else:
            for level in range(CHUNK_SIZE.bit_length() - 1):
                size = 1 << level
                neighbours = (j < i) & ((i // size) ^ (j // size) == 1)
                yield _sums(self.gates, size).exp_(), _sums_after(self.gates, size).exp_(), neighbours.to(self.gates)

    def gradient(self, first: Tensor, steps: Tensor) -> Tensor:
        """dg, from that of each chunk's first gates and its steps from each token to the next."""
        dg = _sums(torch.cat([first[:, :, None], steps[:, :, :-1]], 2).sum_to_size(self.gates.shape), CHUNK_SIZE)
        return dg if self.mild else dg.masked_fill_(self.gates <= GATE_FLOOR, 0)


def _sums(x: Tensor, size: int, reverse: bool = False) -> Tensor:
    return chunk_local_cumsum(x, size, reverse, backend="torch")


def _sums_after(gates: Tensor, size: int) -> Tensor:
    """For each token, the sum of the later gates in its block. A difference of two sums would lose small gates."""
    blocks = _sums(gates, size, reverse=True).unflatten(2, (CHUNK_SIZE // size, size))
    return F.pad(blocks, (0, 0, 0, 1))[:, :, :, 1:].flatten(2, 3)
