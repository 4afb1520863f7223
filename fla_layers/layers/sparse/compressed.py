"""What DeepSeek-V4's two kinds of attention share. Parameters have the names of transformers' `DeepseekV4Attention`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fla_layers.layers.checks import check_positive, checked_head_size
from fla_layers.layers.mixer import Mixer
from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.layers.parts.rotary import Yarn, checked_rotary_dim
from fla_layers.layers.sparse.call import Compression, SparseCall
from fla_layers.layers.sparse.rope import Rope, Rotary
from fla_layers.ops import grouped_output_projection
from fla_layers.ops.sparse import MAX_BLOCK_SIZE, MAX_SHARED_HEAD_SIZE, Band, Part, attend
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_integers, check_sizes


class Compressor(nn.Module):
    """Makes an entry of `size` channels for every `block_size` tokens, from the last `streams` blocks."""

    def __init__(self, hidden_size: int, size: int, block_size: int, streams: int, rope: Rope, eps: float) -> None:
        super().__init__()
        self.streams, self.rope = streams, rope
        self.kv_proj = nn.Linear(hidden_size, streams * size, bias=False)
        self.gate_proj = nn.Linear(hidden_size, streams * size, bias=False)
        self.position_bias = nn.Parameter(torch.zeros(block_size, streams * size))
        self.kv_norm = RMSNorm(size, eps)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.position_bias)

    def forward(self, x: Tensor, call: SparseCall, name: str) -> Part:
        values, logits = call.project(x, (self.kv_proj, self.gate_proj))
        return call.entries(
            name, values, logits, Compression(self.position_bias, self.streams, self.kv_norm, self.rope)
        )


class GroupedProjection(nn.Module):
    """Not an `nn.Linear`, which adapters would take for one whole matrix."""

    is_projection = True

    def __init__(self, inputs: int, groups: int, rank: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight = nn.Parameter(torch.empty(groups * rank, inputs // groups))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, heads: Tensor) -> Tensor:
        return grouped_output_projection(heads, self.weight.unflatten(0, (self.groups, -1)).mT)


class Queries(NamedTuple):
    latent: Tensor
    q: Tensor
    rotation: Rotary


class CompressedAttention(Mixer):
    """Attention over a window of tokens and over the entries of a `compressor`, which subclasses add."""

    def __init__(
        self, hidden_size: int, num_heads: int, head_dim: int | None, block_size: int, window: int,
        q_lora_rank: int | None, o_groups: int, o_lora_rank: int | None, rope_theta: float, rotary_dim: int | None,
        yarn_factor: float, yarn_length: int, norm_eps: float, backend: Backend,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, backend=backend)
        check_integers(1, num_heads=num_heads, window=window)
        check_integers(1, o_groups=o_groups, yarn_length=yarn_length)
        check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
        check_positive(rope_theta=rope_theta, yarn_factor=yarn_factor, norm_eps=norm_eps)
        if num_heads % o_groups:
            raise ValueError(f"o_groups is {o_groups}, expected a divisor of num_heads={num_heads}")
        if yarn_factor != 1 and rope_theta <= 1:
            raise ValueError(f"rope_theta is {rope_theta}, expected more than 1 with a yarn_factor")
        head_dim = checked_head_size(head_dim, hidden_size, num_heads, MAX_SHARED_HEAD_SIZE)
        q_lora_rank = max(hidden_size // 2, 1) if q_lora_rank is None else q_lora_rank
        o_lora_rank = max(hidden_size // o_groups, 1) if o_lora_rank is None else o_lora_rank
        check_integers(1, q_lora_rank=q_lora_rank, o_lora_rank=o_lora_rank)
        rotary_dim = min(head_dim // 4 * 2, 64) if rotary_dim is None else rotary_dim
        yarn = None if yarn_factor == 1 else Yarn(yarn_factor, yarn_length)
        self.rope = Rope(checked_rotary_dim(rotary_dim, head_dim=head_dim), rope_theta, yarn, adjacent=True)

        self.num_heads, self.head_dim, self.q_lora_rank = num_heads, head_dim, q_lora_rank
        self.block_size, self.window = block_size, window
        self.q_a_proj = nn.Linear(hidden_size, q_lora_rank, bias=False)
        self.q_a_norm = RMSNorm(q_lora_rank, norm_eps)
        self.q_b_proj = nn.Linear(q_lora_rank, num_heads * head_dim, bias=False)
        self.q_b_norm = RMSNorm(head_dim, norm_eps, elementwise_affine=False)
        self.kv_proj = nn.Linear(hidden_size, head_dim, bias=False)
        self.kv_norm = RMSNorm(head_dim, norm_eps)
        self.o_a_proj = GroupedProjection(num_heads * head_dim, o_groups, o_lora_rank)
        self.o_b_proj = nn.Linear(o_groups * o_lora_rank, hidden_size, bias=False)
        self.sinks = nn.Parameter(torch.zeros(num_heads))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.sinks)

    def _queries(self, call: SparseCall) -> Queries:
        latent = self.q_a_norm(self.q_a_proj(call.x))
        rotation = call.rotary(self.rope)
        q = rotation.apply(self.q_b_proj(latent).unflatten(-1, (self.num_heads, self.head_dim)), self.q_b_norm)
        return Queries(latent, q, rotation)

    def _attend(self, call: SparseCall, queries: Queries, entries: Part) -> tuple[Tensor, Tensor]:
        """Returns the layer's output, and the lse."""
        tokens = queries.rotation.apply(self.kv_proj(call.x)[:, :, None], self.kv_norm)
        window = call.recent("window", tokens, None, Band.neighborhood(self.window))
        heads, lse = attend(queries.q, [window, entries], self.sinks, self.head_dim**-0.5, self.backend)
        # The values carry their positions, which this turns into distances.
        return self.o_b_proj(self.o_a_proj(queries.rotation.undo(heads))), lse
