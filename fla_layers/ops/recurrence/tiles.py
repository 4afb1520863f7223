"""How a chunk kernel is tiled."""

from typing import NamedTuple

from fla_layers.runtime.gpu import GpuInfo


class Tile(NamedTuple):
    keys: int = 64
    values: int = 64
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # a limit, so that more programs share a multiprocessor
    use_tma: bool = False  # loaded by Hopper's copy engine, where the tensors allow
    fetch_ahead: bool = False  # a sweep's smaller operands wait in registers, which leaves room for another stage


def is_hopper(gpu: GpuInfo) -> bool:
    return gpu.hopper_or_later and not gpu.tensor_memory
