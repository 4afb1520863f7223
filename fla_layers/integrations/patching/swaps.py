"""Replaces a method on one instance, in a way that survives deepcopy and pickle and can be undone."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any
from uuid import uuid4

from torch import nn
from torch.compiler import is_compiling
from transformers import PreTrainedModel

SWAPS = "_fla_layers_swaps"
# accelerate's hooks take the place of `forward`, and call what they found there under this name.
HOOKED_FORWARD = "_old_forward"
HUB_KERNEL = "_kernel_repo"  # on a module whose forward comes from the Hub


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
        self.parameters = tuple(_named_signature(type(module), name).parameters)[1:]
        self.previous: Callable[..., Any] | None = None
        self._replaced: Any = None
        self._defined_at = _place_of(getattr(type(module), name))
        self.is_installed, self.key = False, uuid4().int  # copies share the key

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is None:
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        return self.previous(*args, **kwargs)

    def by_name(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**{self.parameters[index]: value for index, value in enumerate(args)}, **kwargs}

    def install(self) -> None:
        attributes, slot = vars(self.module), _slot(self.module, self.name)
        self._replaced, self.previous = attributes.get(slot), foreign_method(self.module, self.name)
        method: Any = (_ModelMethod if isinstance(self.module, PreTrainedModel) else partial)(_call, self)
        method.__signature__, method.static_step = self._signature(), self.previous is None
        attributes[slot], self.is_installed = method, True
        attributes[SWAPS] = [*attributes.get(SWAPS, ()), self]
        if slot == HOOKED_FORWARD:
            self._show_on_hook(method)

    def remove(self) -> None:
        """Where someone has wrapped the method since, it stays inside their wrapper and only calls the original."""
        attributes, self.is_installed = vars(self.module), False
        if others := [swap for swap in attributes.pop(SWAPS, ()) if swap is not self]:
            attributes[SWAPS] = others
        for slot in (self.name, HOOKED_FORWARD):
            if getattr(_swap_of(attributes.get(slot)), "key", None) != self.key:
                continue
            if self._replaced is None and slot == self.name:
                del attributes[slot]
            else:
                attributes[slot] = self._replaced or getattr(type(self.module), self.name).__get__(self.module)
            if slot == HOOKED_FORWARD:
                self._show_on_hook(attributes[slot])

    def is_stale(self) -> bool:
        """Whether the class's method is another than the one that ours was compared with."""
        return not is_compiling() and _place_of(getattr(type(self.module), self.name)) != self._defined_at

    def is_lost(self) -> bool:
        """Whether the class's method or a kernel from the Hub has taken its place. A wrapper may still call it."""
        attributes = vars(self.module)
        method = attributes.get(_slot(self.module, self.name))
        is_reset = isinstance(method, MethodType) and method.__func__ is getattr(type(self.module), self.name)
        return method is None or is_reset or HUB_KERNEL in attributes

    def _show_on_hook(self, method: Callable[..., Any]) -> None:
        if isinstance(hook := vars(self.module)["forward"], partial):
            vars(hook)["__signature__"] = inspect.signature(method)

    def _signature(self) -> inspect.Signature:
        """Without annotations, of which not all can be pickled."""
        _, *parameters = _named_signature(type(self.module), self.name).parameters.values()
        added = (name for name in self._keywords if name not in self.parameters)
        parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in added]
        return inspect.Signature([x.replace(annotation=x.empty) for x in sorted(parameters, key=lambda x: x.kind)])


def _named_signature(kind: type, name: str) -> inspect.Signature:
    """A subclass that takes `*args` hands them on to its base."""
    signatures = [inspect.signature(vars(base)[name]) for base in kind.__mro__ if name in vars(base)]
    named = (x for x in signatures if all(y.kind is not y.VAR_POSITIONAL for y in x.parameters.values()))
    return next(named, signatures[0])


def _place_of(function: Any) -> tuple[str, int] | None:
    """Unlike the function itself, this survives pickling and `functools.wraps`."""
    code = getattr(function, "__code__", None)
    return code and (code.co_name, code.co_firstlineno)


class _ModelMethod(partial):
    """accelerate takes a model's method apart to wrap it. Kept whole, it would tie the model's copies to this one."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # the compiler cannot follow that of `partial`
        return _call(self.args[0], *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        function: Any = partial(_call_on, self.args[0])
        model = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        function.__signature__ = inspect.Signature([model, *vars(self)["__signature__"].parameters.values()])
        return function

    __wrapped__ = __func__


def _call_on(swap: Swap, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module` is that of `swap` or a copy of it, which may have been unpatched since."""
    for own in (swap,) if module is swap.module else vars(module).get(SWAPS, ()):
        if own.key == swap.key:
            return _call(own, *args, **kwargs)
    previous = swap.previous or getattr(type(module), swap.name).__get__(module)
    return previous.__func__(module, *args, **kwargs) if hasattr(previous, "__func__") else previous(*args, **kwargs)


def _call(swap: Swap, /, *args: Any, **kwargs: Any) -> Any:
    return swap.function(swap, *args, **kwargs) if swap.is_installed else swap.original(*args, **kwargs)


def _swap_of(method: Any) -> Swap | None:
    method = method.__func__ if isinstance(method, MethodType) else method
    return method.args[0] if isinstance(method, partial) and method.func in (_call, _call_on) else None


def _slot(module: nn.Module, name: str) -> str:
    return HOOKED_FORWARD if name == "forward" and HOOKED_FORWARD in vars(module) else name


def foreign_method(module: nn.Module, name: str = "forward") -> Callable[..., Any] | None:
    """What others have put in the place of the class's method, on this instance."""
    method = vars(module).get(_slot(module, name))
    if (swap := _swap_of(method)) is not None:
        return swap.previous
    return None if getattr(method, "__func__", None) is getattr(type(module), name) else method


def is_patched(module: nn.Module) -> bool:
    return any(swap.name == "forward" and not swap.is_lost() for swap in vars(module).get(SWAPS, ()))


def remove_swaps(module: nn.Module) -> None:
    for swap in reversed(vars(module).pop(SWAPS, ())):
        swap.remove()
    vars(module).pop("_ran_plain", None)  # noted by the fused ops
