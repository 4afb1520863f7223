"""What passes between the stages of a recurrence, on either backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import checked_scale
from fla_layers.runtime.sequences import Sequences

NORM_EPS = 1e-6  # under the root of the L2 norm of q and k

# exp() of this is 0 even in float64, and sums of it stay finite. Steeper gates are raised to it.
GATE_FLOOR = -1024.0

# A chunk is mild while its summed gates stay above this. Half of its decay, 2^-60, can then be put on each side
# of a matmul, and leaves a factor of 2^66 either way for the operands and their gradients.
MILD_LOG_DECAY = -83.0


class Inputs(NamedTuple):
    """Those of the public functions. The backends get `g` as [B, T, HV, K or 1], and everything on one device.

    `q`, `k` and `v` may be slices of wider rows; see `token_strides`. All else is contiguous.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None  # None writes k v^T, without the delta rule
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float | None
    normalize: bool
    backend: Backend
    keep_state: bool = False
    keep_prepared: bool = False

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.q.shape[0], self.q.shape[1], self.cu_seqlens)

    @property
    def output_scale(self) -> float:
        return checked_scale(self.scale, self.q.shape[3])

    @property
    def group_size(self) -> int:
        """How many value heads share a head of q and k."""
        return self.v.shape[2] // self.q.shape[2] if self.q.shape[2] else 1

    def states_shape(self, count: int) -> tuple[int, ...]:
        return count, self.v.shape[2], self.q.shape[3], self.v.shape[3]


class Sweep(NamedTuple):
    """One pass along the sequences: of `v` through the state, or in reverse, of `d_output` through its gradient.

    It returns the output if that is kept, which only a forward pass may ask for, and else the final states.
    """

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


Layouts = list[tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of each prepared tensor
Results = tuple[Tensor | None, ...]  # the output, the final state, and what was prepared if that is kept
Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # of q, k, v, g, beta and the state


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """What matmuls take for states and decayed operands. float16 lacks the range for them, and runs as TF32."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def token_strides(x: Tensor, stepwise: bool = False) -> tuple[int, int] | None:
    """The steps from token to token and from head to head, if kernels can read [B, T, H, D] where it lies.

    They can read a slice of a fused projection. Any other stride might depend on the length, and each length would
    compile again. So might that between rows of one token, which only the `stepwise` kernel takes.
    """
    batch, time, heads, size = x.shape
    if x.is_contiguous():
        return heads * size, size
    head, token = x.stride(2) if heads > 1 else size, x.stride(1 if time > 1 else 0)
    is_rows = (size == 1 or x.stride(3) == 1) and size <= head and (heads - 1) * head + size <= token < 2**24
    is_even = batch == 1 or x.stride(0) == time * token
    return (token, head) if is_rows and is_even and (time > 1 or (stepwise and batch > 1)) else None
