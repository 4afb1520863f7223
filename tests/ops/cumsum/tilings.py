"""One input for each tiling that the scans can choose."""

from itertools import product
from typing import NamedTuple

import torch

from fla_layers.ops.cumsum.records import Task, sum_dtype
from fla_layers.ops.cumsum.tiles import choose_tiling
from fla_layers.runtime.gpu import H100
from fla_layers.runtime.sequences import Sequences

INNERS = [1, 2, 3, 4, 7, 8, 12, 13, 16, 20, 32, 33, 36, 64, 65, 68, 128, 1024, 1025]
CARDS = {"nvidia": H100, "other": H100._replace(nvidia=False)}
LENGTHS = [length for power in range(3, 16) for length in (2**power - 1, 2**power)]


class Example(NamedTuple):
    form: str  # "plain", "packed" or "normed"
    dtype: torch.dtype
    shape: tuple[int, int, int]
    shift: int  # elements between the start of the storage and that of the input
    card: str

    def __str__(self):
        return f"{self.form}-{str(self.dtype)[6:]}-{'x'.join(map(str, self.shape))}+{self.shift}-{self.card}"

    def input(self, make):
        return make([self.shift + torch.Size(self.shape).numel()], self.dtype)[self.shift :].view(self.shape)

    def task(self, device):
        x = self.input(lambda size, dtype: torch.empty(size, dtype=dtype, device=device))
        boundaries = torch.tensor([0, 3, self.shape[1]]) if self.form == "packed" else None
        return Task(x, self.dtype, Sequences(*self.shape[:2], boundaries), normed=self.form == "normed")


def tiling_of(task, card):
    """Builds also differ by direction, strides and the dtypes in memory, which leave the tile as it is."""
    tile, _, registers = choose_tiling(task, CARDS[card])
    return tile, registers, task.normed, sum_dtype(task.x.dtype, task.dtype).itemsize


def every_tiling(cards=CARDS):
    found = {}
    forms, dtypes = ["plain", "packed", "normed"], [torch.float32, torch.float64, torch.float16]
    for card, form, dtype, inner, length, shift in product(cards, forms, dtypes, INNERS, LENGTHS, [0, 1]):
        example = Example(form, dtype, (1 if form == "packed" else 3, length, inner), shift, card)
        found.setdefault(tiling_of(example.task("meta"), card), example)
    return found
