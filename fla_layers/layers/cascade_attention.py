"""Causal softmax attention whose cache stores and reads a shared prefix once."""

from torch import Tensor
from torch.distributed import ProcessGroup

from fla_layers.layers.caches.base import advancing
from fla_layers.layers.caches.levels import LevelCache
from fla_layers.layers.checks import boolean_mask, check_layer_call
from fla_layers.layers.context_group import ContextGroup, bare_group, check_slice_call, token_counts
from fla_layers.layers.parts.positions import inverse, real_tokens_first, reorder, token_positions, zero_masked
from fla_layers.layers.parts.projections import ProjectedAttention
from fla_layers.layers.parts.sdpa import causal_attention
from fla_layers.ops.attention.across_ranks import attention_across_ranks
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.sequences import boundaries_of, to_device


class CascadeAttention(ProjectedAttention):
    """Softmax attention with rotary positions. Rows forked from one cache share their past without a copy.

    Args:
        hidden_size: Size of the input and output vectors.
        num_heads: Number of query heads.
        num_kv_heads: Number of key and value heads, a divisor of `num_heads`. None means `num_heads`.
        head_dim: Size of each head. None means `hidden_size / num_heads`.
        rope_theta: Base of the rotary wavelengths.
        rotary_dim: How many channels of each head turn, from the first. None means all, and 0 none.
        window: How many real tokens a token sees, itself included. None means all before it.
        qkv_bias, o_bias: Biases on the input projections and on the output projection.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope_theta: float = 10000.0,
        rotary_dim: int | None = None,
        window: int | None = None,
        qkv_bias: bool = False,
        o_bias: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            hidden_size, num_heads, num_kv_heads, head_dim, rope_theta, rotary_dim, qkv_bias, o_bias, backend
        )
        if window is not None:
            check_integers(1, window=window)
        self.window = window

    def new_cache(self, rollback: int = 0) -> LevelCache:
        """An empty cache that can forget up to `rollback` tokens."""
        return LevelCache(rollback)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: LevelCache | None = None,
        *,
        process_group: ProcessGroup | ContextGroup | None = None,
    ) -> Tensor:
        """Maps [B, T, D] to [B, T, D].

        Args:
            attention_mask: [B, T], zero at the tokens of this call to skip. Their output is zero.
            cu_seqlens: [documents + 1] boundaries of the documents packed in a batch of one row.
            cache: From `new_cache`. The call continues from it and advances it; document n continues row n.
            process_group: Its ranks hold consecutive slices of `x` and the mask; `cu_seqlens` covers them all.
        """
        check_layer_call(x, cu_seqlens, self.hidden_size, is_slice=process_group is not None)
        if cache is not None and not isinstance(cache, LevelCache):
            raise TypeError(f"cache is a {type(cache).__name__}, expected the result of this layer's new_cache()")
        mask = None if attention_mask is None else boolean_mask(attention_mask, x)

        x = zero_masked(follow_autocast(x), mask)
        if process_group is not None:
            check_slice_call(process_group, x, with_cache=cache is not None)
            counts = token_counts(process_group, x, mask, cu_seqlens)
            heads = self._attend_across_ranks(x, mask, counts, bare_group(process_group))
        elif cache is not None:
            q, k, v = self._project(x, cache.positions_of(x, mask, cu_seqlens))
            with advancing(cache):
                heads = cache.attend(q, k, v, mask, cu_seqlens, window=self.window, backend=self.backend).flatten(2)
                return zero_masked(self.o_proj(heads), mask)
        elif mask is None:
            heads = self._attend(x, cu_seqlens)
        else:
            # At the end of their document, masked tokens are hidden by the causal mask alone.
            order = real_tokens_first(mask, cu_seqlens)
            heads = reorder(self._attend(reorder(x, order), cu_seqlens), inverse(order))
        return zero_masked(self.o_proj(heads), mask)

    def _attend(self, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        q, k, v = self._project(x, token_positions(x, None, cu_seqlens))
        return causal_attention(q, k, v, cu_seqlens, window=self.window, backend=self.backend).flatten(2)

    def _attend_across_ranks(self, x: Tensor, mask: Tensor | None, counts: Tensor, group: ProcessGroup) -> Tensor:
        """Packs the real tokens, of which `counts` [ranks, sequences] says how many each rank has."""
        real = (x.flatten(0, 1) if mask is None else x[mask])[None]
        boundaries, past = boundaries_of(counts[group.rank()]), counts[: group.rank()].sum(0)
        q, k, v = self._project(real, token_positions(real, None, boundaries, to_device(past, x.device)))
        heads = attention_across_ranks(q, k, v, counts, group, self.window, self.backend).flatten(2)
        shape = *x.shape[:2], heads.shape[2]
        return heads.view(shape) if mask is None else heads.new_zeros(shape).masked_scatter(mask[..., None], heads)
