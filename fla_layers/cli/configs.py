"""Build an untrained model from a preset or from a config file: ours, fla's or transformers'."""

import json
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.data.tokenizing import start_token
from fla_layers.cli.flags import config_file, holds_tokenizer
from fla_layers.cli.loading import id_count, keep_attention_cap, load_own_tokenizer, load_tokenizer, naming_faults
from fla_layers.cli.presets import Preset
from fla_layers.models import FLAConfig, FLAForCausalLM
from fla_layers.models.fla_checkpoint import from_fla_config

MAX_CONFIG_BYTES = 10_000_000


def build_preset(preset: Preset, tokenizer: str | None = None) -> tuple[FLAForCausalLM, PreTrainedTokenizerBase]:
    """`tokenizer` is a folder or Hub id. None means the byte tokenizer."""
    loaded = byte_tokenizer() if tokenizer is None else load_tokenizer(tokenizer)
    return _build(_our_config(preset.config), loaded), loaded


def build_from_config(source: str, tokenizer: str | None = None) -> tuple[Any, PreTrainedTokenizerBase]:
    """`source` is a config file or its folder. Without `tokenizer`, it is that folder's own, or else bytes."""
    file = config_file(Path(source))
    if (size := file.stat().st_size) > MAX_CONFIG_BYTES:
        raise CommandError(f"{file} holds {size:,} bytes; the limit for a config is {MAX_CONFIG_BYTES:,}")
    with naming_faults(str(file), "the config "):
        config = _config_of(json.loads(file.read_bytes(), object_pairs_hook=_json_object))
    if tokenizer is not None:
        loaded = load_tokenizer(tokenizer)
    else:
        loaded = load_own_tokenizer(source, config) if holds_tokenizer(Path(source)) else byte_tokenizer()
    with naming_faults(str(file), "the config "):
        if 1 < (vocab_size := config.get_text_config().vocab_size) < (ids := id_count(loaded)):
            report(f"The vocabulary grows from {vocab_size:,} to the tokenizer's {ids:,} ids")
        model = _build(config, loaded)
    report(f"{source} holds no weights, so the model starts from random ones")
    return model, loaded


def _json_object(pairs: list[tuple[str, Any]]) -> Any:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"it sets {max(names, key=names.count)} twice")
    return float(pairs[0][1]) if names == ["__float__"] else dict(pairs)  # how transformers writes infinity


def _config_of(options: Any) -> PreTrainedConfig:
    if not isinstance(options, dict) or not options:
        raise ValueError(f"it holds {options!r:.40}, expected a JSON object of options")
    if (config := from_fla_config(options)) is not None:
        return config
    # With a version, it would pass for a saved config, in which a misspelt option is only warned of.
    options.pop("transformers_version", None)
    kind = options.pop("model_type", FLAConfig.model_type)
    if kind == FLAConfig.model_type:
        return _our_config(options)
    if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"its model_type is {kind!r}, expected {FLAConfig.model_type!r}, a causal model of transformers,"
            " or fla's 'gla', 'gated_deltanet', 'kda', 'mamba2' or 'transformer'"
        )
    config = AutoConfig.for_model(kind, **options)
    _check_spelling(config, options)
    return config


def _check_spelling(config: PreTrainedConfig, options: dict[str, Any]) -> None:
    """transformers keeps any name as an attribute. Some undeclared ones are read, or come from old releases."""
    declared = {*(field.name for field in fields(config)), *(getattr(config, "rope_parameters", None) or ())}
    for name in sorted(options.keys() & vars(config).keys() - declared):
        if meant := get_close_matches(name, declared - options.keys(), 1, 0.9):
            raise ValueError(f"{config.model_type} has no option {name}; did you mean {meant[0]}?")
        report(f"{config.model_type} declares no option {name}, so it may have no effect")


def _our_config(options: dict[str, Any]) -> FLAConfig:
    """Without a `vocab_size`, it will be the tokenizer's."""
    return FLAConfig(**dict[str, Any](vocab_size=1) | options)


def _build(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
    text = config.get_text_config()
    text.vocab_size = max(id_count(tokenizer), text.vocab_size)
    text.bos_token_id, text.eos_token_id = start_token(tokenizer), tokenizer.eos_token_id
    text.pad_token_id = tokenizer.pad_token_id
    # transformers' models hold the padding token's embedding at zero, so it must not be one that they read.
    if not isinstance(config, FLAConfig) and text.pad_token_id in (text.bos_token_id, text.eos_token_id):
        text.pad_token_id = None
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    keep_attention_cap(model)
    return model
