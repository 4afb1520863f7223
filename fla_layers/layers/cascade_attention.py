"""Causal softmax attention whose cache stores and reads a shared prefix once."""

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from fla_layers.layers.caches.levels import LevelCache
from fla_layers.layers.context_group import ContextGroup, bare_group, token_counts
from fla_layers.layers.parts.positions import inverse, real_tokens_first, reorder, token_positions
from fla_layers.layers.parts.sdpa import causal_attention
from fla_layers.layers.projected_attention import ProjectedAttention
from fla_layers.ops.attention import attention_across_ranks
from fla_layers.runtime.backend import Backend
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
        rope_scaling: Stretches them: a dict with the `rope_type` "linear", "llama3" or "yarn", and that type's keys
            in transformers.
        rotary_dim: How many channels of each head turn, from the first. None means all, and 0 none.
        window: How many real tokens a token sees, itself included. None means all before it.
        qkv_bias, o_bias: Biases on the input projections and on the output projection.
        qk_norm, norm_eps: An RMS norm of each query and key head before it turns, as in Qwen3, and its epsilon.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.
    """

    cache_type = LevelCache
    static_step = context_parallel = runs_on_trees = True

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope_theta: float = 10000.0,
        rope_scaling: dict[str, Any] | None = None,
        rotary_dim: int | None = None,
        window: int | None = None,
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
        if window is not None:
            check_integers(1, window=window)
        self.window = window

    def mix(
        self,
        x: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        cache: LevelCache | None,
        *,
        process_group: ProcessGroup | ContextGroup | None = None,
        norm: nn.Module | None = None,
    ) -> Tensor:
        """Projections, rotary positions and attention."""
        if process_group is not None:
            counts = token_counts(process_group, x, mask, cu_seqlens)
            heads = self._attend_across_ranks(x if norm is None else norm(x), mask, counts, bare_group(process_group))
        elif cache is not None:
            q, k, v = self._project(x, cache.positions_of(x, mask, cu_seqlens), norm, cache.rotations)
            heads = cache.attend(q, k, v, mask, cu_seqlens, window=self.window, backend=self.backend).flatten(2)
        elif mask is None:
            heads = self._attend(x, cu_seqlens, norm)
        else:
            # At the end of their document, masked tokens are hidden by the causal mask alone.
            order = real_tokens_first(mask, cu_seqlens)
            heads = reorder(self._attend(reorder(x, order), cu_seqlens, norm), inverse(order))
        return self.o_proj(heads)

    def _attend(self, x: Tensor, cu_seqlens: Tensor | None, norm: nn.Module | None) -> Tensor:
        q, k, v = self._project(x, token_positions(x, None, cu_seqlens), norm)
        return causal_attention(q, k, v, cu_seqlens, window=self.window, backend=self.backend).flatten(2)

    def _attend_across_ranks(self, x: Tensor, mask: Tensor | None, counts: Tensor, group: ProcessGroup) -> Tensor:
        """Packs the real tokens, of which `counts` [ranks, sequences] says how many each rank has."""
        real = (x.flatten(0, 1) if mask is None else x[mask])[None]
        boundaries, past = boundaries_of(counts[group.rank()]), counts[: group.rank()].sum(0)
        q, k, v = self._project(real, token_positions(real, None, boundaries, to_device(past, x.device)))
        heads = attention_across_ranks(q, k, v, counts, group, self.window, self.backend).flatten(2)
        shape = *x.shape[:2], heads.shape[2]
        return heads.view(shape) if mask is None else heads.new_zeros(shape).masked_scatter(mask[..., None], heads)
