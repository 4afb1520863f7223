"""Spread a model over the processes with FSDP2, and a batch's tokens with context parallelism."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.data import Dataset

from fla_layers.cli.data.windows import OrderedSamples, Packer, ShuffledSamples
from fla_layers.cli.training.checkpoints import OPTIMIZER_NAME, damaged
from fla_layers.cli.training.ranks import Ranks
from fla_layers.layers import ContextGroup
from fla_layers.models import FLAForCausalLM

ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def shard(model: FLAForCausalLM, device: torch.device, ranks: Ranks) -> None:
    """Moves one block at a time, so the whole model never has to fit the device."""
    mesh = init_device_mesh(device.type, (ranks.count,))
    for module in (*model.model.layers, model):
        # Otherwise the outermost weights stay whole after a held-out pass, and are not those that the optimizer has.
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


def gather(tensors: Iterable[tuple[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    """Whole tensors on the CPU of the first process. All processes must call this."""
    gathered = {}
    for name, tensor in tensors:
        whole = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
        if ranks.is_first:
            gathered[name] = whole.cpu().contiguous()
    return gathered


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[tuple[str, Tensor]]:
    return [
        (f"{name}.{kind}", optimizer.state[weight][kind])
        for name, weight in model.named_parameters()
        for kind in ADAM_STATE
    ]


def restore_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, checkpoint: Path) -> None:
    """Each process keeps its own shard, however many wrote the file."""
    try:
        with safe_open(checkpoint / OPTIMIZER_NAME, "pt") as saved:
            for name, weight in model.named_parameters():
                state = {kind: saved.get_tensor(f"{name}.{kind}") for kind in ADAM_STATE}
                optimizer.state[weight] = {kind: _placed_like(weight, tensor) for kind, tensor in state.items()}
    except (OSError, SafetensorError) as error:
        raise damaged(checkpoint, f"{OPTIMIZER_NAME}: {error}") from error


def _placed_like(weight: Tensor, tensor: Tensor) -> Tensor:
    tensor = tensor.to(weight.device, copy=True)  # not a view of the file
    if isinstance(weight, DTensor) and tensor.ndim:
        return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
    return tensor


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
    """Neighbouring processes read the same batch, and each keeps a slice of its tokens.

    The rows are laid end to end first, so that as few documents as possible are cut.
    """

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
