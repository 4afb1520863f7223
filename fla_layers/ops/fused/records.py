"""The inputs of the fused ops, as `api` describes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.runtime.backend import Backend, autocast_dtype
from fla_layers.runtime.sequences import Sequences, placed_boundaries, to_device

IGNORED = -100
GATE_ACTIVATIONS = ("silu", "sigmoid")
MOST_RANK = 32  # of a `LowRankDecay`


class LogDecay(NamedTuple):
    logits: Tensor
    normalizer: float
    clamp_min: float | None
    backend: Backend


class LowRankDecay(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    normalizer: float
    clamp_min: float | None
    backend: Backend


class StepGates(NamedTuple):
    logits: Tensor
    A_log: Tensor
    dt_bias: Tensor
    beta_logits: Tensor | None
    mask: Tensor | None
    beta_max: float
    lower_bound: float | None
    dt_min: float | None  # both limits or neither
    dt_max: float | None
    backend: Backend


class Activation(NamedTuple):
    """`rms_norm(x) * weight * activation(gate)`, through each of the matrices if there are any."""

    x: Tensor
    gate: Tensor | None
    weight: Tensor | None
    matrices: list[Tensor]
    head_size: int | None
    eps: float | None  # None leaves the norm out, which gives SwiGLU or, without a gate, `x` itself
    backend: Backend
    activation: str = "silu"
    zero_centered: bool = False  # the gain is one plus `weight`
    returns_x: bool = False  # after the products of a norm. Its gradient is then added in the norm's kernel
    addend: Tensor | None = None  # with `returns_x`, the sum takes the place of `x`

    @property
    def dtype(self) -> torch.dtype:
        """Of the result before the matrices."""
        leading = self.gate if self.eps is None and self.gate is not None else self.x
        return autocast_dtype(leading) if self.matrices else leading.dtype


class NormedRotary(NamedTuple):
    x: Tensor
    weight: Tensor
    cos: Tensor
    sin: Tensor
    eps: float
    zero_centered: bool
    backend: Backend

    @property
    def has_gate(self) -> bool:
        return self.x.shape[3] != self.weight.shape[0]


class Convolution(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None
    cu_seqlens: Tensor | None
    lengths: Tensor | None
    output_history: bool
    backend: Backend
    may_overwrite: bool = False  # the history, in a step without gradients

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.x.shape[0], self.x.shape[1], self.cu_seqlens)

    def placed(self) -> "Convolution":
        """With its tables on the device of `x`."""
        if self.cu_seqlens is None and self.lengths is None:
            return self
        return self._replace(
            cu_seqlens=None if self.cu_seqlens is None else placed_boundaries("cu_seqlens", self.cu_seqlens, self.x),
            lengths=None if self.lengths is None else to_device(self.lengths, self.x.device),
        )


class CrossEntropy(NamedTuple):
    logits: Tensor
    labels: Tensor
    backend: Backend


class LinearCrossEntropy(NamedTuple):
    hidden: Tensor
    weight: Tensor
    labels: Tensor
    chunk_size: int | None
    for_hidden: bool  # whether to compute that gradient
    for_weight: bool
    backend: Backend


class Append(NamedTuple):
    keys: Tensor
    values: Tensor
    used: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    backend: Backend
