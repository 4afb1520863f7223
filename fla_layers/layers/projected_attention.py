"""The four projections of softmax attention with rotary positions."""

from typing import Any

from torch import Tensor, nn

from fla_layers.layers.checks import check_positive, checked_head_size, checked_kv_heads
from fla_layers.layers.mixer import Mixer
from fla_layers.layers.parts.fusion import project
from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.layers.parts.rotary import Rotation, checked_rope_scaling, checked_rotary_dim
from fla_layers.ops.sparse import MAX_HEAD_SIZE  # the sparse layers share this class, and have the lower limit
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_flags


class ProjectedAttention(Mixer):
    def __init__(
        self, hidden_size: int, num_heads: int, num_kv_heads: int | None, head_dim: int | None,
        rope_theta: float, rotary_dim: int | None, qkv_bias: bool, o_bias: bool, backend: Backend,
        *, rope_scaling: dict[str, Any] | None = None, qk_norm: bool = False, norm_eps: float = 1e-6,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, backend=backend)
        num_kv_heads = checked_kv_heads(num_heads, num_kv_heads)
        check_positive(rope_theta=rope_theta, norm_eps=norm_eps)
        check_flags(qkv_bias=qkv_bias, o_bias=o_bias, qk_norm=qk_norm)
        head_dim = checked_head_size(head_dim, hidden_size, num_heads, MAX_HEAD_SIZE)
        self.rotary_dim = checked_rotary_dim(head_dim if rotary_dim is None else rotary_dim, head_dim=head_dim)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_dim, self.rope_theta = head_dim, rope_theta
        self.rope_scaling, self.qk_norm = checked_rope_scaling(rope_scaling, rope_theta), qk_norm
        self.q_proj = nn.Linear(hidden_size, num_heads * head_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(num_heads * head_dim, hidden_size, bias=o_bias)
        if qk_norm:
            self.q_norm, self.k_norm = RMSNorm(head_dim, norm_eps), RMSNorm(head_dim, norm_eps)
        self.init_projections()

    def _heads(self, x: Tensor, norm: nn.Module | None = None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = project(x, norm, (self.q_proj, self.k_proj, self.v_proj), self.backend)
        batch, time, _ = x.shape
        shape = batch, time, self.num_kv_heads, self.head_dim
        return q.view(batch, time, self.num_heads, self.head_dim), k.view(shape), v.view(shape)

    def _project(
        self, x: Tensor, positions: Tensor, norm: nn.Module | None = None, rotations: dict | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`rotations` keeps those that other layers have computed for the same `positions`."""
        q, k, v = self._heads(x, norm)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if not self.rotary_dim:
            return q, k, v
        rotations = {} if rotations is None else rotations
        key = self.rotary_dim, self.rope_theta, q.dtype, q.device, self.rope_scaling
        # Their maker makes them again, since a checkpoint's second run must have the ops of its first.
        if key not in rotations or rotations[key][0] is self:
            rotations[key] = self, Rotation.at(positions, *key[:3], scaling=self.rope_scaling)
        _, rotation = rotations[key]
        return rotation.apply(q), rotation.apply(k), v
