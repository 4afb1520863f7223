"""Gated DeltaNet (Yang et al., 2024, arXiv:2412.06464) as a layer."""

from torch import nn

from fla_layers.layers.checks import check_positive
from fla_layers.layers.delta_mixer import DeltaMixer
from fla_layers.layers.parts.norms import GatedRMSNorm
from fla_layers.ops.delta import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_flags

_ACTIVATIONS = ("swish", "silu", "sigmoid")


class GatedDeltaNet(DeltaMixer):
    """Linear attention in which a token corrects what the state holds for its key, with one decay for each head.

    Args:
        hidden_size: Size of the input and output vectors.
        head_dim, expand_v: Size of a query or key head, up to 256, and that of a value head as a multiple of it.
        num_heads: Number of query and key heads.
        num_v_heads: Number of value heads, a multiple of `num_heads`. None means `num_heads`.
        use_gate, output_gate_activation: Multiplies the normalised output by "swish" (or "silu") or "sigmoid" of a
            projection of the input.
        use_short_conv, conv_size, conv_bias: A causal convolution before the SiLU of queries, keys and values.
        allow_neg_eigval: Lets beta reach 2, not 1, so that a token can flip the sign of what its key held.
        norm_eps: Epsilon of the RMS norm on each output head.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.
    """

    A_init_range = (0.0, 16.0)
    _decay_proj = "a_proj"
    _forms = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    def __init__(
        self,
        hidden_size: int = 2048,
        *,
        expand_v: float = 2.0,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        use_gate: bool = True,
        output_gate_activation: str = "swish",
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        norm_eps: float = 1e-5,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            hidden_size, expand_v=expand_v, head_dim=head_dim, num_heads=num_heads, num_v_heads=num_v_heads,
            use_short_conv=use_short_conv, allow_neg_eigval=allow_neg_eigval, conv_size=conv_size, conv_bias=conv_bias,
            backend=backend,
        )  # fmt: skip
        check_flags(use_gate=use_gate)
        check_positive(norm_eps=norm_eps)
        if output_gate_activation not in _ACTIVATIONS:
            raise ValueError(f"output_gate_activation is {output_gate_activation!r}, expected one of {_ACTIVATIONS}")
        heads, value_size = self.num_v_heads, self.num_v_heads * self.head_v_dim
        self.use_gate, self._decay_shape = use_gate, (heads,)
        self.a_proj = nn.Linear(hidden_size, heads, bias=False)
        self._add_decay(heads, heads)
        if use_gate:
            self.g_proj = nn.Linear(hidden_size, value_size, bias=False)
        activation = "sigmoid" if output_gate_activation == "sigmoid" else "silu"
        self.o_norm = GatedRMSNorm(self.head_v_dim, norm_eps, activation=activation)
        self.o_proj = nn.Linear(value_size, hidden_size, bias=False)
        self.init_projections()
