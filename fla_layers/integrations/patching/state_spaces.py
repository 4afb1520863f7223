"""transformers' layers of Mamba-2."""

import math
from typing import Any

import torch
from torch import Tensor

from fla_layers.integrations.patching.mixers import Recurrence
from fla_layers.integrations.patching.parts import gate_and_project, norm_and_project, plain_weight
from fla_layers.layers.caches.recurrent import Tensors
from fla_layers.layers.parts.fusion import project_in_parts
from fla_layers.layers.recurrent_mixer import choose_form
from fla_layers.ops import chunk_gla, fused_recurrent_gla
from fla_layers.ops.fused import gated_rms_norm, step_gates, swiglu


def _sizes(mixer: Any) -> list[int]:
    return [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]


def _project(mixer: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensors, Tensor]:
    gate, joined, logits = project_in_parts(x, None, mixer.in_proj, _sizes(mixer), "auto")
    return joined, _gates(mixer, logits, mask), gate


def _project_with_multipliers(mixer: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensors, Tensor]:
    parts = project_in_parts(x * mixer.ssm_in_multiplier, None, mixer.in_proj, _sizes(mixer), "auto")
    factors = mixer.mup_vector.split(_sizes(mixer), -1)
    gate, joined, logits = ((part * factor).to(part.dtype) for part, factor in zip(parts, factors, strict=True))
    return joined, _gates(mixer, logits, mask), gate


def _gates(mixer: Any, logits: Tensor, mask: Tensor | None) -> Tensors:
    low, high = mixer.time_step_limit or (0, math.inf)
    limit = None if low == 0 and high == math.inf else (float(low), float(high))
    return step_gates(logits, mixer.A_log, mixer.dt_bias, None, mask, dt_limit=limit)


def _recur(
    mixer: Any, tokens: Tensors, cu_seqlens: Tensor | None, state: Tensor | None, keep_state: bool, in_place: bool
) -> tuple[Tensor, Tensor | None]:
    joined, g, dt = tokens
    key_size, of_keys = mixer.n_groups * mixer.ssm_state_size, (mixer.n_groups, mixer.ssm_state_size)
    x, k, q = joined.split([mixer.intermediate_size, key_size, key_size], 2)
    q, k, x = q.unflatten(2, of_keys), k.unflatten(2, of_keys), x.unflatten(2, (mixer.num_heads, mixer.head_dim))
    op = choose_form(chunk_gla, fused_recurrent_gla, x, state, in_place)
    heads, state = op(q, k, x * dt[..., None], g, 1.0, state, keep_state, cu_seqlens=cu_seqlens)
    return torch.addcmul(heads, x, mixer.D.to(x.dtype)[:, None]), state


def _read_out(mixer: Any, heads: Tensor, gate: Tensor) -> Tensor:
    if not vars(mixer).get("mamba_rms_norm", True):
        return gate_and_project(gate, heads, mixer.out_proj)
    norm, weight = mixer.norm, plain_weight(mixer.norm)
    if weight is None or heads.dtype == torch.float16:  # which lacks the range between the gate and the norm
        # As one row: Falcon-H1's norm in older releases mixes up rows of a single token.
        return mixer.out_proj(norm(heads.flatten(0, 1)[None], gate.flatten(0, 1)[None]).to(heads.dtype).view_as(heads))
    options = vars(norm)
    size = options.get("group_size", len(weight) // options.get("n_groups", 1))
    x, later_gate = (heads, gate) if options.get("norm_before_gate") else (swiglu(gate, heads), None)
    if size == len(weight):
        return norm_and_project(x, later_gate, weight, mixer.out_proj, size, norm.variance_epsilon)
    return mixer.out_proj(gated_rms_norm(x, later_gate, head_size=size, eps=norm.variance_epsilon) * weight.to(x.dtype))


MAMBA2 = Recurrence(_project, _recur, _read_out, is_transposed=True)
SCALED_MAMBA2 = MAMBA2._replace(project=_project_with_multipliers)
