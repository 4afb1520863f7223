"""What the launches of all chunk kernels are bound to, and what their matmuls take."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fla_layers.ops.cumsum.inline import leading_bits
from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.records import Inputs, operand_dtype
from fla_layers.ops.recurrence.tiles import Tile
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.gpu import gpu_info
from fla_layers.runtime.launch import Launch


def operand_type(dtype: torch.dtype) -> tl.dtype:
    return tl.bfloat16 if operand_dtype(dtype) == torch.bfloat16 else tl.float32


def chunk_launch(kernel: Any, programs: int, inputs: Inputs, tile: Tile, **bound: Any) -> Launch:
    (_, length, heads, _), key_size = inputs.v.shape, inputs.q.shape[3]
    return Launch(
        kernel, programs, inputs.q.device, sequences=inputs.sequences.size, length=length, H=heads, K=key_size,
        BK=tile.keys, PRECISION=matmul_precision(inputs.q), num_warps=tile.warps, num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}), **bound,
    )  # fmt: skip


def gluon_launch(
    kernel: Any, programs: int, inputs: Inputs, tiles: Mapping[int, tuple[int, ...]], **bound: Any
) -> Callable[..., None]:
    """`tiles` are as `with_tma` takes them."""
    from fla_layers.ops.recurrence.gluon.descriptors import with_tiles

    _, length, heads, _ = inputs.v.shape
    shape = {"sequences": inputs.sequences.size, "length": length, "H": heads}
    return with_tiles(Launch(kernel, programs, inputs.q.device, **shape, **bound), tiles)


def persistent_launch(
    kernel: Any, jobs_per_cell: int, inputs: Inputs, heads: Mapping[int, int], **bound: Any
) -> Callable[..., None]:
    """Two programs a multiprocessor, on square tiles. `heads` are those of the arguments that come by descriptor."""
    jobs = inputs.sequences.chunk_count(CHUNK_SIZE) * inputs.v.shape[2] * jobs_per_cell
    # An odd number, so that a steep head is spread over all of them.
    programs = min(jobs, 2 * gpu_info(inputs.q.device).multiprocessors - 1)
    bound |= {"scale": inputs.output_scale, "jobs": jobs, "K": inputs.q.shape[3], "GROUP": inputs.group_size}
    return gluon_launch(kernel, programs, inputs, {i: (CHUNK_SIZE, count) for i, count in heads.items()}, **bound)


@triton.jit
def rounded(x: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The values that a matmul will really use."""
    return leading_bits(x, 13) if OPERAND.is_fp32() and PRECISION == "tf32" else x.to(OPERAND)
