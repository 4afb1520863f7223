"""DeepSeek-V4's attention over a window of tokens and a summary of every block."""

from torch import Tensor

from fla_layers.layers.sparse.base import SparseLayer
from fla_layers.layers.sparse.call import SparseCall
from fla_layers.layers.sparse.compressed import CompressedAttention, Compressor
from fla_layers.runtime.backend import Backend


class HeavilyCompressedAttention(CompressedAttention, SparseLayer):
    """All heads share one vector for each token and block, as key and as value. It loads transformers' state dict.

    Args:
        hidden_size: Size of the input and output vectors.
        num_heads: Number of query heads.
        head_dim: Size of each head, up to 512. None means `hidden_size / num_heads`.
        block_size: Tokens in each compressed entry.
        window: How many real tokens a token sees uncompressed, itself included.
        q_lora_rank: Size of the latent that queries are made from. None means `hidden_size / 2`.
        o_groups, o_lora_rank: The heads leave in this many groups, each through this many channels. None means
            `hidden_size / o_groups`.
        rope_theta: Base of the rotary wavelengths.
        rotary_dim: How many channels of each head turn, from the last. None means half, up to 64.
        yarn_factor, yarn_length: Stretches the slow wavelengths of a model first trained at that length.
        norm_eps: Epsilon of the norms.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.
    """

    layer_type = "heavily_compressed_attention"

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int | None = None,
        block_size: int = 32,
        window: int = 64,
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
        self.compressor = Compressor(hidden_size, self.head_dim, block_size, 1, self.rope, norm_eps)
        self.init_projections()

    def _mix(self, call: SparseCall) -> Tensor:
        return self._attend(call, self._queries(call), self.compressor(call.x, call, "entries"))[0]

    def _cache_layout(self) -> str:
        return f"HeavilyCompressedAttention(size {self.head_dim}, blocks of {self.block_size}, window {self.window})"
