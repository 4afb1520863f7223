"""What passes between the stages of GLA, on either backend. docs/kernels.md has the maths."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.runtime.backend import Backend, accumulator_dtype
from fla_layers.runtime.checks import checked_scale
from fla_layers.runtime.sequences import Sequences

# exp() of this is 0 even in float64, and sums of it stay finite. Steeper gates are raised to it.
GATE_FLOOR = -1024.0

# A chunk is mild while its summed gates stay above this. Half of its decay, 2^-60, can then be put on each side
# of a matmul, and leaves a factor of 2^66 either way for the operands and their gradients.
MILD_LOG_DECAY = -83.0


class Inputs(NamedTuple):
    """Those of `chunk_gla`. The backends get them contiguous and on one device, and `g` with four axes."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float | None
    backend: Backend
    keep_state: bool = False
    keep_prepared: bool = False

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.q.shape[0], self.q.shape[1], self.cu_seqlens)

    @property
    def output_scale(self) -> float:
        return checked_scale(self.scale, self.q.shape[3])

    def states_shape(self, count: int) -> tuple[int, ...]:
        return count, *self.q.shape[2:], self.v.shape[3]


class Prepared(NamedTuple):
    """Each chunk with its gates folded in, padded with zeros. The backward pass reuses it."""

    queries: Tensor  # [chunks, H, C, K], scaled and decayed from the start of the chunk
    keys: Tensor  # [chunks, H, C, K], decayed to the end of the chunk
    scores: Tensor  # [chunks, H, C, C], causal attention within the chunk
    decay: Tensor  # [chunks, H, K], of the state across the chunk

    @staticmethod
    def layouts(inputs: Inputs, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each field, for matmuls that take `dtype`."""
        cells, key_size = (inputs.sequences.chunk_count(CHUNK_SIZE), inputs.q.shape[2]), inputs.q.shape[3]
        operands = [((*cells, CHUNK_SIZE, width), dtype) for width in (key_size, key_size, CHUNK_SIZE)]
        return [*operands, ((*cells, key_size), accumulator_dtype(dtype))]


class Sweep(NamedTuple):
    """One pass along the sequences: of `v` through the state, or in reverse, of `d_output` through its gradient."""

    inputs: Inputs
    prepared: list[Tensor]
    x: Tensor
    initial: Tensor | None
    reverse: bool = False
    keep_output: bool = False


class Backward(NamedTuple):
    inputs: Inputs
    prepared: list[Tensor]  # may be empty; the pass empties it, so that the gradients can take its memory
    d_output: Tensor
    d_state: Tensor | None


# The output, the final state, and the fields of `Prepared`.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]  # of q, k, v, g and the initial state
NOTHING_PREPARED = None, None, None, None
