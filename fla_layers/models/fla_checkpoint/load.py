"""Reads a checkpoint by itself, so it does not matter which class is registered for fla's model type."""

import os
from dataclasses import fields
from typing import Any

from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.config import FLAConfig
from fla_layers.models.fla_checkpoint.files import HUB_ARGUMENTS, WEIGHT_ARGUMENTS, CheckpointFiles
from fla_layers.models.fla_checkpoint.options import MODEL_TYPE, check_options, generation_options, model_options
from fla_layers.models.fla_checkpoint.tensors import convert_tensors


def load_fla_checkpoint(path_or_hub_id: str | os.PathLike, **from_pretrained_kwargs: Any) -> FLAForCausalLM:
    """Opens a `GLAForCausalLM` that flash-linear-attention saved, as a model of ours with the same logits.

    Args:
        path_or_hub_id: A folder, or `owner/name` on the Hugging Face Hub.
        from_pretrained_kwargs: As for `from_pretrained`: `dtype`, `device_map`, `revision`, `token` and so on.
            A field of `FLAConfig`, such as `backend`, replaces the checkpoint's value.

    Raises:
        ValueError: Names an option that is not supported, or a tensor that is unknown, missing or of the wrong shape.
    """
    arguments = from_pretrained_kwargs
    files = CheckpointFiles(os.fspath(path_or_hub_id), _take(arguments, *HUB_ARGUMENTS))
    saved = files.read_json(CONFIG_NAME)
    check_options(saved)  # before gigabytes are downloaded
    tensors = files.read_tensors(**_take(arguments, *WEIGHT_ARGUMENTS))

    overrides = _take(arguments, *(field.name for field in fields(FLAConfig) if field.name != "dtype"))
    config = FLAConfig(**model_options(saved, tensors) | overrides)
    if arguments.get("generation_config") is None:
        arguments["generation_config"] = _generation_config(files, saved, overrides)
    loaded = FLAForCausalLM.from_pretrained(
        None, config=config, state_dict=convert_tensors(tensors, config), **arguments
    )
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
    model.name_or_path = model.config.name_or_path = files.source
    return loaded


def is_fla_checkpoint(path_or_hub_id: str | os.PathLike) -> bool:
    """Whether the config there has the model type of fla's GLA."""
    files = CheckpointFiles(os.fspath(path_or_hub_id), {})
    return files.read_json(CONFIG_NAME).get("model_type") == MODEL_TYPE


def _generation_config(files: CheckpointFiles, saved: dict[str, Any], overrides: dict[str, Any]) -> GenerationConfig:
    has_own_file = files.find(GENERATION_CONFIG_NAME) is not None
    options = files.read_json(GENERATION_CONFIG_NAME) if has_own_file else generation_options(saved)
    return GenerationConfig.from_dict(options, **overrides)


def _take(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in names if name in arguments}
