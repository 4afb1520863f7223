"""The caches of all blocks, in the form that `generate` expects."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import Cache

from fla_layers.layers import LayerCache

# Not every release of transformers says how many guessed tokens it may take back.
_GUESSED_TOKENS = 64


class FLACache(Cache):
    """Made by `model.new_cache()`. `layers[i]` is the cache of block i."""

    is_compileable = False
    is_croppable = True

    def __init__(self, layers: Sequence[LayerCache], seen_tokens: int = 0) -> None:
        super().__init__(layers=[])
        self.layers: list[Any] = list(layers)
        self.seen_tokens = seen_tokens  # masked ones too, like the columns of the attention mask

    def fork(self, rows: Tensor | Sequence[int]) -> "FLACache":
        """A new cache whose row i continues row `rows[i]` of this one."""
        return FLACache([layer.fork(rows) for layer in self.layers], self.seen_tokens)

    def drop(self, n: int) -> None:
        """Forgets the last `n` tokens, for `n` up to the cache's `rollback`."""
        for layer in self.layers:
            layer.drop(n)
        self.seen_tokens -= n

    def detach(self) -> "FLACache":
        """A cache with the same contents through which no gradient flows back."""
        return FLACache([layer.detach() for layer in self.layers], self.seen_tokens)

    # The rest is transformers' interface.

    @property
    def batch_size(self) -> int:
        rows = self.layers[0].batch_size
        return -1 if rows is None else rows

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen_tokens

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reset(self) -> None:
        for layer in self.layers:
            layer.reset()
        self.seen_tokens = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        self.layers = self.fork(indices).layers

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([row for row in range(self.batch_size) for _ in range(repeats)])

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}, expected minus the number of tokens to forget")
        self.drop(-int(tokens_to_remove))

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        for layer in self.layers:
            layer.rollback = max(layer.rollback, recurrent_states_to_keep, _GUESSED_TOKENS)
