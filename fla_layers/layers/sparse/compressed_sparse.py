"""DeepSeek-V4's attention over a window of tokens and the compressed entries that an indexer selects."""

from torch import Tensor, nn

from fla_layers.layers.parts.rotary import checked_rotary_dim
from fla_layers.layers.sparse.base import IndexedLayer, list_length
from fla_layers.layers.sparse.call import SparseCall
from fla_layers.layers.sparse.compressed import CompressedAttention, Compressor, Queries
from fla_layers.layers.sparse.rope import Rope
from fla_layers.ops.sparse import MAX_HEAD_SIZE, MAX_TOP_K, Scoring, select_entries
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_integers, check_sizes


class LightningIndexer(Compressor):
    """Its keys are compressed like the entries that they stand for."""

    def __init__(
        self, hidden_size: int, latent_size: int, heads: int, size: int, block_size: int, rope: Rope, eps: float
    ) -> None:
        super().__init__(hidden_size, size, block_size, 2, rope, eps)
        self.num_heads, self.head_dim = heads, size
        self.q_b_proj = nn.Linear(latent_size, heads * size, bias=False)
        self.scorer = nn.ModuleDict({"weights_proj": nn.Linear(hidden_size, heads, bias=False)})

    def forward(self, queries: Queries, call: SparseCall) -> Scoring:  # type: ignore[override]
        x = call.x.detach()
        q = queries.rotation.apply(
            self.q_b_proj(queries.latent.detach()).unflatten(-1, (self.num_heads, self.head_dim))
        )
        keys = super().forward(x, call, "index")
        return Scoring("relu", q, self.scorer["weights_proj"](x), keys, (self.num_heads * self.head_dim) ** -0.5)


class CompressedSparseAttention(CompressedAttention, IndexedLayer):
    """Entries overlap by a block, and each token sees its `top_k` best. It loads transformers' state dict.

    Args:
        top_k: How many entries a token sees.
        index_num_heads, index_head_dim: The indexer's query heads, and their size up to 256. None means `head_dim`,
            up to 128.

    The other arguments are those of `HeavilyCompressedAttention`. Set the attribute `dense_warmup` to attend to all
    entries while the indexer starts to learn.
    """

    layer_type = "compressed_sparse_attention"

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int | None = None,
        block_size: int = 4,
        top_k: int = 16,
        window: int = 32,
        index_num_heads: int = 8,
        index_head_dim: int | None = None,
        q_lora_rank: int | None = None,
        o_groups: int = 1,
        o_lora_rank: int | None = None,
        rope_theta: float = 160000.0,
        rotary_dim: int | None = None,
        yarn_factor: float = 1.0,
        yarn_length: int = 65536,
        norm_eps: float = 1e-6,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            hidden_size, num_heads, head_dim, block_size, window, q_lora_rank, o_groups, o_lora_rank,
            rope_theta, rotary_dim, yarn_factor, yarn_length, norm_eps, backend,
        )  # fmt: skip
        self.top_k, self.index_head_dim = top_k, min(self.head_dim, 128) if index_head_dim is None else index_head_dim
        check_sizes(MAX_TOP_K, top_k=top_k)
        check_integers(1, index_num_heads=index_num_heads)
        check_sizes(MAX_HEAD_SIZE, index_head_dim=self.index_head_dim)
        checked_rotary_dim(self.rope.size, index_head_dim=self.index_head_dim)
        self.compressor = Compressor(hidden_size, self.head_dim, block_size, 2, self.rope, norm_eps)
        self.compressor.indexer = LightningIndexer(
            hidden_size, self.q_lora_rank, index_num_heads, self.index_head_dim, block_size, self.rope, norm_eps
        )
        self.init_projections()

    def _mix_and_index(self, call: SparseCall) -> tuple[Tensor, Scoring, Scoring]:
        queries, entries = self._queries(call), self.compressor(call.x, call, "entries")
        index = self.indexer(queries, call)
        if not self.dense_warmup:
            top_k = list_length(self.top_k, entries.width)
            chosen = select_entries(index.q, index.factors, index.part, top_k, self.backend, call.is_step)
            entries, index = entries.listing(chosen), index._replace(part=index.part.listing(chosen))
        output, lse = self._attend(call, queries, entries)
        return output, index, Scoring("softmax", queries.q, lse, entries, self.head_dim**-0.5)

    @property
    def indexer(self) -> nn.Module:  # type: ignore[override]
        """The module that selects the entries."""
        return self.compressor.get_submodule("indexer")

    def _cache_layout(self) -> str:
        sizes = f"sizes {self.head_dim} and {self.index_head_dim}"
        return f"CompressedSparseAttention({sizes}, blocks of {self.block_size}, window {self.window})"
