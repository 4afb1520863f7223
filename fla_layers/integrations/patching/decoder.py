"""The forward of the stack of layers. It finds the call's layout, and hands that to each of them."""

from typing import Any

import torch
from torch import Tensor

from fla_layers.integrations.patching.layout import (
    LAYOUT,
    MARKS,
    TokenLayout,
    cache_among,
    find_layout,
    is_attention_matrix,
    is_in_decoder,
    tokens_among,
)
from fla_layers.integrations.patching.step_cache import StepCache
from fla_layers.integrations.patching.swaps import Swap
from fla_layers.layers.parts.positions import token_positions

LAST_HIDDEN = "fla_layers_last_hidden"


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
    """The settings are the swaps of the recurrent layers."""
    for mixer in swap.settings:
        if mixer.is_lost():
            raise RuntimeError(
                f"{type(mixer.module).__name__} has lost its patch, as happens when use_kernels is set. Call "
                "fla_layers.patch(model) again, on the whole model"
            )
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
    cache = cache_among(inputs)
    if isinstance(cache, StepCache):
        layout = TokenLayout(replaces_attention=True, step_cache=cache)
    else:
        _check_mask(swap, inputs)
        layout = find_layout(x, inputs, keeps_cache=cache is not None or _needs_new_cache(swap.module, inputs))
    if layout.cu_seqlens is not None:
        inputs["use_cache"] = False
        if inputs.get("position_ids") is None and "position_ids" in swap.parameters:
            inputs["position_ids"] = token_positions(x.flatten(0, 1)[None], *layout.of(x)).view(x.shape[:2])
    if layout.replaces_attention:
        # transformers builds no mask where one of four axes comes, and no attention of its own can use this one.
        inputs["attention_mask"] = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=x.device)
    return layout


def _needs_new_cache(decoder: Any, inputs: dict[str, Any]) -> bool:
    """Packed documents turn the default of `use_cache` off, but a compiler cannot tell them by their positions."""
    if inputs.get("use_cache") is not None:
        return inputs["use_cache"]
    is_marked = any(inputs.get(name) is not None for name in MARKS if name != "position_ids")
    return torch.compiler.is_compiling() and not (decoder.training or is_marked) and decoder.config.use_cache


def _check_mask(swap: Swap, inputs: dict[str, Any]) -> None:
    is_marked = any(inputs.get(name) is not None for name in MARKS)
    if swap.settings and is_attention_matrix(inputs.get("attention_mask")) and not is_marked:
        raise ValueError(
            "attention_mask has 4 axes, expected [batch, time]: recurrent layers cannot follow it. To keep it for the "
            "attention layers, mark the documents with position_ids too"
        )
