"""The caches of all blocks, in the form that `generate` expects."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import Cache

from fla_layers.layers import LayerCache, LevelCache, RecurrentCache
from fla_layers.layers.caches.base import FAILED_MIDWAY, NEEDS_RESET, checked_rows
from fla_layers.layers.caches.static import StaticKeys, refuse_other_use
from fla_layers.layers.checks import is_being_captured
from fla_layers.models.transcript import Transcript
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.export import is_exporting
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
        self.reservations = 0  # so far; each may move the tensors that a graph of the last one reads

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
        self.reservations += 1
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
        self.is_private = False  # to a call of `generate`, which made it and does not return it
        self._droppable = 0

    @property
    def layer_caches(self) -> list[Any]:  # type: ignore[override]
        """The cache of each block."""
        return self.layers

    def check_may_advance(self, x: Tensor) -> None:
        """Raises unless a call on `x` [B, T, D] can continue this cache."""
        if is_exporting():
            self._check_is_graph_input()
        if self.is_midway:
            raise ValueError(NEEDS_RESET)
        self.layers[0].check_may_advance()
        self.layers[0].check_rows_continue(x, None)

    def _check_is_graph_input(self) -> None:
        raise TypeError("cache is an FLACache, expected cache.for_export() as an input of an exported graph")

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

    def for_export(self, max_length: int | None = None) -> "ExportableCache":
        """A detached copy that `torch.export` and `torch.onnx.export` take as an input.

        Args:
            max_length: The most real tokens that a row will have. Only softmax attention without a window needs it.
        """
        if max_length is not None:
            check_integers(1, max_length=max_length)
        if self.is_midway:
            raise ValueError(NEEDS_RESET)
        return ExportableCache([_exportable(index, layer, max_length) for index, layer in enumerate(self.layers)])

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


class ExportableCache(FLACache):
    """Nothing but the tensors of each layer's `state`. Forward passes take it, and it does not count their tokens."""

    is_croppable = False

    def __init__(self, layers: Sequence[LayerCache]) -> None:
        super().__init__(layers)
        self.was_captured = True
        self._is_traced = is_exporting()

    def _check_is_graph_input(self) -> None:
        if not self._is_traced:
            raise ValueError("cache is not an input of the exported graph, expected it to be: it would never advance")

    def record(self, tokens: Tensor, mask: Tensor | None) -> None:
        self.is_midway = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, _flatten(self)

    get_seq_length = reset = reserve = fork = drop = detach = for_export = activate_past_recording = refuse_other_use


def _exportable(index: int, layer: Any, max_length: int | None) -> LayerCache:
    if layer.rollback or getattr(layer, "waiting", ()):
        raise ValueError(f"cache has rollback={layer.rollback}, expected 0 for an exported graph")
    if type(layer) is RecurrentCache:
        return _recurrent(tuple(x.detach().clone() for x in layer.state))
    if type(layer) is not LevelCache:
        raise ValueError(
            f"block {index} has a {type(layer).__name__}, expected a RecurrentCache or a LevelCache: no other can be "
            "exported. Pass use_cache=False"
        )
    if layer.batch_size is None:
        raise ValueError(
            f"block {index} has softmax attention and an empty cache, whose shapes an exported graph cannot choose. "
            "Run a prompt first and pass its cache.for_export(max_length), or pass use_cache=False"
        )
    return StaticKeys.of(layer, max_length)


def _recurrent(state: tuple[Any, ...]) -> RecurrentCache:
    layer = RecurrentCache()
    layer._state = state  # unchecked, since a pytree's leaves may be anything
    return layer


def _flatten(cache: ExportableCache) -> tuple[list[Tensor], list[Any]]:
    """The context is in JSON's types, for `torch.export.save`."""
    if cache.is_midway:
        raise ValueError(f"cache cannot be continued: {FAILED_MIDWAY}")
    layout = [[type(layer) is StaticKeys, len(layer.state), layer.window] for layer in cache.layers]
    return [x for layer in cache.layers for x in layer.state], layout


def _flatten_with_keys(cache: ExportableCache) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    tensors, layout = _flatten(cache)
    return [(pytree.SequenceKey(index), x) for index, x in enumerate(tensors)], layout


def _unflatten(leaves: Iterable[Any], layout: list[Any]) -> ExportableCache:
    remaining = tuple(leaves)
    layers: list[LayerCache] = []
    for has_keys, count, window in layout:
        state, remaining = remaining[:count], remaining[count:]
        layers.append(StaticKeys(state, window) if has_keys else _recurrent(state))
    return ExportableCache(layers)


# A saved graph holds its example inputs, and `torch.export.load` would fall back to unrestricted unpickling.
torch.serialization.add_safe_globals([_unflatten])
pytree.register_pytree_node(
    ExportableCache, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="fla_layers.ExportableCache",
)  # fmt: skip
# FSDP2 and DDP rebuild the pytrees that pass through them, so the usual cache, which advances in place, must come back
# as itself. As a node without leaves it does, and it gets as far as the refusal that names `for_export`.
pytree.register_pytree_node(
    FLACache, lambda cache: ([], cache), lambda _, cache: cache, flatten_with_keys_fn=lambda cache: ([], cache)
)
