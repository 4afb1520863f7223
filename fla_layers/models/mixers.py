"""The table of layers that can mix tokens in the decoder."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fla_layers.layers import (
    CascadeAttention,
    CompressedSparseAttention,
    GatedLinearAttention,
    HeavilyCompressedAttention,
    MiniMaxSparseAttention,
    NeighborhoodAttention,
)

MixerEntry = str | dict[str, Any]

# The same in every block, so an entry cannot set them.
MODEL_WIDE = ("hidden_size", "backend")


class Mixer(NamedTuple):
    layer: type[nn.Module]
    layer_type: str  # what transformers calls this kind of layer
    config_fields: tuple[str, ...]  # the arguments that default to the FLAConfig field of the same name


def _options(layer: Callable[..., nn.Module]) -> dict[str, Any]:
    parameters = inspect.signature(layer).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name not in MODEL_WIDE}


MIXERS = {
    "gla": Mixer(GatedLinearAttention, "linear_attention", tuple(_options(GatedLinearAttention))),
    "cascade": Mixer(CascadeAttention, "full_attention", ("num_heads", "num_kv_heads")),
    "neighborhood": Mixer(NeighborhoodAttention, "sliding_attention", ("num_heads", "num_kv_heads")),
    "heavily_compressed": Mixer(HeavilyCompressedAttention, "heavily_compressed_attention", ("num_heads", "norm_eps")),
    "compressed_sparse": Mixer(CompressedSparseAttention, "compressed_sparse_attention", ("num_heads", "norm_eps")),
    # The releases of transformers share no name for this kind. It keeps every token, and may attend to any.
    "minimax_sparse": Mixer(MiniMaxSparseAttention, "full_attention", ("num_heads", "num_kv_heads", "norm_eps")),
}
_ACROSS_RANKS = [
    name for name, mixer in MIXERS.items() if "process_group" in inspect.signature(mixer.layer.forward).parameters
]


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


def looks_ahead(entry: MixerEntry) -> bool:
    return parse_entry(entry)[1].get("mode", "causal") != "causal"


def check_runs_across_ranks(entries: list[MixerEntry]) -> None:
    for name, _ in map(parse_entry, entries):
        if name not in _ACROSS_RANKS:
            raise ValueError(f"context parallelism came with the mixer {name!r}, expected only {_ACROSS_RANKS}")


def with_defaults(entry: MixerEntry) -> MixerEntry:
    name, arguments = parse_entry(entry)
    return {"type": name, **arguments} if arguments else name


def build_mixer(entry: MixerEntry, config: object) -> nn.Module:
    name, arguments = parse_entry(entry)
    mixer = MIXERS[name]
    inherited = {field: getattr(config, field) for field in (*MODEL_WIDE, *mixer.config_fields)}
    return mixer.layer(**inherited | arguments)
