"""Softmax attention within packed documents and in replayed steps. All other calls are left to transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from fla_layers.integrations.patching import gated_attention
from fla_layers.integrations.patching.layout import TokenLayout, layout_for
from fla_layers.integrations.patching.recognition import modeling_module
from fla_layers.integrations.patching.swaps import Swap
from fla_layers.layers.parts.positions import inverse, real_tokens_first, reorder, token_positions
from fla_layers.layers.parts.sdpa import causal_attention
from fla_layers.ops.attention import MAX_HEAD_SIZE
from fla_layers.runtime.sequences import owners

IMPLEMENTATION = "fla_layers_patch"


class ConfigView:
    """A config with another implementation of attention."""

    def __init__(self, config: Any, implementation: str) -> None:
        self._config, self._attn_implementation = config, implementation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class _ModuleView:
    """Stands for an attention layer in one call of its forward. The real config may serve other models and threads."""

    def __init__(self, module: Any, layout: TokenLayout, given: list[str]) -> None:
        self._module, self._layout, self._given = module, layout, given
        self.config, self._has_attended = ConfigView(module.config, IMPLEMENTATION), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def forward(swap: Swap, /, *args: Any, **kwargs: Any) -> Any:
    """The settings say whether the layer is one for `gated_attention`."""
    layout, layer = layout_for(swap.module, kwargs), swap.module
    if layout is not None and layout.replaces_attention:
        layer = _ModuleView(layer, layout, list(kwargs))
    output = gated_attention.forward(swap, layer, swap.by_name(args, kwargs)) if swap.settings else None
    if output is None:
        output = type(swap.module).forward(layer, *args, **kwargs)
    if layer is not swap.module and not layer._has_attended:
        raise RuntimeError(
            f"{type(swap.module).__name__} did not call transformers' attention interface, expected that it does. "
            "Call fla_layers.unpatch(model)"
        )
    return output


def _attend(
    view: _ModuleView, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """For [B, heads, T, D]. The output is [B, T, heads, D]."""
    module, layout, window = view._module, view._layout, options.get("sliding_window")
    view._has_attended = True
    if False in (options.get("is_causal"), module.is_causal, getattr(module.config, "is_causal", None)):
        raise ValueError(f"{type(module).__name__} is not causal, expected that with packed documents or a CUDA graph")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if _needs_scores(view, options) or max(k.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
        is_step = layout.step_cache is not None
        visible = layout.step_cache.visible(window) if is_step else _visible_in_documents(q, layout, window)
        bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, torch.finfo(q.dtype).min)
        return modeling_module(module).eager_attention_forward(module, query, key, value, bias[:, None], **options)
    scoring = {"scale": options.get("scaling"), "window": window, "softcap": options.get("softcap") or None}
    if layout.step_cache is not None:
        return layout.step_cache.attend(q, k, v, **scoring), None
    return _attend_in_documents(q, k, v, layout, **scoring), None


def _needs_scores(view: _ModuleView, options: dict[str, Any]) -> bool:
    """Dropout, or whatever else the layer adds to the arguments that it got itself."""
    for name, value in options.items():
        is_off = value is None or (isinstance(value, int | float) and not value)
        if not is_off and name not in (*view._given, "scaling", "sliding_window", "softcap", "is_causal"):
            return True
    return bool(options.get("output_attentions", view.config.output_attentions))


def _attend_in_documents(q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, **options: Any) -> Tensor:
    mask, cu_seqlens = layout.of(q)
    tokens = [x.flatten(0, 1)[None] for x in (q, k, v)]
    order = None if mask is None else real_tokens_first(mask, cu_seqlens)
    queries, keys, values = tokens if order is None else [reorder(x, order) for x in tokens]
    output = causal_attention(queries, keys, values, cu_seqlens, **options)
    return (output if order is None else reorder(output, inverse(order)))[0].unflatten(0, q.shape[:2])


def _visible_in_documents(q: Tensor, layout: TokenLayout, window: int | None) -> Tensor:
    """[B, T, T]: whether each query sees each key."""
    mask, cu_seqlens = layout.of(q)
    documents = owners(cu_seqlens, q.shape[0] * q.shape[1]).view(q.shape[:2])  # type: ignore[arg-type]
    visible = (documents[:, :, None] == documents[:, None]).tril()
    if window is not None:
        positions = token_positions(documents.view(1, -1), mask, cu_seqlens).view_as(documents)
        visible = visible & (positions[:, :, None] - positions[:, None] < window)
    return visible if mask is None else visible & mask.view_as(documents)[:, None]


AttentionInterface.register(IMPLEMENTATION, _attend)
