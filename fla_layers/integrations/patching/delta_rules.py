"""transformers' layers of gated DeltaNet and of Kimi delta attention."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.integrations.patching.mixers import Recurrence
from fla_layers.integrations.patching.parts import norm_and_project, plain_weight, project_all
from fla_layers.layers.caches.recurrent import Tensors
from fla_layers.layers.parts.positions import zero_masked
from fla_layers.layers.recurrent_mixer import choose_form
from fla_layers.ops import chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule, fused_recurrent_kda
from fla_layers.ops.fused import step_gates
from fla_layers.runtime.backend import accumulator_dtype

_GATE_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def _project_joined(mixer: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensors, Tensor]:
    maps = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b
    joined, gate, logits, beta_logits = project_all(x, *maps)
    return joined, _gates(mixer, logits, beta_logits, mask), gate


def _project_interleaved(mixer: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensors, Tensor]:
    interleaved = project_all(x, mixer.in_proj_qkvz, mixer.in_proj_ba)
    q, k, v, gate, beta_logits, logits = mixer.fix_query_key_value_ordering(*interleaved)
    return (
        torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2),
        _gates(mixer, logits, beta_logits, mask),
        gate.flatten(2),
    )


def _project_apart(mixer: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensors, Tensor]:
    maps = mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.g_proj, mixer.a_proj, mixer.b_proj
    q, k, v, gate, logits, beta_logits = project_all(x, *maps)
    return torch.cat([q, k, v], 2), _gates(mixer, logits, beta_logits, mask), gate


def _project_for_kda(mixer: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensors, Tensor]:
    is_low_rank = "g_a_proj" in mixer._modules
    maps = mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.g_a_proj if is_low_rank else mixer.g_proj, mixer.b_proj
    q, k, v, gate, beta_logits = project_all(x, *maps)
    g, beta = mixer.forget_gate(x), beta_logits.to(accumulator_dtype(q.dtype)).sigmoid()
    gates = zero_masked(g.flatten(2), mask).view(g.shape), zero_masked(beta, mask)
    return torch.cat([q, k, v], 2), gates, mixer.g_b_proj(gate) if is_low_rank else gate


def _gates(mixer: Any, logits: Tensor, beta_logits: Tensor, mask: Tensor | None) -> Tensors:
    beta_max = 2.0 if vars(mixer).get("allow_neg_eigval") else 1.0
    return step_gates(logits, mixer.A_log, mixer.dt_bias, beta_logits, mask, beta_max=beta_max)


def _gated_delta_rule(
    mixer: Any, tokens: Tensors, cu_seqlens: Tensor | None, state: Tensor | None, keep_state: bool, in_place: bool
) -> tuple[Tensor, Tensor | None]:
    joined, g, beta = tokens
    q, k, v = joined.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 2)
    of_keys, v = (mixer.num_k_heads, mixer.head_k_dim), v.unflatten(2, (mixer.num_v_heads, mixer.head_v_dim))
    op = choose_form(chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, v, state, in_place)
    q, k = q.unflatten(2, of_keys), k.unflatten(2, of_keys)
    return op(q, k, v, g, beta, None, state, keep_state, True, cu_seqlens=cu_seqlens)


def _kda(
    mixer: Any, tokens: Tensors, cu_seqlens: Tensor | None, state: Tensor | None, keep_state: bool, in_place: bool
) -> tuple[Tensor, Tensor | None]:
    joined, g, beta = tokens
    q, k, v = joined.unflatten(2, (3 * mixer.num_heads, mixer.head_dim)).chunk(3, 2)
    op = choose_form(chunk_kda, fused_recurrent_kda, v, state, in_place)
    return op(q, k, v, g, beta, None, state, keep_state, True, cu_seqlens=cu_seqlens)


def _read_out(mixer: Any, heads: Tensor, gate: Tensor) -> Tensor:
    norm, linear = (mixer.norm, mixer.out_proj) if "norm" in mixer._modules else (mixer.o_norm, mixer.o_proj)
    size = mixer.head_v_dim if "head_v_dim" in vars(mixer) else mixer.head_dim
    weight, activation = plain_weight(norm), _GATE_ACTIVATIONS.get(vars(norm).get("activation", "silu"))
    if weight is None or activation is None:
        return linear(norm(heads.reshape(-1, size), gate.reshape(-1, size)).view(heads.shape))
    return norm_and_project(heads, gate, weight, linear, size, norm.variance_epsilon, activation)


JOINED_GATED_DELTA = Recurrence(_project_joined, _gated_delta_rule, _read_out)
INTERLEAVED_GATED_DELTA = Recurrence(_project_interleaved, _gated_delta_rule, _read_out)
GATED_DELTA = Recurrence(_project_apart, _gated_delta_rule, _read_out)
KDA = Recurrence(_project_for_kda, _kda, _read_out)
