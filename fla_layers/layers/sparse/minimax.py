"""MiniMax-M3's attention over the blocks of tokens that an indexer selects."""

from torch import Tensor, nn

from fla_layers.layers.checks import check_positive, checked_head_size
from fla_layers.layers.parts.norms import OffsetRMSNorm
from fla_layers.layers.parts.rotary import checked_rotary_dim
from fla_layers.layers.projected_attention import ProjectedAttention
from fla_layers.layers.sparse.base import IndexedLayer, list_length
from fla_layers.layers.sparse.call import SparseCall
from fla_layers.layers.sparse.rope import Rope, Rotary
from fla_layers.ops.sparse import (
    MAX_BLOCK_SIZE,
    MAX_HEAD_SIZE,
    MAX_TOP_K,
    Scoring,
    attend,
    group_scoring,
    select_blocks,
)
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_integers, check_sizes


class BlockIndexer(nn.Module):
    """A query for each group of heads, and one key for all."""

    def __init__(self, hidden_size: int, groups: int, size: int, eps: float) -> None:
        super().__init__()
        self.num_heads, self.head_dim = groups, size
        self.q_proj = nn.Linear(hidden_size, groups * size, bias=False)
        self.k_proj = nn.Linear(hidden_size, size, bias=False)
        self.q_norm, self.k_norm = OffsetRMSNorm(size, eps), OffsetRMSNorm(size, eps)

    def forward(self, call: SparseCall, rotation: Rotary) -> tuple[Tensor, Tensor]:
        q, k = call.heads(call.x.detach(), (self.q_proj, self.k_proj), self.head_dim)
        return rotation.apply(q, self.q_norm), rotation.apply(k, self.k_norm)


class MiniMaxSparseAttention(ProjectedAttention, IndexedLayer):
    """Each group of heads sees its token's own block and the best earlier ones. It loads transformers' state dict.

    Args:
        hidden_size: Size of the input and output vectors.
        num_heads: Number of query heads.
        num_kv_heads: Number of groups. The kernels are fastest with 16 heads in each, so None means `num_heads / 16`,
            or 1 if that is no whole number.
        head_dim: Size of each head. None means `hidden_size / num_heads`.
        block_size, top_k: A token sees `top_k` blocks of this many tokens, its own included.
        index_head_dim: Size of the indexer's queries and keys. None means `head_dim`.
        rope_theta: Base of the rotary wavelengths.
        rotary_dim: How many channels of each head turn, from the first. None means half.
        norm_eps: Epsilon of the norms of queries and keys.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.

    Set the attribute `dense_warmup` to attend to all tokens while the indexer starts to learn.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        block_size: int = 16,
        top_k: int = 4,
        index_head_dim: int | None = None,
        rope_theta: float = 10000.0,
        rotary_dim: int | None = None,
        norm_eps: float = 1e-6,
        backend: Backend = "auto",
    ) -> None:
        check_integers(1, hidden_size=hidden_size, num_heads=num_heads)
        head_dim = checked_head_size(head_dim, hidden_size, num_heads, MAX_HEAD_SIZE)
        if num_kv_heads is None:
            num_kv_heads = 1 if num_heads % 16 else num_heads // 16
        rotary_dim = head_dim // 4 * 2 if rotary_dim is None else rotary_dim
        super().__init__(hidden_size, num_heads, num_kv_heads, head_dim, rope_theta, rotary_dim, False, False, backend)
        index_head_dim = head_dim if index_head_dim is None else index_head_dim
        check_sizes(MAX_BLOCK_SIZE, block_size=block_size)
        check_sizes(MAX_TOP_K, top_k=top_k)
        check_sizes(MAX_HEAD_SIZE, index_head_dim=index_head_dim)
        checked_rotary_dim(rotary_dim, index_head_dim=index_head_dim)
        check_positive(norm_eps=norm_eps)
        self.block_size, self.top_k, self.index_head_dim = block_size, top_k, index_head_dim
        self.q_norm, self.k_norm = OffsetRMSNorm(head_dim, norm_eps), OffsetRMSNorm(head_dim, norm_eps)
        self.indexer = BlockIndexer(hidden_size, num_kv_heads, index_head_dim, norm_eps)
        self.init_projections()

    def _mix_and_index(self, call: SparseCall) -> tuple[Tensor, Scoring, Scoring]:
        q, k, v = call.heads(call.x, (self.q_proj, self.k_proj, self.v_proj), self.head_dim)
        rotation, scale = call.rotary(Rope(self.rotary_dim, self.rope_theta)), self.head_dim**-0.5
        q, keys = rotation.apply(q, self.q_norm), call.whole_past("attention", rotation.apply(k, self.k_norm), v)
        index_q, index_k = self.indexer(call, rotation)
        index_keys = call.whole_past("index", index_k, None)
        if not self.dense_warmup:
            top_k = list_length(self.top_k, keys.width // self.block_size)
            blocks = select_blocks(index_q, index_keys, self.block_size, top_k, self.backend, call.is_step)
            keys, index_keys = keys.listing(blocks, self.block_size), index_keys.listing(blocks, self.block_size)
        heads, lse = attend(q, [keys], None, scale, self.backend)
        index = group_scoring(index_q, index_keys, self.index_head_dim**-0.5)
        return self.o_proj(heads.flatten(2)), index, Scoring("softmax", q, lse, keys, scale)

    def _cache_layout(self) -> str:
        return f"MiniMaxSparseAttention({self.num_kv_heads} heads of {self.head_dim}, index size {self.index_head_dim})"
