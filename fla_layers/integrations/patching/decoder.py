"""The forward of the stack of layers. It finds the call's layout, and hands that to each of them."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.integrations.patching.layout import (
    LAYOUT,
    MARKS,
    TokenLayout,
    cache_among,
    document_starts,
    find_layout,
    is_attention_matrix,
    is_in_decoder,
    tokens_among,
)
from fla_layers.integrations.patching.recognition import fixed_rope_length, unpatched_layer
from fla_layers.integrations.patching.step_cache import StepCache
from fla_layers.integrations.patching.swaps import Swap
from fla_layers.layers.checks import check_none
from fla_layers.layers.parts.positions import token_positions

LAST_HIDDEN = "fla_layers_last_hidden"
_MATRIX = (
    "attention_mask has 4 axes, expected [batch, time]: recurrent layers cannot follow it. To keep it for packed "
    "documents, mark them with position_ids too"
)


class LastHidden:
    """Under the keyword `LAST_HIDDEN`, it takes the decoder's output to the loss, past the model's own head."""

    def __init__(self, kept: slice | Tensor, head: Any, scale: float) -> None:
        self.kept, self.head, self.scale = kept, head, scale
        self.value: Tensor | None = None


class Keywords:
    """In the place of `attention_mask`, for a head that gives its decoder no other keyword arguments."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


def forward(swap: Swap, /, *args: Any, **kwargs: Any) -> Any:
    """The settings say whether the model has recurrent layers."""
    inputs = swap.by_name(args, kwargs)
    if isinstance(inputs.get("attention_mask"), Keywords):
        inputs.update(inputs["attention_mask"].values)
    last_hidden, tokens = inputs.pop(LAST_HIDDEN, None), tokens_among(inputs)
    if tokens is None or "cascade" in inputs:  # a tree of shared prefixes, whose positions step back
        return swap.original(**inputs)

    inputs[LAYOUT] = _prepare(swap, tokens, inputs)
    if torch.compiler.is_compiling():
        output = swap.original(**inputs)
    else:
        before = is_in_decoder.set(True)
        try:
            output = swap.original(**inputs)
        finally:
            is_in_decoder.reset(before)
    if last_hidden is not None:
        last_hidden.value = output[0]
    return output


def refuse_replica(swap: Swap, /) -> None:
    """A replica is a shallow copy, whose forwards would be those of the original."""
    raise RuntimeError(
        "a patched model cannot run under DataParallel, which Trainer uses where one process sees several GPUs. Start "
        "it with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
    )


def _prepare(swap: Swap, x: Tensor, inputs: dict[str, Any]) -> TokenLayout:
    """Changes `inputs` to suit the layout."""
    cache, mask, has_mixers = cache_among(inputs), inputs.get("attention_mask"), swap.settings
    is_paged = type(cache).__name__ == "PagedAttentionCache"
    if is_paged and has_mixers:
        raise ValueError("got a PagedAttentionCache, expected generate: a patched hybrid has no continuous batching")
    if isinstance(cache, StepCache):
        layout = TokenLayout(replaces_attention=True, step_cache=cache)
    elif is_paged or (is_attention_matrix(mask) and not has_mixers):
        layout = TokenLayout()  # the caller tells attention all there is to know
    else:
        if is_attention_matrix(mask) and not (isinstance(mask, dict) and cache is not None):  # `generate` made that
            _check_recurrence_can_follow(mask, x, document_starts(x, inputs))
        layout = find_layout(x, inputs, keeps_cache=cache is not None or _needs_new_cache(swap.module, inputs))
    is_special = layout.mask is not None or layout.cu_seqlens is not None
    if is_special and not torch.compiler.is_compiling() and (obstacle := unpatched_layer(swap.module)):
        raise RuntimeError(f"{obstacle}. Call fla_layers.patch(model) again, on the whole model")
    if layout.cu_seqlens is not None:
        inputs["use_cache"] = False
        if inputs.get("position_ids") is None and "position_ids" in swap.parameters:
            inputs["position_ids"] = token_positions(x.flatten(0, 1)[None], *layout.of(x)).view(x.shape[:2])
        if (limit := fixed_rope_length(swap.module)) is not None and inputs.get("position_ids") is not None:
            _check_rope_is_fixed(inputs["position_ids"], layout.cu_seqlens, limit)
    if layout.replaces_attention:
        # transformers builds no mask where one of four axes comes, and no attention of its own can use this one.
        inputs["attention_mask"] = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=x.device)
    return layout


def _check_rope_is_fixed(position_ids: Tensor, cu_seqlens: Tensor, limit: int) -> None:
    check_none(
        (position_ids.max() >= limit) & ((cu_seqlens.diff() > 0).sum().to(position_ids.device) > 1),
        f"a packed document reaches beyond position {limit}, expected it in a call of its own: this model's rotary "
        "frequencies would change for the other documents too",
    )


def _needs_new_cache(decoder: Any, inputs: dict[str, Any]) -> bool:
    """Packed documents turn the default of `use_cache` off, but a compiler cannot tell them by their positions."""
    if inputs.get("use_cache") is not None:
        return inputs["use_cache"]
    is_marked = any(inputs.get(name) is not None for name in MARKS if name != "position_ids")
    return torch.compiler.is_compiling() and not (decoder.training or is_marked) and decoder.config.use_cache


def _check_recurrence_can_follow(masks: Any, x: Tensor, starts: Tensor | None) -> None:
    """It reads each token after the one before, and at a document's start forgets all."""
    mask = masks.get("full_attention") if isinstance(masks, dict) else masks
    if not isinstance(mask, Tensor):  # FlexAttention's has no values to read
        if starts is None and masks is mask:
            raise ValueError(_MATRIX)
        return
    mask = mask[..., -x.shape[1] :].to(x.device)
    sees = (mask >= 0 if mask.is_floating_point() else mask != 0).any(1)
    starts = x.new_zeros(x.shape[:2], dtype=torch.bool) if starts is None else starts
    check_none(starts & sees.tril(-1).any(2), _MATRIX)
    if not (isinstance(masks, dict) and masks.get("linear_attention") is not None):  # which would hide the padding
        check_none(~(starts[:, 1:] | sees.diagonal(-1, 1, 2)), _MATRIX)
