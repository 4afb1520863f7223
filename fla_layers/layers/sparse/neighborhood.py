"""Softmax attention over each token's nearest neighbours."""

from typing import Any

from torch import Tensor

from fla_layers.layers.projected_attention import ProjectedAttention
from fla_layers.layers.sparse.base import SparseLayer
from fla_layers.layers.sparse.cache import SparseCache
from fla_layers.layers.sparse.call import SparseCall
from fla_layers.layers.sparse.rope import Rope
from fla_layers.ops.sparse import Mode, attend, checked_band
from fla_layers.runtime.backend import Backend


class NeighborhoodAttention(ProjectedAttention, SparseLayer):
    """Neighborhood attention with rotary positions. Its cache has a constant size.

    Args:
        kernel_size, dilation: A token sees `kernel_size` real tokens, `dilation` apart.
        mode: As in `neighborhood_attention`. "clip" and "shift" also look ahead, so only "causal" has a cache.

    The other arguments are those of `CascadeAttention`.
    """

    layer_type = "sliding_attention"

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        kernel_size: int = 63,
        dilation: int = 1,
        mode: Mode = "causal",
        rope_theta: float = 10000.0,
        rope_scaling: dict[str, Any] | None = None,
        rotary_dim: int | None = None,
        qkv_bias: bool = False,
        o_bias: bool = False,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            hidden_size, num_heads, num_kv_heads, head_dim, rope_theta, rotary_dim, qkv_bias, o_bias, backend,
            rope_scaling=rope_scaling, qk_norm=qk_norm, norm_eps=norm_eps,
        )  # fmt: skip
        checked_band(kernel_size, dilation, mode)
        self.kernel_size, self.dilation, self.mode = kernel_size, dilation, mode
        self.window, self.looks_ahead = (kernel_size - 1) * dilation + 1, mode != "causal"

    def new_cache(self, rollback: int = 0) -> SparseCache:
        if self.mode != "causal":
            raise ValueError(f"mode is {self.mode!r}, expected 'causal' for a cache: the other modes look ahead")
        return super().new_cache(rollback)

    def _mix(self, call: SparseCall) -> Tensor:
        q, k, v = call.heads(call.x, (self.q_proj, self.k_proj, self.v_proj), self.head_dim)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary_dim:
            rotation = call.rotary(Rope(self.rotary_dim, self.rope_theta, self.rope_scaling))
            q, k = rotation.apply(q), rotation.apply(k)
        part = call.recent("window", k, v, checked_band(self.kernel_size, self.dilation, self.mode))
        return self.o_proj(attend(q, [part], None, self.head_dim**-0.5, self.backend)[0].flatten(2))

    def _cache_layout(self) -> str:
        neighbours = f"{self.mode} {self.kernel_size} x {self.dilation}"
        return f"NeighborhoodAttention({self.num_kv_heads} heads of {self.head_dim}, {neighbours})"
