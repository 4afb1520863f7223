"""How a chunk kernel is tiled."""

from typing import NamedTuple

import torch

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.records import Inputs, token_strides
from fla_layers.runtime.gpu import GpuInfo, gpu_info
from fla_layers.runtime.toolchain import has_known_gluon

MOST_TMA_ROWS = 2**30


class Tile(NamedTuple):
    keys: int = 64
    values: int = 64
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # a limit, so that more programs share a multiprocessor
    use_tma: bool = False  # loaded by Hopper's copy engine, where the tensors allow
    fetch_ahead: bool = False  # a sweep's smaller operands wait in registers, which leaves room for another stage
    gluon: bool = False  # runs the stage's twin for Hopper


def is_hopper(gpu: GpuInfo) -> bool:
    return gpu.hopper_or_later and not gpu.tensor_memory


def suits_gluon(inputs: Inputs) -> bool:
    """Those kernels run only on Hopper, in bfloat16, and reach every tile through a descriptor."""
    if inputs.q.dtype != torch.bfloat16 or not is_hopper(gpu_info(inputs.q.device)) or not has_known_gluon():
        return False
    steps = [step for x in inputs[:3] for step in (x.shape[3], *(token_strides(x) or ()))]
    cells, value_size = inputs.sequences.chunk_count(CHUNK_SIZE) * inputs.v.shape[2], inputs.v.shape[3]
    return not any(step % 8 for step in steps) and cells * max(value_size, 3 * CHUNK_SIZE) <= MOST_TMA_ROWS
