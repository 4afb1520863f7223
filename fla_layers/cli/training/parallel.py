"""Spread a model over the processes with FSDP2, and a batch's tokens with context parallelism."""

from collections import Counter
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


def blocks_of(model: Any) -> list[nn.Module]:
    """The outermost modules that transformers keeps on one device."""
    kinds = model._no_split_modules or ()
    found = [module for module in model.modules() if type(module).__name__ in kinds]
    inner = {part for block in found for part in block.modules() if part is not block}
    return [block for block in found if block not in inner]


def shard(model: nn.Module, device: torch.device, ranks: Ranks) -> None:
    """Moves one block at a time, so the whole model never has to fit the device."""
    mesh = init_device_mesh(device.type, (ranks.count,))
    owners = Counter(weight for block in blocks_of(model) for weight in block.parameters())
    # Blocks that share weights, as Zamba's do, go with the whole model.
    blocks = [block for block in blocks_of(model) if all(owners[weight] == 1 for weight in block.parameters())]
    for module in (*blocks, model):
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


def changing_tensors(model: nn.Module, only_trained: bool) -> list[tuple[str, Tensor]]:
    """What a checkpoint holds of the model. A tied weight comes once."""
    if only_trained:
        return [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    saved = model.state_dict().keys()
    return [*model.named_parameters(), *((name, x) for name, x in model.named_buffers() if name in saved)]


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[tuple[str, Tensor]]:
    """A weight that never had a gradient has none."""
    return [
        (f"{name}.{kind}", tensor)
        for name, weight in model.named_parameters()
        for kind, tensor in sorted(optimizer.state.get(weight, {}).items())
    ]


def restore_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, checkpoint: Path) -> None:
    """Each process keeps its own shard, however many wrote the file."""
    weights = dict(model.named_parameters())
    try:
        with safe_open(checkpoint / OPTIMIZER_NAME, "pt") as saved:
            for key in saved.keys():  # noqa: SIM118
                name, _, kind = key.rpartition(".")
                optimizer.state[weights[name]][kind] = placed_like(weights[name], saved.get_tensor(key))
    except (OSError, SafetensorError, KeyError) as error:
        raise damaged(checkpoint, f"{OPTIMIZER_NAME}: {error}") from error


def placed_like(weight: Tensor, tensor: Tensor) -> Tensor:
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
