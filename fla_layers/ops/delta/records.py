"""What the kernels of the delta rule prepare. docs/delta-kernels.md has the maths."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.records import Inputs, Layouts, operand_dtype

FACTORS = 10  # rows of `Prepared.factors`, which kernels/factors.py names


def d_state_heads(inputs: Inputs) -> int:
    """The chunks' state gradients are [cells / n, V, n, K] for this n.

    For Mamba-2's values of 64, all heads make that the layout of dk, which can then take their memory.
    """
    return inputs.v.shape[2] if inputs.beta is None and inputs.v.shape[3] == CHUNK_SIZE else 1


class Prepared(NamedTuple):
    """Each chunk, padded with zeros. One gate a head needs the first field, with a beta three, and KDA all."""

    factors: Tensor  # [chunks, HV, FACTORS, C], numbers for each token
    scores: Tensor | None = None  # [chunks, HV, C, C], from the chunk's residuals to its outputs
    solve: Tensor | None = None  # [chunks, HV, C, C], from its residuals to its errors
    decayed: Tensor | None = None  # [chunks, HV, 3, C, K]: q and k from the start of the chunk, and k to its end
    decay: Tensor | None = None  # [chunks, HV, K], of the state across the chunk

    @staticmethod
    def layouts(inputs: Inputs) -> Layouts:
        cells, key_size = (inputs.sequences.chunk_count(CHUNK_SIZE), inputs.v.shape[2]), inputs.q.shape[3]
        square = (*cells, CHUNK_SIZE, CHUNK_SIZE), operand_dtype(inputs.q.dtype)
        layouts = [
            ((*cells, FACTORS, CHUNK_SIZE), torch.float32), square, square,
            ((*cells, 3, CHUNK_SIZE, key_size), square[1]), ((*cells, key_size), torch.float32),
        ]  # fmt: skip
        return layouts[: 1 if inputs.beta is None else 3 if inputs.g.shape[3] == 1 else 5]
