"""Gated linear attention (Yang et al., 2023, arXiv:2312.06635) as a layer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.layers.caches.recurrent import Tensors
from fla_layers.layers.checks import check_positive, checked_kv_heads
from fla_layers.layers.parts.convolution import ShortConvolution
from fla_layers.layers.parts.fusion import gated_read_out, project_low_rank
from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.layers.parts.positions import zero_masked
from fla_layers.layers.recurrent_mixer import RecurrentMixer, choose_form
from fla_layers.ops import chunk_gla, fused_recurrent_gla
from fla_layers.ops.gla import MAX_HEAD_SIZE, gla_across_ranks
from fla_layers.runtime.backend import Backend, follow_autocast
from fla_layers.runtime.checks import check_flags, check_integers
from fla_layers.runtime.export import log_sigmoid

FEATURE_MAPS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "logsigmoid": log_sigmoid,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "sqrelu": lambda x: F.relu(x).square(),
    "swish": F.silu,
}


class GatedLinearAttention(RecurrentMixer):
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

    context_parallel = True
    config_options = (
        *RecurrentMixer.config_options, "expand_k", "expand_v", "feature_map", "use_short_conv", "conv_size",
        "conv_bias", "share_conv_kernel", "use_output_gate", "elementwise_affine", "gate_logit_normalizer",
        "gate_low_rank_dim", "clamp_min",
    )  # fmt: skip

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
        super().__init__(hidden_size, backend=backend)
        num_kv_heads = checked_kv_heads(num_heads, num_kv_heads)
        check_integers(1, conv_size=conv_size, gate_low_rank_dim=gate_low_rank_dim)
        check_positive(expand_k=expand_k, expand_v=expand_v)
        check_positive(norm_eps=norm_eps, gate_logit_normalizer=gate_logit_normalizer)
        check_flags(use_short_conv=use_short_conv, conv_bias=conv_bias, share_conv_kernel=share_conv_kernel)
        check_flags(use_output_gate=use_output_gate, elementwise_affine=elementwise_affine)
        if feature_map is not None and feature_map not in FEATURE_MAPS:
            raise ValueError(f"feature_map is {feature_map!r}, expected None or one of {list(FEATURE_MAPS)}")
        if clamp_min is not None and not (isinstance(clamp_min, int | float) and clamp_min <= 0):
            raise ValueError(f"clamp_min is {clamp_min!r}, expected None or a log decay: a number of at most 0")

        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_k_dim = _head_size("expand_k", expand_k, hidden_size, num_heads)
        self.head_v_dim = _head_size("expand_v", expand_v, hidden_size, num_heads)
        self.feature_map, self.use_output_gate = feature_map, use_output_gate
        self.use_short_conv, self.conv_size = use_short_conv, conv_size
        self.share_conv_kernel = use_short_conv and share_conv_kernel
        self.gate_logit_normalizer, self.clamp_min = gate_logit_normalizer, clamp_min

        query_size, key_size = num_heads * self.head_k_dim, num_kv_heads * self.head_k_dim
        output_size, value_size = num_heads * self.head_v_dim, num_kv_heads * self.head_v_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=False)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False)
        self.v_proj = nn.Linear(hidden_size, value_size, bias=False)
        self.gk_proj = nn.Sequential(
            nn.Linear(hidden_size, gate_low_rank_dim, bias=False), nn.Linear(gate_low_rank_dim, key_size)
        )
        if self.share_conv_kernel:
            self.convolutions = ("h_conv1d",)
            self.h_conv1d = ShortConvolution(hidden_size, conv_size, conv_bias)
        elif use_short_conv:
            self.convolutions = ("q_conv1d", "k_conv1d", "v_conv1d")
            self.q_conv1d = ShortConvolution(query_size, conv_size, conv_bias)
            self.k_conv1d = ShortConvolution(key_size, conv_size, conv_bias)
            self.v_conv1d = ShortConvolution(value_size, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(hidden_size, output_size, bias=False)
        self.g_norm = RMSNorm(self.head_v_dim, norm_eps, elementwise_affine)
        self.o_proj = nn.Linear(output_size, hidden_size, bias=False)
        self.init_projections()

    def project(self, x: Tensor, norm: nn.Module | None = None) -> tuple[Tensors, Tensor | None]:
        """Queries, keys, values and log decays, and the output gate. A shared convolution gets `x` itself."""
        if self.share_conv_kernel:
            return (follow_autocast(x if norm is None else norm(x)),), None
        return self._project(x, norm)

    def _project(self, x: Tensor, norm: nn.Module | None) -> tuple[Tensors, Tensor | None]:
        parts: Any = self._modules
        maps = [parts["q_proj"], parts["k_proj"], parts["v_proj"], parts["gk_proj"]]
        if self.use_output_gate:
            maps.append(parts["g_proj"])
        to_decay = 3, self.gate_logit_normalizer, self.clamp_min
        q, k, v, decay, *gate = project_low_rank(x, norm, maps, self.backend, to_decay)
        return (q, k, v, decay), gate[0] if gate else None

    def recur(
        self,
        inputs: Tensors,
        state: Tensor | None,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        output_final_state: bool = True,
        in_place: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The state is a [B, H, K, V] matrix. Behind a shared convolution, this has the projections and gate too."""
        if self.share_conv_kernel:
            inputs, gate = self._project(inputs[0], None)
        q, k, v, decay = inputs
        if self.feature_map is not None:
            q, k = FEATURE_MAPS[self.feature_map](q), FEATURE_MAPS[self.feature_map](k)
        if mask is not None:
            k, decay = zero_masked(k, mask), zero_masked(decay, mask)
        batch, time, _ = q.shape
        q = q.view(batch, time, self.num_heads, self.head_k_dim)
        k = k.view(batch, time, self.num_kv_heads, self.head_k_dim)
        v = v.view(batch, time, self.num_kv_heads, self.head_v_dim)
        decay = decay.view(batch, time, self.num_kv_heads, self.head_k_dim)
        if (group_size := self.num_heads // self.num_kv_heads) > 1:
            k, v, decay = (x.repeat_interleave(group_size, dim=2) for x in (k, v, decay))

        if process_group is not None:
            heads = gla_across_ranks(q, k, v, decay, cu_seqlens, process_group, self.backend)
        else:
            op = choose_form(chunk_gla, fused_recurrent_gla, v, state, in_place)
            heads, state = op(
                q, k, v, decay, None, state, output_final_state, cu_seqlens=cu_seqlens, backend=self.backend
            )
        return gated_read_out(heads, gate, self.g_norm, None, self.backend) if self.share_conv_kernel else heads, state

    def read_out(self, heads: Tensor, gate: Tensor | None) -> Tensor:
        """Behind a shared convolution, only `o_proj` is left to apply."""
        parts: Any = self._modules
        norm = None if self.share_conv_kernel else parts["g_norm"]
        return gated_read_out(heads, gate, norm, parts["o_proj"], self.backend)


def _head_size(name: str, expansion: float, hidden_size: int, num_heads: int) -> int:
    size = hidden_size * expansion / num_heads
    if not math.isclose(size, round(size)) or round(size) > MAX_HEAD_SIZE:
        raise ValueError(
            f"hidden_size * {name} / num_heads is {hidden_size} * {expansion} / {num_heads}, "
            f"expected a whole number up to {MAX_HEAD_SIZE}"
        )
    return round(size)
