"""Finds the steep tiles of a parallel stage.

A first launch takes every tile as mild, which nearly all are, and marks those that were not. A second does the marked
ones again. In one kernel, the steep code would cost the mild code its registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.runtime.gpu import ceil_div, gpu_info

_MOST_PER_PROGRAM = tl.constexpr(32)


def plan_launches(tiles: int, device: torch.device) -> tuple[Tensor, tuple[int, int]]:
    """Returns room for the marks, and the programs of both launches. Few make the second quick where it is idle."""
    programs = max(ceil_div(tiles, _MOST_PER_PROGRAM.value), min(tiles, 2 * gpu_info(device).multiprocessors))
    return torch.empty(tiles, dtype=torch.int8, device=device), (tiles, programs)


@triton.jit
def mark(marks: tl.tensor, is_mild: tl.tensor) -> None:
    tl.store(marks + tl.program_id(0), tl.where(is_mild, 0, 1))


@triton.jit
def owns_marked(marks: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """In the second launch, program p owns tile p and every `num_programs`-th after it."""
    own = tl.program_id(0) + tl.arange(0, _MOST_PER_PROGRAM) * tl.num_programs(0)
    return tl.max(tl.load(marks + own, own < tiles, 0)) > 0
