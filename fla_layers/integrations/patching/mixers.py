"""The forward that all recurrent layers share: masks, packing, the convolution and the cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from fla_layers.integrations.patching.layout import TokenLayout, cache_among, find_layout, layout_for
from fla_layers.integrations.patching.states import CachedStates
from fla_layers.integrations.patching.swaps import Swap
from fla_layers.layers.caches.recurrent import Tensors
from fla_layers.layers.parts.convolution import convolution_layout, convolve
from fla_layers.layers.parts.positions import zero_masked
from fla_layers.runtime.backend import follow_autocast


class Recurrence(NamedTuple):
    """What is particular to a kind of mixer. Each function takes transformers' module first.

    Attributes:
        project: From [B, T, D] and its mask to the convolution's input, the recurrence's gates and the output gate.
        recur: From the convolution's output with those gates, `cu_seqlens`, a state, whether to return the next one
            and whether to overwrite it, to the heads [B, T, heads, size] and the next state.
        read_out: From the heads side by side and the gate, to the layer's output.
        is_transposed: Whether transformers keeps the state as [B, heads, V, K].
    """

    project: Callable[[Any, Tensor, Tensor | None], tuple[Tensor, Tensors, Tensor]]
    recur: Callable[..., tuple[Tensor, Any]]
    read_out: Callable[[Any, Tensor, Tensor], Tensor]
    is_transposed: bool = False


def forward(swap: Swap, /, *args: Any, **kwargs: Any) -> Tensor:
    """The settings are the `Recurrence`."""
    inputs, mixer = swap.by_name(args, kwargs), swap.module
    if obstacle := obstacle_in(swap):
        raise RuntimeError(f"{type(mixer).__name__} has changed since patch: {obstacle}")
    if inputs.get("cascade") is not None:
        return _mix_on_shared_prefixes(mixer, swap.settings, inputs["hidden_states"], inputs["cascade"])
    x, cache, layout = inputs["hidden_states"], cache_among(inputs), layout_for(mixer, inputs)
    if layout is None:
        layout = find_layout(x, inputs, keeps_cache=cache is not None)
    states: Any = None
    if layout.step_cache is not None:
        states = layout.step_cache.states[mixer.layer_idx]
    elif cache is not None:
        states = CachedStates(cache, mixer.layer_idx, swap.settings.is_transposed)
    return _mix(mixer, swap.settings, x, layout, states)


def obstacle_in(swap: Swap) -> str | None:
    """What is cheap enough to check in each call."""
    if swap.settings is None:
        return "it is recurrent, and the model is a Llama-style one"
    if (activation := getattr(swap.module, "activation", "silu")) not in ("silu", "swish"):
        return f"its hidden_act is {activation!r}, expected 'silu'"
    return "its class has another forward. Call fla_layers.patch(model) again" if swap.is_stale() else None


@force_accelerate_hooks("conv1d")  # its weights are read without a call
def _mix(mixer: Any, kind: Recurrence, x: Tensor, layout: TokenLayout, states: Any) -> Tensor:
    (mask, cu_seqlens), rows = layout.of(x), x.shape[:2]
    x = x if cu_seqlens is None else x.flatten(0, 1)[None]
    joined, others, gate = kind.project(mixer, follow_autocast(zero_masked(x, mask)), mask)

    # Zeros at a row's ends stand for no token at all, and spare the convolution a reordering.
    joined = zero_masked(joined, mask)
    skipped = mask if layout.has_gaps or states is not None else None
    how = convolution_layout(joined, skipped, cu_seqlens, states is not None, layout.step_cache is not None)
    history = None if states is None else states.history
    convolved, history = convolve(joined, mixer.conv1d.weight, mixer.conv1d.bias, history, how, "auto")

    def recur(tokens: Tensors, state: Tensor | None, in_place: bool) -> tuple[Tensor, Any]:
        return kind.recur(mixer, tokens, cu_seqlens, state, states is not None, in_place)

    tokens = convolved, *others
    heads = recur(tokens, None, False)[0] if states is None else states.advance(recur, tokens, mask, joined, history)
    output = kind.read_out(mixer, heads.flatten(2), gate)
    return output if cu_seqlens is None else output[0].unflatten(0, rows)


@force_accelerate_hooks("conv1d")
def _mix_on_shared_prefixes(mixer: Any, kind: Recurrence, x: Tensor, cascade: Any) -> Tensor:
    """All tokens are real. `cascade` keeps the states, and forks them where a tree branches."""

    def convolve_and_recur(
        inputs: Tensors, mask: None, cu_seqlens: Tensor | None, state: Tensors,
        *, keep_state: bool = True, in_place: bool = False,
    ) -> tuple[Tensor, Tensors]:  # fmt: skip
        matrix, history = state or (None, None)
        how = convolution_layout(inputs[0], None, cu_seqlens, keep_state, in_place)
        convolved, history = convolve(inputs[0], mixer.conv1d.weight, mixer.conv1d.bias, history, how, "auto")
        heads, matrix = kind.recur(mixer, (convolved, *inputs[1:]), cu_seqlens, matrix, keep_state, in_place)
        return heads, (matrix, history) if keep_state else ()  # type: ignore[return-value]

    joined, others, gate = kind.project(mixer, follow_autocast(x), None)
    return kind.read_out(mixer, cascade.advance(convolve_and_recur, (joined, *others)).flatten(2), gate)
