"""Replaces a method on one instance, in a way that survives deepcopy and pickle and can be undone."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

SWAPS = "_fla_layers_swaps"
# accelerate's hooks take the place of `forward`, and call what they found there under this name.
HOOKED_FORWARD = "_old_forward"


class Swap:
    """Once installed, `module.<name>(...)` calls `function(self, ...)`, which may read `settings`."""

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        settings: Any = None,
        name: str = "forward",
        keywords: Sequence[str] = (),
    ) -> None:
        """`keywords` join the method's signature, which Trainer and `generate` read."""
        self.module: Any = module
        self.function, self.settings, self.name, self._keywords = function, settings, name, keywords
        self.parameters = tuple(inspect.signature(getattr(type(module), name)).parameters)[1:]
        self.previous: Callable[..., Any] | None = None
        self.is_installed = False

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is None:
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        return self.previous(*args, **kwargs)

    def by_name(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**{self.parameters[index]: value for index, value in enumerate(args)}, **kwargs}

    def install(self) -> None:
        attributes, slot = vars(self.module), _slot(self.module, self.name)
        self._replaced, self.previous = attributes.get(slot), foreign_method(self.module, self.name)
        method: Any = partial(_call, self)
        method.__signature__, method.static_step = self._signature(), self.previous is None
        attributes[slot], self.is_installed = method, True
        attributes[SWAPS] = [*attributes.get(SWAPS, ()), self]

    def remove(self) -> None:
        """Where someone has wrapped the method since, it stays inside their wrapper and only calls the original."""
        attributes, self.is_installed = vars(self.module), False
        for slot in (self.name, HOOKED_FORWARD):
            if _swap_of(attributes.get(slot)) is not self:
                continue
            if self._replaced is None and slot == self.name:
                del attributes[slot]
            else:
                attributes[slot] = self._replaced or getattr(type(self.module), self.name).__get__(self.module)

    def _signature(self) -> inspect.Signature:
        """Without annotations, of which not all can be pickled."""
        _, *parameters = inspect.signature(getattr(type(self.module), self.name)).parameters.values()
        added = (name for name in self._keywords if name not in self.parameters)
        parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in added]
        return inspect.Signature([x.replace(annotation=x.empty) for x in sorted(parameters, key=lambda x: x.kind)])


def _call(swap: Swap, /, *args: Any, **kwargs: Any) -> Any:
    return swap.function(swap, *args, **kwargs) if swap.is_installed else swap.original(*args, **kwargs)


def _swap_of(method: Any) -> Swap | None:
    return method.args[0] if isinstance(method, partial) and method.func is _call else None


def _slot(module: nn.Module, name: str) -> str:
    return HOOKED_FORWARD if name == "forward" and HOOKED_FORWARD in vars(module) else name


def foreign_method(module: nn.Module, name: str = "forward") -> Callable[..., Any] | None:
    """What others have put in the place of the class's method, on this instance."""
    method = vars(module).get(_slot(module, name))
    if (swap := _swap_of(method)) is not None:
        return swap.previous
    return None if getattr(method, "__func__", None) is getattr(type(module), name) else method


def remove_swaps(module: nn.Module) -> None:
    for swap in reversed(vars(module).pop(SWAPS, ())):
        swap.remove()
