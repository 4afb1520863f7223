"""Imports one module as soon as the program has imported another."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_alongside(follower: str, trigger: str) -> None:
    """Imports `follower` now if `trigger` is loaded, and otherwise right after `trigger` loads."""
    if sys.modules.get(trigger) is None:
        sys.meta_path.insert(0, _Finder(follower, trigger))
    else:
        _import_or_warn(follower, trigger)


def _import_or_warn(follower: str, trigger: str) -> None:
    try:
        import_module(follower)
    except ImportError as error:
        # The program may need only `trigger`. Using `follower` later raises the error again.
        warnings.warn(f"{follower} does not load with the installed {trigger}: {error}", stacklevel=2)


class _Finder:
    """Lets the other finders locate `trigger`, and wraps the loader that they choose."""

    def __init__(self, follower: str, trigger: str) -> None:
        self.follower, self.trigger = follower, trigger

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.trigger:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec, finder: _Finder) -> None:
        self._loader: Any = spec.loader
        self._spec, self._finder = spec, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        # Not in find_spec, which libraries also call only to see whether a package is installed.
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
        _import_or_warn(self._finder.follower, self._finder.trigger)
