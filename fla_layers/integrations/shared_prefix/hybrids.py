"""Gives the recurrent layers of a hybrid that is not patched the forward of `patch`, for as long as a call needs it."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fla_layers.integrations.patching import mixers
from fla_layers.integrations.patching.comparisons import compare_mixer
from fla_layers.integrations.patching.families import FAMILIES, is_hybrid
from fla_layers.integrations.patching.recognition import is_mixer, modeling_module
from fla_layers.integrations.patching.swaps import HUB_KERNEL, Swap, foreign_method, is_patched
from fla_layers.integrations.patching.twins import likeness
from fla_layers.integrations.shared_prefix.refusals import all_modules
from fla_layers.models.shared_prefix.errors import refusal

_swapping = RLock()  # the garbage collector may end one call's use in the middle of another's start
_users: dict[Swap, int] = {}
_compared: WeakKeyDictionary[nn.Module, set[Hashable]] = WeakKeyDictionary()


def recurrent_layers(model: Any) -> list[nn.Module]:
    """Empty unless `patch` knows the model's recurrence."""
    if not is_hybrid(model) or not modeling_module(decoder := model.get_decoder()):
        return []
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise refusal(model, f"its tp_size is {model.tp_size}, expected no tensor parallelism in a hybrid")
    return list(filter(is_mixer, all_modules(decoder)))


@contextmanager
def taking_trees(model: Any, layers: list[nn.Module]) -> Iterator[None]:
    """Within this, `layers` follow the `cascade=` argument. Calls without one run as before. Uses may overlap."""
    with _swapping:
        in_use = {swap.module: swap for swap in list(_users) if swap.is_installed}
        swaps = [
            in_use.get(layer) or _checked_swap(model, layer)
            for layer in layers
            if layer in in_use or not is_patched(layer)
        ]
        for swap in swaps:
            _users[swap] = _users.get(swap, 0) + 1
            if not swap.is_installed:
                swap.install()
    try:
        yield
    finally:
        with _swapping:
            for swap in swaps:
                _users[swap] -= 1
                if not _users[swap]:
                    del _users[swap]
                    swap.remove()


@contextmanager
def keeping_their_forward(layers: list[nn.Module]) -> Iterator[None]:
    """Run again by a checkpoint after `unpatch`, a layer would take the tree for one sequence."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(_check_takes_trees, with_kwargs=True))
        yield


def _check_takes_trees(layer: nn.Module, args: tuple, inputs: dict[str, Any]) -> None:
    if inputs.get("cascade") is not None and not is_patched(layer):
        raise RuntimeError(
            f"{type(layer).__name__} was unpatched after shared_prefix_logprobs, expected its backward pass first"
        )


def _forward(swap: Swap, /, *args: Any, **kwargs: Any) -> Any:
    return swap.original(*args, **kwargs) if kwargs.get("cascade") is None else mixers.forward(swap, *args, **kwargs)


def _checked_swap(model: Any, layer: nn.Module) -> Swap:
    recurrence = FAMILIES[model.config.model_type].recurrence
    swap, compared = Swap(layer, _forward, recurrence), _compared.setdefault(model, set())
    if foreign_method(layer) is not None and HUB_KERNEL not in vars(layer):
        reason: str | None = "its forward has been replaced"
    elif not (reason := mixers.obstacle_in(swap)) and (key := (type(layer).forward, likeness(layer))) not in compared:
        reason = compare_mixer(Swap(layer, mixers.forward, recurrence))
        compared.update(() if reason else [key])
    if reason:
        raise refusal(model, f"its {type(layer).__name__} cannot run on this package's recurrence: {reason}")
    return swap
