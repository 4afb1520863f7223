"""Context parallelism: neighbouring processes read the same batch, and each keeps a slice of its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset

from fla_layers.cli.data.windows import OrderedSamples, Packer, ShuffledSamples
from fla_layers.layers import ContextGroup


@dataclass(frozen=True)
class RepeatedBatches(Dataset):
    """Each batch `times` times in a row. The Trainer deals batches out to the processes in turn."""

    samples: ShuffledSamples | OrderedSamples
    batch_size: int
    times: int

    def __len__(self) -> int:
        return len(self.samples) * self.times

    def __getitem__(self, index: int) -> np.ndarray:
        batch, row = divmod(index, self.batch_size)
        return self.samples[batch // self.times * self.batch_size + row]


class Slicer:
    """Lays a batch's rows end to end before it slices them, so that as few documents as possible are cut."""

    def __init__(self, pack: Packer, slices: int) -> None:
        """All processes must call this."""
        self._pack = pack
        self._group, _ = dist.new_subgroups(slices)

    def __call__(self, windows: Sequence[np.ndarray]) -> dict[str, Any]:
        batch = self._pack(windows)
        rows, length = batch["input_ids"].shape
        boundaries = batch.pop("cu_seqlens", torch.arange(rows + 1) * length)
        context = ContextGroup.even(self._group, rows * length)
        sliced = {name: context.slice(x.view(1, -1)) for name, x in batch.items()}
        return sliced | {"cu_seqlens": boundaries, "process_group": context}
