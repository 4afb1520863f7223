"""Gated linear attention (Yang et al., 2023, arXiv:2312.06635) as a layer."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.layers.caches.base import advancing
from fla_layers.layers.caches.recurrent import RecurrentCache, Tensors
from fla_layers.layers.checks import boolean_mask, check_layer_call, check_positive, checked_kv_heads
from fla_layers.layers.context_group import (
    ContextGroup,
    bare_group,
    check_slice_call,
    histories_from_earlier_ranks,
    own_boundaries,
)
from fla_layers.layers.parts.convolution import ShortConvolution, convolution_layout
from fla_layers.layers.parts.feature_maps import FEATURE_MAPS
from fla_layers.layers.parts.fusion import is_plain, is_plain_norm, plain_matrix, project
from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.layers.parts.positions import zero_masked
from fla_layers.ops import chunk_gla, fused_recurrent_gla, gated_rms_norm, log_decay
from fla_layers.ops.gla import MAX_HEAD_SIZE
from fla_layers.ops.gla.across_ranks import gla_across_ranks
from fla_layers.runtime.backend import Backend, accumulator_dtype, check_backend, follow_autocast
from fla_layers.runtime.checks import check_flags, check_integers


class GatedLinearAttention(nn.Module):
    """Linear attention whose state decays at a rate that each token chooses for each key channel.

    Args:
        hidden_size: Size of the input and output vectors.
        expand_k, expand_v: Size of all query heads, and of all output heads, as a multiple of `hidden_size`.
        num_heads: Number of query heads.
        num_kv_heads: Number of key, value and decay heads, a divisor of `num_heads`. None means `num_heads`.
        feature_map: Name of a function to apply to queries and keys.
        use_short_conv, conv_size, conv_bias: A causal convolution and SiLU on queries, keys and values.
        share_conv_kernel: With `use_short_conv`, one convolution of the input takes the place of those three.
        use_output_gate: Multiplies the normalised output by SiLU of a projection of the input.
        elementwise_affine, norm_eps: Weight and epsilon of the RMS norm on each output head.
        gate_logit_normalizer: Divides the log decay; larger means a longer memory.
        gate_low_rank_dim: Rank of the decay's projection.
        clamp_min: Lower limit of the log decay.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.
    """

    def __init__(
        self,
        hidden_size: int = 1024,
        *,
        expand_k: float = 0.5,
        expand_v: float = 1.0,
        num_heads: int = 4,
        num_kv_heads: int | None = None,
        feature_map: str | None = None,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        share_conv_kernel: bool = False,
        use_output_gate: bool = True,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_logit_normalizer: float = 16,
        gate_low_rank_dim: int = 16,
        clamp_min: float | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_integers(1, hidden_size=hidden_size)
        num_kv_heads = checked_kv_heads(num_heads, num_kv_heads)
        check_integers(1, conv_size=conv_size, gate_low_rank_dim=gate_low_rank_dim)
        check_positive(expand_k=expand_k, expand_v=expand_v)
        check_positive(norm_eps=norm_eps, gate_logit_normalizer=gate_logit_normalizer)
        check_flags(use_short_conv=use_short_conv, conv_bias=conv_bias, share_conv_kernel=share_conv_kernel)
        check_flags(use_output_gate=use_output_gate, elementwise_affine=elementwise_affine)
        check_backend(backend)
        if feature_map is not None and feature_map not in FEATURE_MAPS:
            raise ValueError(f"feature_map is {feature_map!r}, expected None or one of {list(FEATURE_MAPS)}")
        if clamp_min is not None and not (isinstance(clamp_min, int | float) and clamp_min <= 0):
            raise ValueError(f"clamp_min is {clamp_min!r}, expected None or a log decay: a number of at most 0")

        self.hidden_size, self.num_heads, self.num_kv_heads = hidden_size, num_heads, num_kv_heads
        self.head_k_dim = _head_size("expand_k", expand_k, hidden_size, num_heads)
        self.head_v_dim = _head_size("expand_v", expand_v, hidden_size, num_heads)
        self.feature_map, self.use_output_gate = feature_map, use_output_gate
        self.use_short_conv, self.conv_size = use_short_conv, conv_size
        self.share_conv_kernel = use_short_conv and share_conv_kernel
        self.gate_logit_normalizer, self.clamp_min = gate_logit_normalizer, clamp_min
        self.backend = backend

        query_size, key_size = num_heads * self.head_k_dim, num_kv_heads * self.head_k_dim
        output_size, value_size = num_heads * self.head_v_dim, num_kv_heads * self.head_v_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=False)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False)
        self.v_proj = nn.Linear(hidden_size, value_size, bias=False)
        self.gk_proj = nn.Sequential(
            nn.Linear(hidden_size, gate_low_rank_dim, bias=False), nn.Linear(gate_low_rank_dim, key_size)
        )
        if self.share_conv_kernel:
            self.h_conv1d = ShortConvolution(hidden_size, conv_size, conv_bias)
        elif use_short_conv:
            self.q_conv1d = ShortConvolution(query_size, conv_size, conv_bias)
            self.k_conv1d = ShortConvolution(key_size, conv_size, conv_bias)
            self.v_conv1d = ShortConvolution(value_size, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(hidden_size, output_size, bias=False)
        self.g_norm = RMSNorm(self.head_v_dim, norm_eps, elementwise_affine)
        self.o_proj = nn.Linear(output_size, hidden_size, bias=False)

    def new_cache(self, rollback: int = 0) -> RecurrentCache:
        """An empty cache that can forget up to `rollback` tokens."""
        return RecurrentCache(rollback)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: RecurrentCache | None = None,
        *,
        process_group: ProcessGroup | ContextGroup | None = None,
        norm: nn.Module | None = None,
    ) -> Tensor:
        """Maps [B, T, D] to [B, T, D].

        Args:
            attention_mask: [B, T], zero at the tokens of this call to skip. Their output is zero.
            cu_seqlens: [documents + 1] boundaries of the documents packed in a batch of one row.
            cache: From `new_cache`. The call continues from it and advances it; document n continues row n.
            process_group: Its ranks hold consecutive slices of `x` and the mask; `cu_seqlens` covers them all.
            norm: Applied to `x` first. Given a block's RMS norm, the layer need not keep that norm's output.
        """
        check_layer_call(x, cu_seqlens, self.hidden_size, is_slice=process_group is not None)
        if cache is not None and not isinstance(cache, RecurrentCache):
            raise TypeError(f"cache is a {type(cache).__name__}, expected the result of this layer's new_cache()")
        mask = None if attention_mask is None else boolean_mask(attention_mask, x)
        group = None
        if process_group is not None:
            check_slice_call(process_group, x, with_cache=cache is not None)
            group = bare_group(process_group)
            cu_seqlens = None if cu_seqlens is None else own_boundaries(process_group, x, cu_seqlens)

        x = zero_masked(x, mask)
        inputs: Tensors
        if self.share_conv_kernel:
            inputs, gate = (follow_autocast(x if norm is None else norm(x)),), None
        else:
            inputs, gate = self._project(x, norm)
        recur = self._convolve_and_mix if self.share_conv_kernel else self._recur
        with advancing(cache):
            if cache is None:
                mixed, _ = recur(inputs, mask, cu_seqlens, (), keep_state=False, group=group)
            else:
                mixed = cache.advance(recur, inputs, mask, cu_seqlens)
            output = self.o_proj(mixed) if self.share_conv_kernel else self._read_out(mixed, gate, self.o_proj)
            return zero_masked(output, mask)

    def _project(self, x: Tensor, norm: nn.Module | None) -> tuple[Tensors, Tensor | None]:
        """Queries, keys, values and log decays; and the output gate."""
        first, *later = self.gk_proj if is_plain(self.gk_proj, nn.Sequential) else [self.gk_proj]
        linears = [self.q_proj, self.k_proj, self.v_proj, first, *([self.g_proj] if self.use_output_gate else [])]
        q, k, v, logits, *gate = project(x, norm, linears, self.backend)
        for module in later:
            logits = module(logits)
        decay = log_decay(logits, self.gate_logit_normalizer, self.clamp_min, backend=self.backend)
        return (q, k, v, decay), gate[0] if gate else None

    def _read_out(self, heads: Tensor, gate: Tensor | None, linear: nn.Module | None) -> Tensor:
        """The normed and gated heads, through `linear` unless that is None."""
        norm: Any = self.g_norm
        matrix = None
        if is_plain_norm(norm):
            matrix = None if linear is None else plain_matrix(linear)
            output = gated_rms_norm(
                heads.flatten(2),
                gate,
                norm.weight,
                matrix,
                head_size=self.head_v_dim,
                eps=norm.eps,
                backend=self.backend,
            )
        else:
            output = norm(heads).flatten(2)
            output = output if gate is None else output * F.silu(gate)
        return linear(output) if linear is not None and matrix is None else output

    def _convolve_and_mix(
        self,
        inputs: Tensors,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        state: Tensors,
        *,
        keep_state: bool = True,
        in_place: bool = False,
        group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensors]:
        """Behind a shared convolution, the projections and the gate look back in time too."""
        (x,), histories = self._convolve(inputs, mask, cu_seqlens, state[1:], keep_state, group)
        inputs, gate = self._project(x, None)
        heads, state = self._recur(
            inputs, mask, cu_seqlens, state[:1], keep_state=keep_state, in_place=in_place, group=group
        )
        return self._read_out(heads, gate, None), (*state, *histories) if keep_state else ()

    def _recur(
        self,
        inputs: Tensors,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        state: Tensors,
        *,
        keep_state: bool = True,
        in_place: bool = False,
        group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensors]:
        """All that looks back in time. The state is the [B, H, K, V] matrix, then each convolution's history."""
        q, k, v, decay = inputs
        histories = state[1:]
        if self.use_short_conv and not self.share_conv_kernel:
            (q, k, v), histories = self._convolve((q, k, v), mask, cu_seqlens, histories, keep_state, group)
        if self.feature_map is not None:
            q, k = FEATURE_MAPS[self.feature_map](q), FEATURE_MAPS[self.feature_map](k)
        operands = (
            q.unflatten(-1, (self.num_heads, self.head_k_dim)),
            self._per_query_head(zero_masked(k, mask), self.head_k_dim),
            self._per_query_head(v, self.head_v_dim),
            self._per_query_head(zero_masked(decay, mask), self.head_k_dim),
        )
        if group is not None:
            return gla_across_ranks(*operands, cu_seqlens, group, self.backend), ()
        in_place = in_place and state[0].dtype == accumulator_dtype(v.dtype)
        heads, matrix = (partial(fused_recurrent_gla, in_place=in_place) if q.shape[1] == 1 else chunk_gla)(
            *operands,
            initial_state=state[0] if state else None,
            output_final_state=keep_state,
            cu_seqlens=cu_seqlens,
            backend=self.backend,
        )
        return heads, () if matrix is None else (matrix, *histories)

    def _convolve(
        self,
        inputs: Tensors,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        histories: Tensors,
        keep_state: bool,
        group: ProcessGroup | None,
    ) -> tuple[Tensors, Tensors]:
        """The output of each convolution, and its next history."""
        convolutions = [self.h_conv1d] if self.share_conv_kernel else [self.q_conv1d, self.k_conv1d, self.v_conv1d]
        reach = self.conv_size - 1
        if group is not None and reach:
            histories = histories_from_earlier_ranks(inputs, mask, cu_seqlens, reach, group)
        layout = convolution_layout(inputs[0], mask, cu_seqlens, with_histories=keep_state)
        results = [
            convolve(x, histories[index] if histories else None, layout, self.backend)
            for index, (convolve, x) in enumerate(zip(convolutions, inputs, strict=True))
        ]
        return tuple(output for output, _ in results), tuple(history for _, history in results if history is not None)

    def _per_query_head(self, x: Tensor, head_size: int) -> Tensor:
        x = x.unflatten(-1, (self.num_kv_heads, head_size))
        group_size = self.num_heads // self.num_kv_heads
        return x if group_size == 1 else x.repeat_interleave(group_size, dim=2)


def _head_size(name: str, expansion: float, hidden_size: int, num_heads: int) -> int:
    size = hidden_size * expansion / num_heads
    if not math.isclose(size, round(size)) or round(size) > MAX_HEAD_SIZE:
        raise ValueError(
            f"hidden_size * {name} / num_heads is {hidden_size} * {expansion} / {num_heads}, "
            f"expected a whole number up to {MAX_HEAD_SIZE}"
        )
    return round(size)
