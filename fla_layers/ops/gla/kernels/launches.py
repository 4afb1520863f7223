"""What the launches of the chunk kernels share.

A parallel stage in plain Triton has two. The first takes every tile as mild, which nearly all are, and marks those
that were not. The second does them again. In one kernel, the steep code would cost the mild code its registers.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.gla.tiles import Tiles, choose_tiles, with_gluon
from fla_layers.ops.recurrence.access import head_layouts, with_tma
from fla_layers.ops.recurrence.launches import chunk_launch, operand_type
from fla_layers.ops.recurrence.records import Inputs
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.gpu import ceil_div, gpu_info
from fla_layers.runtime.launch import allocator

_MOST_PER_PROGRAM = tl.constexpr(32)


def tiles_for(inputs: Inputs) -> Tiles:
    tiles = choose_tiles(inputs.q.shape[3], inputs.q.dtype, gpu_info(inputs.q.device))
    return with_gluon(tiles, inputs)


def mild_then_steep(
    kernel: Any, tiles: int, inputs: Inputs, tile: Tile, described: Mapping[int, tuple[int, ...]], **bound: Any
) -> Callable[..., None]:
    """Both launches, with the marks after the other tensors. `described` is for the first one's `with_tma`."""
    device = inputs.q.device
    bound |= {"tiles": tiles, "scale": inputs.output_scale, "QKV": head_layouts(inputs)}
    bound["OPERAND"] = operand_type(inputs.q.dtype)
    # Few programs make the second launch quick where it is idle.
    few = max(ceil_div(tiles, _MOST_PER_PROGRAM.value), min(tiles, 2 * gpu_info(device).multiprocessors))
    mild = with_tma(chunk_launch(kernel, tiles, inputs, tile, STEEP=False, **bound), described)
    steep = chunk_launch(kernel, few, inputs, tiles_for(inputs).steep, STEEP=True, **bound)
    new_marks = allocator([tiles], torch.int8, device)

    def run(*tensors: Tensor | None) -> None:
        mild(*tensors, marks := new_marks())
        steep(*tensors, marks)

    return run


@triton.jit
def mark(marks: tl.tensor, is_mild: tl.tensor) -> None:
    tl.store(marks + tl.program_id(0), tl.where(is_mild, 0, 1))


@triton.jit
def owns_marked(marks: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """In the second launch, program p owns tile p and every `num_programs`-th after it."""
    own = tl.program_id(0) + tl.arange(0, _MOST_PER_PROGRAM) * tl.num_programs(0)
    return tl.max(tl.load(marks + own, own < tiles, 0)) > 0
