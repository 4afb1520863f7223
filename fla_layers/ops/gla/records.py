"""What passes between the stages of GLA, on either backend. docs/kernels.md has the maths."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.sequences import Sequences

# exp() of this is 0 even in float64, and sums of it stay finite. Steeper gates are raised to it.
GATE_FLOOR = -1024.0

# A chunk is mild while its summed gates stay above this. Half of its decay, 2^-60, can then be put on each side
# of a matmul, and leaves a factor of 2^66 either way for the operands and their gradients.
MILD_LOG_DECAY = -83.0


class Inputs(NamedTuple):
    """Checked and contiguous. A gate per head has a last axis of size 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    initial_state: Tensor | None
    sequences: Sequences
    scale: float

    def new_states(self, count: int) -> Tensor:
        return self.q.new_empty(count, *self.q.shape[2:], self.v.shape[3], dtype=accumulator_dtype(self.q.dtype))


class Prepared(NamedTuple):
    """Each chunk with its gates folded in, padded with zeros. The backward pass reuses it."""

    queries: Tensor  # [chunks, H, C, K], scaled and decayed from the start of the chunk
    keys: Tensor  # [chunks, H, C, K], decayed to the end of the chunk
    scores: Tensor  # [chunks, H, C, C], causal attention within the chunk
    decay: Tensor  # [chunks, H, K], of the state across the chunk

    @classmethod
    def empty(cls, q: Tensor, sequences: Sequences, dtype: torch.dtype) -> "Prepared":
        chunks, (heads, key_size) = sequences.chunk_count(CHUNK_SIZE), q.shape[2:]
        return cls(
            q.new_empty(chunks, heads, CHUNK_SIZE, key_size, dtype=dtype),
            q.new_empty(chunks, heads, CHUNK_SIZE, key_size, dtype=dtype),
            q.new_empty(chunks, heads, CHUNK_SIZE, CHUNK_SIZE, dtype=dtype),
            q.new_empty(chunks, heads, key_size, dtype=accumulator_dtype(dtype)),
        )


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    initial_state: Tensor | None
