"""Notices when modules change between two moments at which they must be the same."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from fla_layers.layers import LayerCache

_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)


class ModuleState:
    """The attributes of modules and caches by identity, and the items of their lists, sets and dicts."""

    def __init__(self, modules: Sequence[nn.Module], caches: Iterable[LayerCache] = ()) -> None:
        self._caches = list(caches)
        self._views: list[Iterable[Any]] = [vars(module).values() for module in modules]  # they follow later changes
        for owner in (*modules, *self._caches):
            for name, value in vars(owner).items():
                if isinstance(value, dict | list | set) and name not in _HOOKS:
                    self._views.append(value.values() if isinstance(value, dict) else value)
        self._before = self._values()

    def _values(self) -> list[Any]:
        of_caches = (value for cache in self._caches for name, value in vars(cache).items() if name != "_can_undo")
        return [*chain.from_iterable(self._views), *of_caches]

    def has_changed(self) -> bool:
        now = self._values()
        return len(now) != len(self._before) or not all(map(is_, now, self._before))


def with_current_weights(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """For a checkpoint, which may run `module` again after a `functional_call` has put its old weights back."""
    weights: dict[str, Tensor] = dict(module.named_parameters())

    def call(x: Tensor) -> Tensor:
        if all(map(is_, module.parameters(), weights.values())):
            return module(x)
        return functional_call(module, weights, x)

    return call
