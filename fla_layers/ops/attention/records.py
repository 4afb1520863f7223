"""What the ops of softmax attention take. Packed tensors may lack the batch axis, so axes count from the end."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.runtime.checks import checked_scale


class AttentionLevel(NamedTuple):
    """Keys in groups, and the queries that see each group. Without boundaries, each row of the batch is a group."""

    k: Tensor  # [batch, keys, kv_heads, K], or [pages, page_size, kv_heads, K]
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    causal: bool = False
    page_table: Tensor | None = None  # [groups, max_pages]
    used_keys: Tensor | None = None  # [groups]
    later_keys: Tensor | None = None  # [tokens]: how much of each query's window the later levels take

    @property
    def groups(self) -> int:
        return self.k.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def max_keys(self) -> int:
        """What the shapes say of the longest group."""
        return self.k.shape[-3] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def tables(self) -> list[Tensor]:
        return [x for x in self[2:] if isinstance(x, Tensor)]


class Inputs(NamedTuple):
    q: Tensor  # [batch, time, heads, K]
    levels: list[AttentionLevel]  # where there are several, all are packed
    sink: Tensor | None
    window: int | None
    scale: float | None
    backend: str
    check_tables: bool = True  # those on a GPU
    softcap: float | None = None

    @property
    def score_scale(self) -> float:
        return checked_scale(self.scale, self.q.shape[-1])

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.levels[0].v.shape[-1]


class Results(NamedTuple):
    """What the forward pass returned, and the gradients that came back."""

    output: Tensor
    lse: Tensor
    d_output: Tensor
    d_lse: Tensor | None


class Backward(NamedTuple):
    inputs: Inputs
    results: Results
    dq_dtype: torch.dtype
