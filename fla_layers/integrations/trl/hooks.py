"""How the trainers notice that TRL has changed."""

import inspect
from collections.abc import Mapping

import trl

from fla_layers.models.shared_prefix.errors import CannotSharePrefixes

TESTED_RELEASE = "1.21"


def moved(change: str) -> CannotSharePrefixes:
    return CannotSharePrefixes(
        f"cannot share prefixes with TRL {trl.__version__}: {change}, expected the hooks of TRL {TESTED_RELEASE}"
    )


def check_hooks(trainer: type, hooks: Mapping[str, str]) -> None:
    """`hooks` gives the parameters of each method, with spaces between them."""
    for name, expected in hooks.items():
        if not callable(method := getattr(trainer, name, None)):
            raise moved(f"{trainer.__name__} has no {name}")
        _, *found = inspect.signature(method).parameters
        if found != expected.split():
            raise moved(f"{trainer.__name__}.{name} takes {found} and not {expected.split()}")


def check_attributes(trainer: object, *names: str) -> None:
    for name in names:
        if not hasattr(trainer, name):
            raise moved(f"the trainer has no {name}")
