"""The names under which a config can ask for mixers, and the options that each takes."""

import inspect
import json
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fla_layers.layers.cascade_attention import CascadeAttention
from fla_layers.layers.gated_delta_net import GatedDeltaNet
from fla_layers.layers.gated_linear_attention import GatedLinearAttention
from fla_layers.layers.kimi_delta_attention import KimiDeltaAttention
from fla_layers.layers.mamba2 import Mamba2
from fla_layers.layers.mixer import Mixer
from fla_layers.layers.sparse.compressed_sparse import CompressedSparseAttention
from fla_layers.layers.sparse.heavily_compressed import HeavilyCompressedAttention
from fla_layers.layers.sparse.minimax import MiniMaxSparseAttention
from fla_layers.layers.sparse.neighborhood import NeighborhoodAttention

MixerEntry = str | dict[str, Any]

_MODEL_WIDE = ("hidden_size", "backend")  # the same in every block, so an entry cannot set them
_REQUIRED = inspect.Parameter.empty


class Registration(NamedTuple):
    layer: type[Mixer]
    defaults: dict[str, Any]  # of every argument, as a saved config would hold them if it can
    from_config: tuple[str, ...]
    module: str  # to import, so that it is registered


MIXERS: dict[str, Registration] = {}


def register_mixer(name: str, cls: type[Mixer]) -> None:
    """Lets `FLAConfig(mixers=[name])` and `{"type": name, **options}` build `cls`, and saved models load it.

    Args:
        name: Not yet taken, except by an earlier definition of the same class, as when a notebook's cell runs again.
        cls: A `Mixer` that takes `hidden_size`. Its options are the arguments of its `__init__` and, through
            `**kwargs`, those of its bases. Their values must fit JSON.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name is {name!r}, expected a string that is not empty")
    if not (isinstance(cls, type) and issubclass(cls, Mixer)):
        raise TypeError(f"cls is {cls!r}, expected a subclass of fla_layers.Mixer")
    module, known = _importable_name(sys._getframe(1).f_globals), MIXERS.get(name)
    if known is not None and known.layer is cls:
        return
    if known is not None and (known.layer.__qualname__, known.module) != (cls.__qualname__, module):
        raise ValueError(f"name is {name!r}, expected a free one: {known.module} registered {known.layer.__name__}")
    defaults, changed = _arguments(cls)
    if "hidden_size" not in defaults or "type" in defaults:
        raise TypeError(f"{cls.__name__} takes {list(defaults)}, expected hidden_size among them, and not type")
    # A subclass that changes a default wants it, not the config's default. Sizes still follow the config.
    inherited = [option for option in cls.config_options if option not in changed or option in Mixer.config_options]
    from_config = tuple(option for option in (*_MODEL_WIDE, *inherited) if option in defaults)
    MIXERS[name] = Registration(cls, defaults, from_config, module)


def _importable_name(namespace: dict[str, Any]) -> str:
    name = namespace.get("__name__", "__main__")
    if name != "__main__" or "__file__" not in namespace:
        return name
    return Path(namespace["__file__"]).stem if namespace.get("__spec__") is None else namespace["__spec__"].name


def _arguments(cls: type) -> tuple[dict[str, Any], set[str]]:
    """The defaults of all arguments that reach a constructor, and the names of those that differ from a base's."""
    defaults: dict[str, Any] = {}
    changed = set()
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                default = _as_saved(parameter.default) if _fits_json(parameter.default) else parameter.default
                if not _is_default(defaults.setdefault(parameter.name, default), default):
                    changed.add(parameter.name)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return defaults, changed


def _fits_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _fits_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_fits_json, value))
    return value is None or isinstance(value, str | int | float)


def _as_saved(value: Any) -> Any:
    """A new model gets what a loaded one will: lists for tuples."""
    return json.loads(json.dumps(value))


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and _fits_json(value) and value == default)


def parse_entry(entry: MixerEntry, modules: Mapping[str, str] | None = None) -> tuple[str, dict[str, Any]]:
    """The mixer's name, and the options that do not come from the config: the entry's, or else the layer's.

    `modules` is what a saved config says about where its mixers were registered.
    """
    if not isinstance(entry, str | dict):
        raise TypeError(f"mixers holds {entry!r}, expected a name or a dict with the name under 'type'")
    given = {"type": entry} if isinstance(entry, str) else dict(entry)
    name = given.pop("type", None)
    if not isinstance(name, str) or name not in MIXERS:
        module = modules.get(str(name), "__main__") if isinstance(modules, Mapping) else "__main__"
        advice = f"import {module}, which registers it (for a command, pass --import {module})"
        if module == "__main__":
            advice = f"call register_mixer({name!r}, cls) first (for a command, in a module that --import names)"
        raise ValueError(f"mixers holds the unknown type {name!r}, expected one of {list(MIXERS)}: {advice}")
    _, defaults, from_config, _ = MIXERS[name]
    options = [option for option in defaults if option not in _MODEL_WIDE]
    if unknown := sorted(given.keys() - options):
        raise ValueError(f"mixers gives {name!r} the unknown options {unknown}, expected any of {options}")
    for option, value in given.items():
        if not _fits_json(value):
            raise TypeError(f"{option} of the mixer {name!r} is {value!r}, expected a value that JSON can hold")
    own = {option: defaults[option] for option in options if option not in from_config}
    if missing := [option for option, value in own.items() if value is _REQUIRED and option not in given]:
        raise ValueError(f"mixers gives {name!r} no {', '.join(missing)}, expected a value: it has no default")
    return name, _as_saved({option: value for option, value in own.items() if _fits_json(value)} | given)


def with_defaults(entry: MixerEntry, modules: Mapping[str, str] | None = None) -> MixerEntry:
    name, options = parse_entry(entry, modules)
    return {"type": name, **options} if options else name


def layer_type(entry: MixerEntry) -> str:
    name, options = parse_entry(entry)
    kind = MIXERS[name].layer.layer_type
    return "sliding_attention" if kind == "full_attention" and options.get("window") is not None else kind


def registering_modules(entries: Iterable[MixerEntry]) -> dict[str, str]:
    """Of the mixers that do not come with the package."""
    return {name: MIXERS[name].module for name, _ in map(parse_entry, entries) if MIXERS[name].module != __name__}


def build_mixer(entry: MixerEntry, config: Any) -> Mixer:
    name, options = parse_entry(entry)
    cls, defaults, from_config, _ = MIXERS[name]
    arguments = {field: getattr(config, field) for field in from_config} | options
    # Left out, a default cannot collide with a value that a subclass hands to its base.
    arguments = {
        option: value
        for option, value in arguments.items()
        if option == "hidden_size" or not _is_default(value, defaults[option])
    }
    if is_shipped(cls.__init__) and is_shipped(cls.reset_parameters):
        mixer = cls(**arguments)
    else:  # other code may set values in `__init__` alone, which only another instance can give back
        build = partial(_construct, cls, arguments, initializer_range=config.initializer_range)
        mixer = build(build_again=partial(build, _is_new=True))
    vars(mixer).update(backend=config.backend, initializer_range=config.initializer_range, registered_as=name)
    for part in mixer.modules():
        if isinstance(part, Mixer) and part.backend == "auto":
            part.backend = config.backend
    return mixer


def _construct(cls: type[Mixer], arguments: dict[str, Any], **attributes: Any) -> Mixer:
    """`cls(**arguments)`, which has the attributes before its `__init__` runs."""
    mixer = cls.__new__(cls)
    vars(mixer).update(attributes)
    cls.__init__(mixer, **arguments)
    return mixer


def is_shipped(code: Any) -> bool:
    """Whether a class or function comes with this package."""
    return code.__module__.startswith("fla_layers.")


register_mixer("gla", GatedLinearAttention)
register_mixer("gated_delta", GatedDeltaNet)
register_mixer("kda", KimiDeltaAttention)
register_mixer("mamba2", Mamba2)
register_mixer("cascade", CascadeAttention)
register_mixer("neighborhood", NeighborhoodAttention)
register_mixer("heavily_compressed", HeavilyCompressedAttention)
register_mixer("compressed_sparse", CompressedSparseAttention)
register_mixer("minimax_sparse", MiniMaxSparseAttention)
