"""Notices when modules change between two moments at which they must be the same."""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)


class ModuleState:
    """The modules' attributes, weights and buffers by identity, and the items of their lists, sets and dicts."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._views: list[Iterable[Any]] = []  # they follow later changes
        for module in modules:
            self._views.append(vars(module).values())
            for name, value in vars(module).items():
                if isinstance(value, dict | list | set) and name not in _HOOKS:
                    self._views.append(value.values() if isinstance(value, dict) else value)
        self._before = list(chain.from_iterable(self._views))

    def has_changed(self) -> bool:
        now = list(chain.from_iterable(self._views))
        return len(now) != len(self._before) or not all(map(is_, now, self._before))


def with_current_weights(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """For a checkpoint, which may run `module` again after a `functional_call` has put its old weights back."""
    weights: dict[str, Tensor] = dict(module.named_parameters())

    def call(x: Tensor) -> Tensor:
        if all(map(is_, module.parameters(), weights.values())):
            return module(x)
        return functional_call(module, weights, x)

    return call
