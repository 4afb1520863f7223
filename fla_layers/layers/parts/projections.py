"""The four projections of softmax attention with rotary positions."""

from torch import Tensor, nn

from fla_layers.layers.checks import check_positive, checked_head_size, checked_kv_heads
from fla_layers.layers.parts.rotary import Rotation, checked_rotary_dim
from fla_layers.ops.attention import MAX_HEAD_SIZE
from fla_layers.runtime.backend import Backend, check_backend
from fla_layers.runtime.checks import check_flags, check_integers


class ProjectedAttention(nn.Module):
    def __init__(
        self, hidden_size: int, num_heads: int, num_kv_heads: int | None, head_dim: int | None,
        rope_theta: float, rotary_dim: int | None, qkv_bias: bool, o_bias: bool, backend: Backend,
    ) -> None:  # fmt: skip
        super().__init__()
        check_integers(1, hidden_size=hidden_size)
        num_kv_heads = checked_kv_heads(num_heads, num_kv_heads)
        check_positive(rope_theta=rope_theta)
        check_flags(qkv_bias=qkv_bias, o_bias=o_bias)
        check_backend(backend)
        head_dim = checked_head_size(head_dim, hidden_size, num_heads, MAX_HEAD_SIZE)
        self.rotary_dim = checked_rotary_dim(head_dim if rotary_dim is None else rotary_dim, head_dim=head_dim)
        self.hidden_size, self.num_heads, self.num_kv_heads = hidden_size, num_heads, num_kv_heads
        self.head_dim, self.rope_theta, self.backend = head_dim, rope_theta, backend
        self.q_proj = nn.Linear(hidden_size, num_heads * head_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(num_heads * head_dim, hidden_size, bias=o_bias)

    def _heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = self.q_proj(x).unflatten(-1, (self.num_heads, self.head_dim))
        k = self.k_proj(x).unflatten(-1, (self.num_kv_heads, self.head_dim))
        return q, k, self.v_proj(x).unflatten(-1, (self.num_kv_heads, self.head_dim))

    def _project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._heads(x)
        if not self.rotary_dim:
            return q, k, v
        rotation = Rotation.at(positions, self.rotary_dim, self.rope_theta, q.dtype)
        return rotation.apply(q), rotation.apply(k), v
