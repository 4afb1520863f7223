"""The cache of one of transformers' models whose rows share prefixes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from fla_layers.layers.caches.recurrent import Recurrence, Tensors
from fla_layers.models.cache import ModelCache
from fla_layers.models.shared_prefix.errors import CannotSharePrefixes


def attention_options(rule: Any, scale: float | None, extras: dict[str, Any]) -> dict[str, Any]:
    """From the arguments of transformers' attention interface to those of `LevelCache.attend`."""
    return {
        "scale": scale,
        "window": rule.window,
        "sink": extras.get("s_aux"),
        "softcap": extras.get("softcap") or None,
    }


class SharedPrefixCache(ModelCache):
    """Holds each shared key once, so it has no [B, heads, T, D] keys to give to any other kind of attention.

    A model gets it twice: as its cache, whose `update` stores nothing, and as `cascade=`, which stores and attends.
    """

    is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.layer_caches = []  # one for each call of attention or of a recurrence in a forward pass
        self.is_open = True  # whether its model's attention is the cascade
        self._turn = 0

    @contextmanager
    def replaying(self, input_ids: Tensor) -> Iterator[None]:
        """Around the replay of a step, which advances the levels but runs no Python."""
        yield
        self.seen_tokens += input_ids.shape[1]

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Any, scale: float | None, extras: dict[str, Any]
    ) -> Tensor:
        return self._next_cache(q).attend(q, k, v, **attention_options(rule, scale, extras))

    def advance(self, recurrence: Recurrence, inputs: Tensors) -> Tensor:
        return self._next_cache(inputs[0]).advance(recurrence, inputs, None)

    def _next_cache(self, x: Tensor) -> Any:
        """By turn, since some models have no layer index, and others mix twice in a layer."""
        cache = self.layer_caches[self._turn]
        self._turn += 1
        if self._turn == len(self.layer_caches):
            self._turn = 0
            self.seen_tokens += x.shape[1]
        return cache

    # The rest is transformers' interface.

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_open:
            self._refuse_reuse()
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self.is_open and not self.layer_caches:
            raise CannotSharePrefixes("cannot share prefixes in a model that takes positions from its cache's length")
        return self.seen_tokens

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.seen_tokens

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        if not self.is_open:
            self._refuse_reuse()
        return self.seen_tokens + query_length, 0

    def __len__(self) -> int:
        return len(self.layer_caches)

    def reorder_cache(self, beam_idx: Tensor | Sequence[int]) -> None:
        if not self.is_open:
            self._refuse_reuse()
        rows = beam_idx.cpu() if isinstance(beam_idx, Tensor) else beam_idx  # one wait, not one for each layer
        self.layer_caches = [levels.fork(rows) for levels in self.layer_caches]

    def _refuse_reuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "a cache from shared_prefix_generate cannot be continued or changed: only its attention can read it. "
            "Pass the whole text without it"
        )

    def _refuse_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotSharePrefixes(
            "cannot share prefixes in a model with a recurrence or a convolution that patch lacks"
        )

    crop = reset = batch_repeat_interleave = batch_select_indices = _refuse_reuse
    has_previous_state = get_conv_state = get_recurrent_state = _refuse_state
    update_conv_state = update_recurrent_state = _refuse_state
