"""The cache of a Llama-style model whose rows share prefixes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from fla_layers.models.cache import ModelCache
from fla_layers.models.shared_prefix.refusals import CannotSharePrefixes


class SharedPrefixCache(ModelCache):
    """Holds each shared key once, so it has no [B, heads, T, D] keys to give to any other kind of attention.

    A model gets it twice: as its cache, whose `update` stores nothing, and as `cascade=`, which stores and attends.
    """

    is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.layer_caches = []  # a `LevelCache` for each call of attention in a forward pass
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
        # By turn, since some models have no layer index, and others attend twice in a layer.
        levels = self.layer_caches[self._turn]
        self._turn += 1
        if self._turn == len(self.layer_caches):
            self._turn = 0
            self.seen_tokens += q.shape[1]
        return levels.attend(q, k, v, scale=scale, window=rule.window)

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
        raise CannotSharePrefixes("cannot share prefixes in a model with recurrent or convolution layers of its own")

    crop = reset = batch_repeat_interleave = batch_select_indices = _refuse_reuse
    has_previous_state = get_conv_state = get_recurrent_state = _refuse_state
    update_conv_state = update_recurrent_state = _refuse_state
