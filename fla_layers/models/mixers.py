"""The table of layers that can mix tokens in the decoder."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fla_layers.layers import CascadeAttention, GatedLinearAttention

MixerEntry = str | dict[str, Any]

# The same in every block, so an entry cannot set them.
MODEL_WIDE = ("hidden_size", "backend")


class Mixer(NamedTuple):
    layer: Callable[..., nn.Module]
    layer_type: str  # what transformers calls this kind of layer
    config_fields: tuple[str, ...]  # the arguments that default to the FLAConfig field of the same name


def _options(layer: Callable[..., nn.Module]) -> dict[str, Any]:
    parameters = inspect.signature(layer).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name not in MODEL_WIDE}


MIXERS = {
    "gla": Mixer(GatedLinearAttention, "linear_attention", tuple(_options(GatedLinearAttention))),
    "cascade": Mixer(CascadeAttention, "full_attention", ("num_heads", "num_kv_heads")),
}


def parse_entry(entry: MixerEntry) -> tuple[str, dict[str, Any]]:
    """The mixer's name, and the arguments that do not come from the config: the entry's, or else the layer's."""
    if not isinstance(entry, str | dict):
        raise TypeError(f"mixers holds {entry!r}, expected a name or a dict with the name under 'type'")
    given = {"type": entry} if isinstance(entry, str) else dict(entry)
    name = given.pop("type", None)
    if not isinstance(name, str) or name not in MIXERS:
        raise ValueError(f"mixers holds the unknown type {name!r}, expected one of {list(MIXERS)}")
    options = _options(MIXERS[name].layer)
    if unknown := sorted(given.keys() - options.keys()):
        raise ValueError(f"mixers gives {name!r} the unknown options {unknown}, expected any of {list(options)}")
    defaults = {option: value for option, value in options.items() if option not in MIXERS[name].config_fields}
    return name, defaults | given


def layer_type(entry: MixerEntry) -> str:
    name, arguments = parse_entry(entry)
    kind = MIXERS[name].layer_type
    return "sliding_attention" if kind == "full_attention" and arguments.get("window") is not None else kind


def with_defaults(entry: MixerEntry) -> MixerEntry:
    name, arguments = parse_entry(entry)
    return {"type": name, **arguments} if arguments else name


def build_mixer(entry: MixerEntry, config: object) -> nn.Module:
    name, arguments = parse_entry(entry)
    mixer = MIXERS[name]
    inherited = {field: getattr(config, field) for field in (*MODEL_WIDE, *mixer.config_fields)}
    return mixer.layer(**inherited | arguments)
