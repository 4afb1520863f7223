"""The caches of all blocks, in the form that `generate` expects."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from torch import Tensor
from transformers import Cache

from fla_layers.layers import LayerCache
from fla_layers.layers._common.droppable import Droppable

# An assistant with another tokenizer also takes back tokens from before its latest guesses.
_GUESSED_TOKENS = 64


class FLACache(Cache):
    """Made by `model.new_cache()`. `layers[i]` is the cache of block i."""

    is_compileable = False
    is_croppable = True

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        super().__init__(layers=[])
        self.layers: list[Any] = list(layers)
        self.seen_tokens = 0  # masked ones too, like the columns of the attention mask
        self.masked_tokens: Tensor | None = None  # [B]; None while no mask has come
        self.text: Tensor | None = None  # the ids of the first tokens, as far as `generate` has noted them
        self.holds_beams = False
        self.serves_assistant = False
        self._droppable = Droppable()

    @property
    def nbytes(self) -> int:
        """The bytes of storage that the layers' caches keep alive."""
        return sum(layer.nbytes for layer in self.layers)

    @property
    def layer_caches(self) -> list[Any]:
        return self.layers

    def count(self, tokens: int, mask: Tensor | None) -> None:
        """Notes that the layers have advanced by `tokens`."""
        self.seen_tokens += tokens
        self._droppable = self._droppable.after(tokens, mask, self.layers[0].rollback)
        if mask is not None:
            masked = (~mask).sum(1)
            self.masked_tokens = masked if self.masked_tokens is None else self.masked_tokens + masked

    def fork(self, rows: Tensor | Sequence[int]) -> "FLACache":
        """A new cache whose row i continues row `rows[i]` of this one."""
        forked = copy(self)
        forked.layers = [layer.fork(rows) for layer in self.layers]
        if self.text is not None:
            forked.text = self.text[_index(rows, self.text)]
        if self.masked_tokens is not None:
            index = _index(rows, self.masked_tokens)
            forked.masked_tokens, forked._droppable = self.masked_tokens[index], self._droppable.fork(index)
        return forked

    def drop(self, n: int) -> None:
        """Forgets the last `n` tokens, for `n` up to the cache's `rollback`."""
        for layer in self.layers:
            layer.drop(n)
        self.seen_tokens -= n
        self.text = None if self.text is None else self.text[:, : self.seen_tokens]
        self._droppable, masked = self._droppable.without(n)
        if masked is not None and self.masked_tokens is not None:
            self.masked_tokens = self.masked_tokens - masked

    def reserve(self, tokens: int) -> None:
        """Makes room in each layer's cache for `tokens` one-token calls."""
        for layer in self.layers:
            layer.reserve(tokens)

    def detach(self) -> "FLACache":
        """A cache with the same contents through which no gradient flows back."""
        detached = copy(self)
        detached.layers = [layer.detach() for layer in self.layers]
        return detached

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
        self.seen_tokens, self.masked_tokens, self.text, self.holds_beams = 0, None, None, False
        self._droppable = Droppable()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)
        self.holds_beams = True

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        vars(self).update(vars(self.fork(indices)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([row for row in range(self.batch_size) for _ in range(repeats)])

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}, expected minus the number of tokens to forget")
        if self.serves_assistant and -tokens_to_remove > self._droppable.tokens:
            self.reset()  # each round of guesses comes with the whole text
        else:
            self.drop(-int(tokens_to_remove))

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        for layer in self.layers:
            layer.rollback = max(layer.rollback, recurrent_states_to_keep, _GUESSED_TOKENS)


def _index(rows: Tensor | Sequence[int], into: Tensor) -> Tensor | list[int]:
    return rows.to(into.device) if isinstance(rows, Tensor) else list(rows)
