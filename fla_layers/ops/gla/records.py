"""What GLA's kernels prepare. docs/kernels.md has the maths."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.ops.recurrence.records import Inputs, Layouts


class Prepared(NamedTuple):
    """Each chunk with its gates folded in, padded with zeros. The backward pass reuses it."""

    queries: Tensor  # [chunks, HV, C, K], scaled and decayed from the start of the chunk
    keys: Tensor  # [chunks, HV, C, K], decayed to the end of the chunk
    scores: Tensor  # [chunks, HV, C, C], causal attention within the chunk
    decay: Tensor  # [chunks, HV, K], of the state across the chunk
    units: Tensor | None = None  # [chunks, HV, 3, K], of the first three in float16; see kernels/units.py

    @staticmethod
    def layouts(inputs: Inputs) -> Layouts:
        cells, key_size = (inputs.sequences.chunk_count(CHUNK_SIZE), inputs.v.shape[2]), inputs.q.shape[3]
        operands = [((*cells, CHUNK_SIZE, width), inputs.q.dtype) for width in (key_size, key_size, CHUNK_SIZE)]
        units = [((*cells, 3, key_size), torch.float32)] if inputs.q.dtype == torch.float16 else []
        return [*operands, ((*cells, key_size), torch.float32), *units]
