"""The caches of all blocks, in the form that `generate` expects."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import Tensor
from transformers import Cache

from fla_layers.layers import LayerCache
from fla_layers.layers.caches.base import NEEDS_RESET, checked_rows
from fla_layers.layers.checks import is_being_captured
from fla_layers.models.transcript import Transcript
from fla_layers.runtime.sequences import to_device

# An assistant with another tokenizer also takes back tokens from before its latest guesses.
_GUESSED_TOKENS = 64


class ModelCache(Cache):
    """The caches of a model's layers, behind transformers' interface."""

    is_compileable = False
    layer_caches: list[Any]

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.seen_tokens = 0  # masked ones too, like the columns of the attention mask

    @property
    def nbytes(self) -> int:
        """The bytes of storage that the layers' caches keep alive."""
        return sum(layer.nbytes for layer in self.layer_caches)

    @property
    def batch_size(self) -> int:
        rows = self.layer_caches[0].batch_size if self.layer_caches else None
        return -1 if rows is None else rows

    def reserve(self, tokens: int) -> None:
        """Allocates memory in each layer's cache for `tokens` one-token calls."""
        for layer in self.layer_caches:
            layer.reserve(tokens)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1


class FLACache(ModelCache):
    """What a model keeps of the text that it has read. `model.new_cache()` makes one.

    `layers[i]` is the cache of block i.
    """

    is_croppable = True

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        super().__init__()
        self.layers: list[Any] = list(layers)
        self.transcript: Transcript | None = None
        self.is_midway = False  # in a call, or after one that failed
        self.was_captured = False  # by a CUDA graph of the caller's, whose replays nobody counts
        self.holds_beams = False
        self.serves_assistant = False
        self._droppable = 0

    @property
    def layer_caches(self) -> list[Any]:  # type: ignore[override]
        """The cache of each block."""
        return self.layers

    def check_may_advance(self, x: Tensor) -> None:
        """Raises unless a call on `x` [B, T, D] can continue this cache."""
        if self.is_midway:
            raise ValueError(NEEDS_RESET)
        self.layers[0].check_may_advance()
        self.layers[0].check_rows_continue(x, None)

    def record(self, tokens: Tensor, mask: Tensor | None) -> None:
        """Notes that all layers have advanced by `tokens`: ids [B, T] or embeddings [B, T, D]."""
        rollback = self.layers[0].rollback
        if is_being_captured(tokens):
            self.was_captured = True
        else:
            transcript = self.transcript
            if transcript is None:
                transcript = Transcript.empty(len(tokens), tokens.device)
            self.transcript = transcript.after(tokens, mask, rollback)
        self.seen_tokens += tokens.shape[1]
        self._droppable = min(self._droppable + tokens.shape[1], rollback)
        self.is_midway = False

    @contextmanager
    def replaying(self, input_ids: Tensor) -> Iterator[None]:
        """Around the replay of a step, which advances the layers but runs no Python."""
        self.is_midway = True
        yield
        self.record(input_ids, None)

    def __copy__(self) -> "FLACache":
        return self._with_layers([copy(layer) for layer in self.layers])

    def _with_layers(self, layers: list[LayerCache]) -> "FLACache":
        other = object.__new__(type(self))
        vars(other).update(vars(self), layers=layers)
        return other

    def fork(self, rows: Tensor | Sequence[int]) -> "FLACache":
        """A new cache whose row i continues row `rows[i]` of this one."""
        forked = self._with_layers([layer.fork(rows) for layer in self.layers])
        if self.transcript is not None:
            forked.transcript = self.transcript.fork(to_device(checked_rows(rows, None), self.transcript.latest.device))
        return forked

    def drop(self, n: int) -> None:
        """Forgets the last `n` tokens, for `n` up to the cache's `rollback`."""
        for layer in self.layers:
            layer.drop(n)
        self.seen_tokens, self._droppable = self.seen_tokens - n, self._droppable - n
        self.transcript = None if self.transcript is None else self.transcript.without(n)

    def detach(self) -> "FLACache":
        """A cache with the same contents through which no gradient flows back."""
        return self._with_layers([layer.detach() for layer in self.layers])

    # The rest is transformers' interface.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen_tokens

    def reset(self) -> None:
        for layer in self.layers:
            layer.reset()
        self.seen_tokens, self._droppable, self.transcript = 0, 0, None
        self.is_midway = self.was_captured = self.holds_beams = False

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
        if self.serves_assistant and -tokens_to_remove > self._droppable:
            self.reset()  # each round of guesses comes with the whole text
        else:
            self.drop(-int(tokens_to_remove))

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        for layer in self.layers:
            layer.rollback = max(layer.rollback, recurrent_states_to_keep, _GUESSED_TOKENS)
