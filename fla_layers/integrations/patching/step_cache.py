"""Takes over the contents of transformers' cache while `generate` replays its steps: a graph needs fixed tensors."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache

from fla_layers.integrations.patching.states import StepStates
from fla_layers.models.cache import ModelCache
from fla_layers.ops import KVLevel, cascade_attention
from fla_layers.ops.fused import append_token

_KNOWN_LAYERS = ("DynamicLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer")


def obstacle_in_cache(cache: Any) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading:
        return "there is no DynamicCache on the GPU"
    for layer in cache.layers:
        if type(layer).__name__ not in _KNOWN_LAYERS:
            return f"the cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "the cache records its past"
    return None


class KeyBuffer:
    """One layer's keys and values as [B, capacity, heads, D], with room for the tokens to come."""

    grows, window, steps_in_place = True, None, True

    def __init__(self, layer: Any) -> None:
        self._layer, self._tensors = layer, [layer.keys.transpose(1, 2), layer.values.transpose(1, 2)]
        batch, length = self._tensors[0].shape[:2]
        self._used = torch.full((batch,), length, device=layer.keys.device)
        layer.keys = layer.values = None  # freed with the first reservation

    def reserve(self, length: int, tokens: int) -> None:
        self._tensors = [_with_room(x[:, :length], tokens) for x in self._tensors]

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns [B, heads, tokens, D], as transformers does."""
        keys, values = self._tensors
        new = key[:, :, 0].to(keys.dtype), value[:, :, 0].to(values.dtype)
        append_token(keys.flatten(0, 1), values.flatten(0, 1), self._used, *new, None, "auto")
        return keys.transpose(1, 2), values.transpose(1, 2)

    def give_back(self, length: int) -> None:
        self._layer.keys, self._layer.values = (x[:, :length].transpose(1, 2) for x in self._tensors)


def _with_room(x: Tensor, tokens: int) -> Tensor:
    larger = x.new_empty(x.shape[0], x.shape[1] + tokens, *x.shape[2:])
    larger[:, : x.shape[1]], larger[:, x.shape[1] :] = x, 0
    return larger


class StepCache(ModelCache):
    """All rows have the same length, and begin with `padding` masked tokens."""

    def __init__(self, cache: DynamicCache, padding: Tensor, is_transposed: bool) -> None:
        super().__init__()
        layers: list[tuple[int, Any]] = list(enumerate(cache.layers))
        lengths = [int(layer.get_seq_length()) for _, layer in layers if getattr(layer, "keys", None) is not None]
        counted = max(lengths) if lengths else getattr(layers[0][1], "cumulative_length_linear", None)
        self._cache, self._first = cache, int(counted or 0)
        self.seen_tokens = self._first
        if counted is not None:  # older releases count no tokens without keys, and say so
            vars(cache)["get_seq_length"] = self.get_seq_length  # for stopping criteria
        self.keys = {index: KeyBuffer(layer) for index, layer in layers if getattr(layer, "keys", None) is not None}
        self.states = {
            index: StepStates(layer, is_transposed)
            for index, layer in layers
            if getattr(layer, "has_previous_state", {0: False})[0]
        }
        self.layer_caches = [*self.keys.values(), *self.states.values()]
        # Each row is a group of keys that starts after its padding. The first row's padding is a group without queries.
        self._padding, self._rows = padding, torch.arange(len(padding) + 1, device=padding.device)
        self._cu_seqlens_q, self._used_keys = F.pad(self._rows, (1, 0)), F.pad(self.seen_tokens - padding, (1, 0))

    def reserve(self, tokens: int) -> None:
        for buffer in self.keys.values():
            buffer.reserve(self.seen_tokens, tokens)
        self._capacity = self.seen_tokens + tokens
        self._cu_seqlens_k = F.pad(self._rows * self._capacity + F.pad(self._padding, (0, 1)), (1, 0))

    def begin_step(self) -> None:
        """On the device, as part of the step."""
        if self.keys:
            self._used_keys[1:].add_(1)

    def replaying(self, input_ids: Tensor) -> AbstractContextManager[None]:
        return nullcontext()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """For [B, 1 or capacity, heads, D]. `options` are those of `cascade_attention`."""
        tables = self._cu_seqlens_q, self._cu_seqlens_k
        level = KVLevel(k.flatten(0, 1), v.flatten(0, 1), *tables, causal=True, used_keys=self._used_keys)
        return cascade_attention(q[:, 0], [level], check_tables=False, **options)[0][:, None]

    def visible(self, window: int | None) -> Tensor:
        """[B, 1, capacity]: the keys that each row's query sees."""
        used = self._used_keys[1:, None]
        positions = torch.arange(self._capacity, device=used.device) - self._padding[:, None]
        return ((positions < used) & (positions >= (0 if window is None else (used - window).clamp_min(0))))[:, None]

    def give_back(self) -> None:
        vars(self._cache).pop("get_seq_length", None)
        for buffer in self.keys.values():
            buffer.give_back(self.seen_tokens)
        for states in self.states.values():
            states.give_back(self.seen_tokens - self._first)

    # The rest is transformers' interface.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self.keys[layer_idx].append(key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen_tokens
