"""The choices that all launches of one call share."""

from typing import Any

import torch
import triton.language as tl

from fla_layers.ops.gla.records import Inputs
from fla_layers.ops.gla.tiles import Tile, Tiles, choose_tiles
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.gpu import gpu_info


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """What the matmuls take. float16 lacks the range for decayed operands, so it is widened and runs as TF32."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def operand_type(dtype: torch.dtype) -> tl.dtype:
    return tl.bfloat16 if operand_dtype(dtype) == torch.bfloat16 else tl.float32


def tiles_for(inputs: Inputs) -> Tiles:
    return choose_tiles(inputs.q.shape[3], operand_dtype(inputs.q.dtype), gpu_info(inputs.q.device))


def launch_options(inputs: Inputs, tile: Tile) -> dict[str, Any]:
    """The keyword arguments that every chunk kernel takes."""
    return {
        "sequences": inputs.sequences.size,
        "length": inputs.sequences.length,
        "boundaries": inputs.sequences.boundaries,
        "H": inputs.q.shape[2],
        "K": inputs.q.shape[3],
        "BK": tile.keys,
        "PRECISION": matmul_precision(inputs.q),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,  # Triton 3.9 warns unless it is told
        **({"maxnreg": tile.registers} if tile.registers else {}),
    }
