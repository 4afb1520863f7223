"""What the backends of softmax attention take and return."""

from typing import NamedTuple

from torch import Tensor


class AttentionLevel(NamedTuple):
    """Keys in groups, and the queries that see each group. Without boundaries, each row of the batch is a group."""

    k: Tensor  # [batch, keys, kv_heads, K], or [pages, page_size, kv_heads, K]
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    page_table: Tensor | None = None  # [groups, max_pages]
    used_keys: Tensor | None = None  # [groups]
    causal: bool = False
    later_keys: Tensor | None = None  # [tokens]: how much of each query's window the later levels take
    total_keys: int | None = None  # the last of cu_seqlens_k, where the host has seen it

    @property
    def groups(self) -> int:
        return self.k.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def max_keys(self) -> int:
        """What the shapes say of the longest group."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])


class Inputs(NamedTuple):
    q: Tensor  # [batch, time, heads, K], contiguous
    levels: list[AttentionLevel]
    sink: Tensor | None
    window: int | None
    scale: float


class Results(NamedTuple):
    """What the forward pass returned, and the gradients that came back."""

    output: Tensor
    lse: Tensor
    d_output: Tensor
    d_lse: Tensor | None


class Gradients(NamedTuple):
    """Those of one level. dq may be in the accumulator's dtype."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
