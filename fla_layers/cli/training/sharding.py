"""Spread a model over the processes with FSDP2, and move its tensors between shards and whole ones."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from fla_layers.cli.training.checkpoints import OPTIMIZER_NAME, damaged
from fla_layers.cli.training.ranks import Ranks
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
