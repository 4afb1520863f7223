"""Reserves a cache's memory for new tokens a part at a time, since a large `max_new_tokens` is seldom reached."""

from fla_layers.models.cache import ModelCache

FIRST_RESERVATION = 256  # later ones double


class CacheGrowth:
    """For one call of `generate`, which feeds back at most `max_steps` tokens."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._steps = self._reserved = 0

    @property
    def has_room(self) -> bool:
        """Whether there may be a next step, within the present reservation."""
        return self._steps < self._reserved

    def give_up(self) -> None:
        self._reserved = self._steps

    def reserve_first(self, cache: ModelCache) -> None:
        """Optional: spares the first step this work, where the GPU is still busy with the prompt."""
        if self._max_steps > 0:
            cache.reserve(self._next_size(cache))

    def before_step(self, cache: ModelCache) -> int:
        """Returns the size of the reservation that begins with this step, or 0."""
        size = 0
        if self._steps == self._reserved:
            size = self._next_size(cache)
            cache.reserve(size)
            self._reserved += size
        self._steps += 1
        return size

    def _next_size(self, cache: ModelCache) -> int:
        size = self._max_steps - self._steps
        if any(layer.grows for layer in cache.layer_caches):
            # Keys leave a window a reservation at a time, so none may outgrow it.
            windows = [layer.window for layer in cache.layer_caches if layer.window]
            size = min(size, max(min([self._steps, *windows]), FIRST_RESERVATION))
        return max(size, 1)
