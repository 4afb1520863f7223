"""Kimi delta attention (Kimi Team, 2025, arXiv:2510.26692) as a layer."""

import math

from torch import nn

from fla_layers.layers.checks import check_positive
from fla_layers.layers.delta_mixer import DeltaMixer
from fla_layers.layers.parts.norms import GatedRMSNorm
from fla_layers.ops.delta import chunk_kda, fused_recurrent_kda
from fla_layers.runtime.backend import Backend


class KimiDeltaAttention(DeltaMixer):
    """`GatedDeltaNet` with a decay for each key channel and a sigmoid output gate, both from low-rank projections.

    Args:
        hidden_size: Size of the input and output vectors.
        head_dim, expand_v, num_heads, num_v_heads: As in `GatedDeltaNet`. A value head's size is also those ranks.
        use_short_conv, conv_size, conv_bias, allow_neg_eigval, norm_eps, backend: As in `GatedDeltaNet`.
        lower_bound: A negative number, such as -5. The log decay is then that times a sigmoid.
    """

    _decay_proj = "f_proj"
    _forms = chunk_kda, fused_recurrent_kda

    def __init__(
        self,
        hidden_size: int = 2048,
        *,
        expand_v: float = 1.0,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        lower_bound: float | None = None,
        norm_eps: float = 1e-5,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            hidden_size, head_dim=head_dim, expand_v=expand_v, num_heads=num_heads, num_v_heads=num_v_heads,
            use_short_conv=use_short_conv, conv_size=conv_size, conv_bias=conv_bias, allow_neg_eigval=allow_neg_eigval,
            backend=backend,
        )  # fmt: skip
        check_positive(norm_eps=norm_eps)
        if lower_bound is not None:
            if not (isinstance(lower_bound, int | float) and -math.inf < lower_bound < 0):
                raise ValueError(f"lower_bound is {lower_bound!r}, expected None or a negative finite number")
            # The rate multiplies the sigmoid's input, which a large one would saturate from the start.
            self.lower_bound, self.A_init_range = float(lower_bound), (1.0, 1.0)
        heads, rank, value_size = self.num_v_heads, self.head_v_dim, self.num_v_heads * self.head_v_dim
        self._decay_shape = heads, head_dim
        self.f_proj = nn.Sequential(
            nn.Linear(hidden_size, rank, bias=False), nn.Linear(rank, heads * head_dim, bias=False)
        )
        self._add_decay(heads, heads * head_dim)
        self.g_proj = nn.Sequential(nn.Linear(hidden_size, rank, bias=False), nn.Linear(rank, value_size))
        self.o_norm = GatedRMSNorm(self.head_v_dim, norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(value_size, hidden_size, bias=False)
        self.init_projections()
