"""A recurrent layer's part of transformers' cache, in the forms that the ops take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla_layers.layers.caches.recurrent import Tensors
from fla_layers.layers.checks import check_none

# From tokens, a state and whether that may be overwritten, to the heads and the next state.
Recur = Callable[[Tensors, Tensor | None, bool], tuple[Tensor, Tensor]]

_MASK_WHILE_RECORDING = (
    "attention_mask hides a token after the first real one, expected only left padding while the cache records its "
    "past, as in assisted decoding"
)


class CachedStates:
    """transformers keeps a convolution's last W inputs as [B, C, W], and Mamba-2's state transposed."""

    def __init__(self, cache: Any, index: int, is_transposed: bool) -> None:
        self._cache, self._index, self._is_transposed = cache, index, is_transposed
        self._layer = layer = cache.layers[index]
        self.history: Tensor | None = None
        self.state: Tensor | None = None
        if layer.has_previous_state[0]:
            self.history = _history(layer)
            self.state = self._turned(layer.recurrent_states[0])
            if torch.is_grad_enabled():  # the cache overwrites its tensors, which the backward pass may need
                self.history, self.state = self.history.clone(), self.state.clone()

    def advance(self, recur: Recur, tokens: Tensors, mask: Tensor | None, inputs: Tensor, history: Tensor) -> Tensor:
        """`inputs` are the convolution's, and `history` is the last W - 1 real ones. Returns the heads."""
        cache, layer, time = self._cache, self._layer, inputs.shape[1]
        if layer.record_past and mask is not None:
            check_none(mask[:, :-1] & ~mask[:, 1:] if self.state is None else ~mask, _MASK_WHILE_RECORDING)
        # Releases that can take tokens back ask for the state after each of the last few.
        singles = min(getattr(layer, "recurrent_states_to_keep", 0), time) if layer.record_past else 0
        sizes = [time - singles] * (time > singles or time == 0) + [1] * singles
        heads, states, state = [], [], self.state
        for part in zip(*(x.split(sizes, 1) for x in tokens), strict=True):
            output, state = recur(part, state, False)
            heads.append(output)
            states.append(self._turned(state))

        cache.update_conv_state(inputs.mT, self._index, conv_kernel_size=history.shape[1] + 1)
        if mask is not None and not layer.record_past:
            _history(layer).copy_(history)
        cache.update_recurrent_state(states if singles else states[0], self._index)
        return torch.cat(heads, 1) if singles else heads[0]

    def _turned(self, state: Tensor) -> Tensor:
        return state.mT if self._is_transposed else state


class StepStates:
    """Holds the same in place of the cache while `generate` replays its steps, and changes them in place."""

    grows, window, steps_in_place = False, None, True

    def __init__(self, layer: Any, is_transposed: bool) -> None:
        self._layer, self._stored = layer, layer.conv_states[0]
        self.history = _history(layer).contiguous()
        state = layer.recurrent_states[0]
        self.state = (state.mT if is_transposed else state).to(torch.promote_types(state.dtype, torch.float32))
        self.state = self.state.contiguous()
        layer.recurrent_states[0] = (self.state.mT if is_transposed else self.state).detach()  # as no view
        layer.conv_states[0] = None  # whoever reads the cache meanwhile must not find old values

    def advance(self, recur: Recur, tokens: Tensors, mask: Tensor | None, inputs: Tensor, history: Tensor) -> Tensor:
        self.history.copy_(history)
        return recur(tokens, self.state, True)[0]

    def give_back(self, steps: int) -> None:
        self._layer.conv_states[0] = self._stored
        _history(self._layer).copy_(self.history)
        if hasattr(self._layer, "cumulative_length_linear"):  # older releases count no tokens here
            self._layer.cumulative_length_linear.add_(steps)


def _history(layer: Any) -> Tensor:
    """[B, W - 1, C]: a view, unless a cache that records its past has seen fewer tokens."""
    inputs, reach = layer.conv_states[0], layer.conv_kernel_size[0] - 1
    if inputs.shape[2] < reach:
        inputs = torch.nn.functional.pad(inputs, (reach - inputs.shape[2], 0))
    return inputs[:, :, inputs.shape[2] - reach :].mT
