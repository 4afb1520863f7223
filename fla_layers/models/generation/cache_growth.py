"""Reserves a cache's room for new tokens a part at a time, since a large `max_new_tokens` is seldom reached."""

from typing import Any

FIRST_ROOM = 256  # later ones double


class CacheGrowth:
    """For one call of `generate`, which feeds back at most `max_steps` tokens."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._steps = self._reserved = 0

    def give_up(self) -> None:
        self._reserved = self._steps

    def reserve_first(self, cache: Any) -> None:
        """Optional: spares the first step this work, where the GPU is still busy with the prompt."""
        if self._max_steps > 0:
            cache.reserve(self._next_room(cache))

    def before_step(self, cache: Any) -> int:
        """Returns the size of the room that begins with this step, or 0."""
        room = 0
        if self._steps == self._reserved:
            room = self._next_room(cache)
            cache.reserve(room)
            self._reserved += room
        self._steps += 1
        return room

    def _next_room(self, cache: Any) -> int:
        return max(min(self._wanted(cache.layer_caches), self._max_steps - self._steps), 1)

    def _wanted(self, layers: list[Any]) -> int:
        if not any(layer.grows for layer in layers):
            return self._max_steps  # it costs no memory
        # Keys leave a window a room at a time, so rooms must not outgrow it.
        windows = [layer.window for layer in layers if layer.window]
        return max(min([self._steps, *windows]), FIRST_ROOM)
