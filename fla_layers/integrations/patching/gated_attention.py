"""Qwen's attention with an output gate. Its norms, rotation and gate are fused."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fla_layers.integrations.patching.layout import CACHE_NAMES, cache_among
from fla_layers.integrations.patching.parts import gate_and_project, plain_weight, project_all
from fla_layers.integrations.patching.recognition import modeling_module
from fla_layers.integrations.patching.swaps import Swap
from fla_layers.models.compat import CACHE_NAME
from fla_layers.ops.fused import normed_rotary
from fla_layers.runtime.backend import follow_autocast, needs_gradient

_CHILDREN = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"}


def may_be_gated(module: nn.Module) -> bool:
    """Judged by names alone."""
    return set(module._modules) == _CHILDREN and "head_dim" in vars(module)


def forward(swap: Swap, layer: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor | None] | None:
    """None where the layer's own code must run. `layer` is the module, or a view of it."""
    cos, sin = inputs["position_embeddings"]
    q_weight, k_weight = plain_weight(layer.q_norm), plain_weight(layer.k_norm)
    if q_weight is None or k_weight is None or needs_gradient(cos, sin) or swap.is_stale():
        return None
    x, size, cache = follow_autocast(inputs["hidden_states"]), layer.head_dim, cache_among(inputs)
    q, k, v = project_all(x, layer.q_proj, layer.k_proj, layer.v_proj)
    cos, sin = (table.expand(*x.shape[:2], -1) for table in (cos, sin))
    q, gate = normed_rotary(
        q.unflatten(2, (-1, 2 * size)), q_weight, cos, sin, eps=layer.q_norm.eps, zero_centered=True
    )
    k, _ = normed_rotary(k.unflatten(2, (-1, size)), k_weight, cos, sin, eps=layer.k_norm.eps, zero_centered=True)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.unflatten(2, (-1, size)).transpose(1, 2)

    others = {name: x for name, x in inputs.items() if name not in swap.parameters and name not in CACHE_NAMES}
    if cache is not None:
        k, v = cache.update(k, v, layer.layer_idx, **{"kwargs": others} if CACHE_NAME == "cache" else {})
    eager = modeling_module(swap.module).eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(layer.config._attn_implementation, eager)
    dropout = layer.attention_dropout if layer.training else 0.0
    heads, weights = attend(layer, q, k, v, inputs["attention_mask"], dropout=dropout, scaling=layer.scaling, **others)
    return gate_and_project(gate.flatten(2), heads.flatten(2), layer.o_proj, "sigmoid"), weights  # type: ignore[union-attr]
