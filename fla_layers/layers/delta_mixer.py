"""What the layers on the two delta rules share: all but the projections of their gates."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.layers.caches.recurrent import Tensors
from fla_layers.layers.checks import check_positive, checked_product
from fla_layers.layers.parts.convolution import ShortConvolution
from fla_layers.layers.parts.fusion import gated_read_out, project_low_rank
from fla_layers.layers.recurrent_mixer import choose_form
from fla_layers.layers.stepped_mixer import SteppedMixer
from fla_layers.ops.delta import MAX_KEY_SIZE, MAX_VALUE_SIZE, delta_rule_across_ranks
from fla_layers.ops.fused import step_gates
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.checks import check_flags, check_integers, check_sizes


class DeltaMixer(SteppedMixer):
    """A subclass adds the decay's parameters and projection, `o_norm`, `o_proj` and perhaps `g_proj`."""

    context_parallel = True
    lower_bound: float | None = None

    _decay_proj: ClassVar[str]  # the name of that module
    _forms: ClassVar[tuple[Callable[..., Any], Callable[..., Any]]]  # chunked and recurrent
    _decay_shape: tuple[int, ...]  # of one token

    def __init__(
        self, hidden_size: int, *, expand_v: float, head_dim: int, num_heads: int, num_v_heads: int | None,
        use_short_conv: bool, allow_neg_eigval: bool, conv_size: int, conv_bias: bool, backend: Backend,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, backend=backend)
        num_v_heads = num_heads if num_v_heads is None else num_v_heads
        check_integers(1, num_heads=num_heads, num_v_heads=num_v_heads, conv_size=conv_size)
        if num_v_heads % num_heads:
            raise ValueError(f"num_v_heads is {num_v_heads}, expected a multiple of num_heads={num_heads}")
        check_sizes(MAX_KEY_SIZE, head_dim=head_dim)
        check_positive(expand_v=expand_v)
        check_flags(use_short_conv=use_short_conv, allow_neg_eigval=allow_neg_eigval, conv_bias=conv_bias)

        self.num_heads, self.num_v_heads, self.head_k_dim = num_heads, num_v_heads, head_dim
        self.head_v_dim = checked_product("head_dim * expand_v", head_dim * expand_v)
        if self.head_v_dim > MAX_VALUE_SIZE:
            raise ValueError(f"head_dim * expand_v is {self.head_v_dim}, expected at most {MAX_VALUE_SIZE}")
        self.use_short_conv, self.conv_size, self.allow_neg_eigval = use_short_conv, conv_size, allow_neg_eigval

        key_size, value_size = num_heads * head_dim, num_v_heads * self.head_v_dim
        sizes = {"q": key_size, "k": key_size, "v": value_size}
        for name, size in sizes.items():
            self.add_module(f"{name}_proj", nn.Linear(hidden_size, size, bias=False))
        self.b_proj = nn.Linear(hidden_size, num_v_heads, bias=False)
        if use_short_conv:
            self.convolutions = tuple(f"{name}_conv1d" for name in sizes)
            for name, size in zip(self.convolutions, sizes.values(), strict=True):
                self.add_module(name, ShortConvolution(size, conv_size, conv_bias))

    def project(self, x: Tensor, norm: nn.Module | None = None) -> tuple[Tensors, Tensor | None]:
        """Queries, keys, values, the logits of the decay and of beta, and the output gate."""
        parts: Any = self._modules
        maps = [parts["q_proj"], parts["k_proj"], parts["v_proj"], parts[self._decay_proj], parts["b_proj"]]
        if "g_proj" in parts:
            maps.append(parts["g_proj"])
        q, k, v, logits, beta_logits, *gate = project_low_rank(x, norm, maps, self.backend)
        if not self.use_short_conv:  # which would apply it
            q, k, v = F.silu(q), F.silu(k), F.silu(v)
        return (q, k, v, logits, beta_logits), gate[0] if gate else None

    def recur(
        self, inputs: Tensors, state: Tensor | None, *, mask: Tensor | None = None, cu_seqlens: Tensor | None = None,
        output_final_state: bool = True, in_place: bool = False, process_group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """The state is a [B, value heads, K, V] matrix."""
        q, k, v, logits, beta_logits = inputs
        g, beta = step_gates(
            logits, self.A_log, self.dt_bias, beta_logits, mask, beta_max=2.0 if self.allow_neg_eigval else 1.0,
            lower_bound=self.lower_bound, backend=self.backend,
        )  # fmt: skip
        batch, time, _ = q.shape
        of_keys = batch, time, self.num_heads, self.head_k_dim
        v, g = v.view(batch, time, self.num_v_heads, self.head_v_dim), g.view(batch, time, *self._decay_shape)
        tokens = q.view(of_keys), k.view(of_keys), v, g, beta
        if process_group is not None:
            return delta_rule_across_ranks(*tokens, cu_seqlens, process_group, self.backend), state
        op = choose_form(*self._forms, v, state, in_place)
        return op(*tokens, None, state, output_final_state, True, cu_seqlens=cu_seqlens, backend=self.backend)

    def read_out(self, heads: Tensor, gate: Tensor | None) -> Tensor:
        """`o_proj(o_norm(heads, gate))`, in one fused op where it can."""
        parts: Any = self._modules
        return gated_read_out(heads, gate, parts["o_norm"], parts["o_proj"], self.backend)
