"""Causal softmax attention whose cache stores and reads a shared prefix once."""

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from fla_layers.layers._common.checks import (
    boolean_mask,
    check_flags,
    check_integers,
    check_layer_call,
    check_positive,
    checked_kv_heads,
)
from fla_layers.layers._common.levels import LevelCache
from fla_layers.layers._common.positions import inverse, real_tokens_first, token_positions, zero_masked
from fla_layers.layers._common.rotary import Rotation
from fla_layers.layers._common.sdpa import causal_attention
from fla_layers.layers._common.slices import token_counts
from fla_layers.layers.context_group import ContextGroup, bare_group, check_slice_call
from fla_layers.ops._common.backend import Backend, check_backend
from fla_layers.ops._common.precision import follow_autocast
from fla_layers.ops._common.sequences import boundaries_of, to_device
from fla_layers.ops.attention import MAX_HEAD_SIZE
from fla_layers.ops.attention.across_ranks import attention_across_ranks


class CascadeAttention(nn.Module):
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
        super().__init__()
        check_integers(1, hidden_size=hidden_size)
        num_kv_heads = checked_kv_heads(num_heads, num_kv_heads)
        check_positive(rope_theta=rope_theta)
        check_flags(qkv_bias=qkv_bias, o_bias=o_bias)
        check_backend(backend)
        if window is not None:
            check_integers(1, window=window)
        head_dim = _head_size(head_dim, hidden_size, num_heads)
        rotary_dim = head_dim if rotary_dim is None else rotary_dim
        check_integers(0, rotary_dim=rotary_dim)
        if rotary_dim % 2 or rotary_dim > head_dim:
            raise ValueError(f"rotary_dim is {rotary_dim}, expected an even number up to head_dim={head_dim}")

        self.hidden_size, self.num_heads, self.num_kv_heads = hidden_size, num_heads, num_kv_heads
        self.head_dim, self.rope_theta, self.rotary_dim, self.window = head_dim, rope_theta, rotary_dim, window
        self.backend = backend
        self.q_proj = nn.Linear(hidden_size, num_heads * head_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(num_heads * head_dim, hidden_size, bias=o_bias)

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
        check_layer_call(x, cu_seqlens, self.hidden_size)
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
            heads = cache.attend(q, k, v, mask, cu_seqlens, window=self.window, backend=self.backend).flatten(2)
        elif mask is None:
            heads = self._attend(x, cu_seqlens)
        else:
            # At the end of their document, masked tokens are hidden by the causal mask alone.
            order = real_tokens_first(mask, cu_seqlens)
            heads = _reorder(self._attend(_reorder(x, order), cu_seqlens), inverse(order))
        return zero_masked(self.o_proj(heads), mask)

    def _project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = self.q_proj(x).unflatten(-1, (self.num_heads, self.head_dim))
        k = self.k_proj(x).unflatten(-1, (self.num_kv_heads, self.head_dim))
        v = self.v_proj(x).unflatten(-1, (self.num_kv_heads, self.head_dim))
        if not self.rotary_dim:
            return q, k, v
        rotation = Rotation.at(positions, self.rotary_dim, self.rope_theta, q.dtype)
        return rotation.apply(q), rotation.apply(k), v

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


def _head_size(head_dim: int | None, hidden_size: int, num_heads: int) -> int:
    if head_dim is None:
        if hidden_size % num_heads or hidden_size // num_heads > MAX_HEAD_SIZE:
            raise ValueError(
                f"hidden_size / num_heads is {hidden_size} / {num_heads}, "
                f"expected a whole number up to {MAX_HEAD_SIZE}, or a head_dim"
            )
        return hidden_size // num_heads
    check_integers(1, head_dim=head_dim)
    if head_dim > MAX_HEAD_SIZE:
        raise ValueError(f"head_dim is {head_dim}, expected at most {MAX_HEAD_SIZE}")
    return head_dim


def _reorder(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(1, order[..., None].expand_as(x))
