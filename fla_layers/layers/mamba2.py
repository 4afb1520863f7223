"""Mamba-2 (Dao and Gu, 2024, arXiv:2405.21060) as a layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from fla_layers.layers.caches.recurrent import Tensors
from fla_layers.layers.checks import check_positive, checked_product, checked_range
from fla_layers.layers.parts.convolution import ShortConvolution
from fla_layers.layers.parts.fusion import gated_read_out, project_in_parts
from fla_layers.layers.parts.norms import GroupedRMSNorm, RMSNorm
from fla_layers.layers.recurrent_mixer import choose_form
from fla_layers.layers.stepped_mixer import SteppedMixer
from fla_layers.ops import chunk_gla, fused_recurrent_gla
from fla_layers.ops.fused import step_gates, swiglu
from fla_layers.ops.gla import MAX_HEAD_SIZE, gla_across_ranks
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_flags, check_integers, check_sizes


class Mamba2(SteppedMixer):
    """A state space layer: linear attention with one decay for each head, whose heads share queries and keys.

    Args:
        hidden_size: Size of the input and output vectors.
        expand: Size of all heads, as a multiple of `hidden_size`.
        num_heads, head_dim: Their number and size. Either follows from the other; without both, the size is 64.
        state_size, n_groups: Size and number of the queries C and the keys B. The groups divide `num_heads`.
        conv_kernel, use_conv_bias: Width of the causal convolution on the heads, B and C, and whether it has a bias.
        use_bias: Whether `in_proj` and `out_proj` have one.
        D_has_hdim: The skip connection has a weight for each channel, not each head.
        rmsnorm, norm_before_gate, norm_eps: An RMS norm of each group's output, after the gate or else before it.
        dt_limit: The least and the greatest step. None means no limits.
        A_init_range: The rates of decay start uniform between these.
        dt_min, dt_max, dt_init_floor: The steps start log-uniform between the first two, and no lower than the floor.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.
    """

    context_parallel = True
    convolutions = ("conv1d",)
    no_weight_decay = (*SteppedMixer.no_weight_decay, "D")

    def __init__(
        self,
        hidden_size: int = 2048,
        *,
        expand: float = 2,
        num_heads: int | None = None,
        head_dim: int | None = None,
        state_size: int = 128,
        n_groups: int = 1,
        conv_kernel: int = 4,
        use_conv_bias: bool = True,
        use_bias: bool = False,
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        norm_eps: float = 1e-5,
        dt_limit: Sequence[float] | None = None,
        A_init_range: Sequence[float] = (1, 16),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(hidden_size, backend=backend)
        check_positive(expand=expand, norm_eps=norm_eps, dt_min=dt_min, dt_max=dt_max, dt_init_floor=dt_init_floor)
        check_integers(1, n_groups=n_groups, conv_kernel=conv_kernel)
        check_sizes(MAX_HEAD_SIZE, state_size=state_size)
        check_flags(use_conv_bias=use_conv_bias, use_bias=use_bias, D_has_hdim=D_has_hdim)
        check_flags(rmsnorm=rmsnorm, norm_before_gate=norm_before_gate)
        inner = checked_product("hidden_size * expand", hidden_size * expand)
        self.num_heads, self.head_dim = _heads(inner, num_heads, head_dim)
        if self.num_heads % n_groups:
            raise ValueError(f"n_groups is {n_groups}, expected a divisor of num_heads={self.num_heads}")
        self.A_init_range = checked_range("A_init_range", A_init_range)
        if self.A_init_range[1] == math.inf:
            raise ValueError(f"A_init_range is {A_init_range!r}, expected finite numbers")
        self.dt_min, self.dt_max = checked_range("(dt_min, dt_max)", (dt_min, dt_max))
        self.dt_init_floor = dt_init_floor
        self.dt_limit = None if dt_limit is None else checked_range("dt_limit", dt_limit)
        self.state_size, self.n_groups, self.norm_before_gate = state_size, n_groups, norm_before_gate

        self._convolved_sizes = inner, n_groups * state_size, n_groups * state_size
        self._projected_sizes = inner, sum(self._convolved_sizes), self.num_heads
        self.in_proj = nn.Linear(hidden_size, sum(self._projected_sizes), bias=use_bias)
        self.conv1d = ShortConvolution(sum(self._convolved_sizes), conv_kernel, use_conv_bias)
        self.D = nn.Parameter(torch.empty(inner if D_has_hdim else self.num_heads))
        self._add_decay(self.num_heads, self.num_heads)
        if rmsnorm:
            size = inner // n_groups
            self.norm = RMSNorm(size, norm_eps) if n_groups == 1 else GroupedRMSNorm(n_groups, size, norm_eps)
        self.out_proj = nn.Linear(inner, hidden_size, bias=use_bias)
        self.init_projections()

    def _init_own_parameters(self) -> None:
        super()._init_own_parameters()
        nn.init.ones_(self.D)

    def project(self, x: Tensor, norm: nn.Module | None = None) -> tuple[Tensors, Tensor | None]:
        """The heads, B and C side by side, the logits of the steps, and the output gate."""
        gate, joined, logits = project_in_parts(x, norm, self._modules["in_proj"], self._projected_sizes, self.backend)
        return (joined, logits), gate

    def recur(
        self, inputs: Tensors, state: Tensor | None, *, mask: Tensor | None = None, cu_seqlens: Tensor | None = None,
        output_final_state: bool = True, in_place: bool = False, process_group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """The state is a [B, heads, state_size, head_dim] matrix."""
        joined, logits = inputs
        g, dt = step_gates(logits, self.A_log, self.dt_bias, None, mask, dt_limit=self.dt_limit, backend=self.backend)
        x, k, q = joined.split(self._convolved_sizes, 2)
        batch, time, _ = x.shape
        x, of_keys = x.view(batch, time, self.num_heads, self.head_dim), (batch, time, self.n_groups, self.state_size)
        tokens = q.view(of_keys), k.view(of_keys), x * dt[..., None], g
        if process_group is not None:
            heads = gla_across_ranks(*tokens, cu_seqlens, process_group, self.backend, scale=1.0)
        else:
            op = choose_form(chunk_gla, fused_recurrent_gla, x, state, in_place)
            heads, state = op(*tokens, 1.0, state, output_final_state, cu_seqlens=cu_seqlens, backend=self.backend)
        return torch.addcmul(heads, x, self.D.to(x.dtype).view(self.num_heads, -1)), state

    def read_out(self, heads: Tensor, gate: Tensor | None) -> Tensor:
        """The gate and the norm, in either order, and `out_proj`."""
        parts: Any = self._modules
        output, norm, out_proj = heads.flatten(2), parts.get("norm"), parts["out_proj"]
        if gate is not None and not self.norm_before_gate:
            if output.dtype == torch.float16 and norm is not None:  # which lacks the range until after the norm
                output, gate = output.float(), gate.float()
            output, gate = swiglu(gate, output, backend=self.backend), None
        groups = output.view(*output.shape[:2], self.n_groups, output.shape[2] // self.n_groups)
        if heads.dtype == torch.float16 and output.dtype == torch.float32:
            return out_proj(gated_read_out(groups, gate, norm, None, self.backend).half())
        return gated_read_out(groups, gate, norm, out_proj, self.backend)


def _heads(inner: int, num_heads: int | None, head_dim: int | None) -> tuple[int, int]:
    """The number and size of the heads that make `inner` channels."""
    given = {name: x for name, x in {"num_heads": num_heads, "head_dim": head_dim}.items() if x is not None}
    check_integers(1, **given)
    size = head_dim or (64 if num_heads is None else max(inner // num_heads, 1))
    count = num_heads or inner // size
    if count * size != inner or size > MAX_HEAD_SIZE:
        raise ValueError(
            f"num_heads is {num_heads} and head_dim is {head_dim}, expected heads of a size up to {MAX_HEAD_SIZE} that "
            f"make hidden_size * expand = {inner} channels: None follows from the other, and 64 is the default size"
        )
    return count, size
