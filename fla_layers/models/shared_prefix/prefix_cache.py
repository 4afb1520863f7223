"""Keeps the tree of prefixes from one call of `shared_prefix_generate` to the next."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any

from torch import nn

from fla_layers.models.shared_prefix.radix_tree import RadixTree
from fla_layers.models.shared_prefix.resumption import Resumption
from fla_layers.models.shared_prefix.staleness import fingerprint, refusing_hooks_that_intervene
from fla_layers.runtime.checks import check_integers


class PrefixCache:
    """Passed to `shared_prefix_generate` as `prefix_cache=`, it keeps what the model has read and generated.

    It serves one model, and starts afresh when that model's weights, adapters or options have changed.

    Args:
        max_bytes: The most that it holds between calls, on the model's device. The least recently used goes first.
        state_interval: On a long prompt, a recurrent state is kept after every so many tokens.

    Attributes:
        hits, misses: How many rows have continued from something in the cache, and how many have not.
        hit_tokens, missed_tokens: How many of their prompts' tokens came from the cache, and how many did not.
    """

    def __init__(self, max_bytes: int = 2**31, *, state_interval: int = 2048) -> None:
        check_integers(0, max_bytes=max_bytes)
        check_integers(1, state_interval=state_interval)
        self.max_bytes, self.state_interval = max_bytes, state_interval
        self._lock = Lock()
        self.clear()

    def clear(self) -> None:
        """Empties it and zeroes its counts. Any model may use it next."""
        with self._lock:
            self.hits = self.misses = self.hit_tokens = self.missed_tokens = 0
            self._model: weakref.ref[nn.Module] | None = None
            self._fingerprint: list[Any] = []
            self._tree = RadixTree()

    @property
    def nbytes(self) -> int:
        """The bytes of the keys, values, states and tokens that it holds."""
        return self._tree.nbytes

    def __repr__(self) -> str:
        names = "nbytes", "max_bytes", "hits", "misses", "hit_tokens", "missed_tokens"
        return f"PrefixCache({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is empty, since what this holds is of one model in one process."""
        return partial(type(self), self.max_bytes, state_interval=self.state_interval), ()

    @contextmanager
    def _serving(self, model: nn.Module, modules: list[nn.Module]) -> Iterator[Resumption]:
        """Around a call. Nothing changes until that has succeeded."""
        self._check_serves(model)
        before = fingerprint(model, modules)
        with self._lock:
            tree = self._tree if before == self._fingerprint else RadixTree()
        call = Resumption(tree, self._lock, self.state_interval)
        with refusing_hooks_that_intervene(model, modules):
            yield call
        # A logits processor, or another thread, may have changed the model meanwhile.
        is_fresh = fingerprint(model, modules) == before
        with self._lock:
            self._check_serves(model)
            self._model = weakref.ref(model)
            if is_fresh:
                if before != self._fingerprint:
                    self._fingerprint, self._tree = before, RadixTree()
                call.save(self._tree, self.max_bytes)
            hits, hit_tokens = sum(map(bool, call.starts)), sum(call.starts)
            self.hits, self.misses = self.hits + hits, self.misses + len(call.starts) - hits
            self.hit_tokens += hit_tokens
            self.missed_tokens += sum(map(len, call.rows)) - hit_tokens

    def _check_serves(self, model: nn.Module) -> None:
        if self._model is not None and self._model() is not model:
            raise ValueError(
                f"prefix_cache belongs to another model than this {type(model).__name__}, expected one cache for each "
                "model. prefix_cache.clear() frees it for another"
            )
