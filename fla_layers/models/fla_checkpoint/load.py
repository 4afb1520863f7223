"""Reads a checkpoint by itself, so it does not matter which class is registered for fla's model type."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.config import FLAConfig
from fla_layers.models.fla_checkpoint.options import check_options, family_of, generation_options, model_options
from fla_layers.models.fla_checkpoint.tensors import convert_tensors

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
WEIGHT_ARGUMENTS = ("use_safetensors", "variant", "weights_only")


@dataclass(frozen=True)
class CheckpointFiles:
    """The files of a checkpoint, in a folder or on the Hub."""

    source: str
    hub_arguments: dict[str, Any]

    def find(self, name: str) -> str | None:
        """The path of a file, downloaded if need be, or None if the checkpoint has none of that name."""
        return cached_file(self.source, name, _raise_exceptions_for_missing_entries=False, **self.hub_arguments)

    def require(self, name: str) -> str:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.source} has no {name}")
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(Path(self.require(name)).read_bytes())
        except ValueError as error:
            raise ValueError(f"{name} of {self.source} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{name} of {self.source} holds a {type(content).__name__}, expected a JSON object")
        return content

    def read_tensors(
        self, use_safetensors: bool | None = None, variant: str | None = None, weights_only: bool = True
    ) -> dict[str, Tensor]:
        """The tensors are mapped from their files, not copied into memory."""
        tensors: dict[str, Tensor] = {}
        for name in self._weight_files(use_safetensors, variant):
            path = self.require(name)
            try:
                shard = load_state_dict(path, weights_only=weights_only)
            except Exception as error:  # safetensors and pickle share no narrower type, and do not name the file
                raise ValueError(f"{name} of {self.source} cannot be read: {error}") from error
            if repeated := sorted(shard.keys() & tensors.keys()):
                raise ValueError(f"{name} holds {repeated[0]}, which an earlier shard holds too")
            tensors |= shard
        return tensors

    def _weight_files(self, use_safetensors: bool | None, variant: str | None) -> list[str]:
        formats = {None: [SAFE_WEIGHTS_NAME, WEIGHTS_NAME], True: [SAFE_WEIGHTS_NAME], False: [WEIGHTS_NAME]}
        infix = "" if variant is None else f".{variant}"
        tried = []
        for name in map(Path, formats[use_safetensors]):
            whole, index = f"{name.stem}{infix}{name.suffix}", f"{name}.index{infix}.json"
            if self.find(whole):
                return [whole]
            if self.find(index):
                return sorted(set(self.read_json(index).get("weight_map", {}).values()))
            tried += [whole, index]
        raise FileNotFoundError(f"{self.source} has no weights, expected one of {tried}")


def load_fla_checkpoint(path_or_hub_id: str | os.PathLike, **from_pretrained_kwargs: Any) -> FLAForCausalLM:
    """Opens a GLA, gated DeltaNet, KDA or transformer model of flash-linear-attention as ours, with the same logits.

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
    """Whether the config there has the type of one of fla's models that open here."""
    files = CheckpointFiles(os.fspath(path_or_hub_id), {})
    return family_of(files.read_json(CONFIG_NAME)) is not None


def _generation_config(files: CheckpointFiles, saved: dict[str, Any], overrides: dict[str, Any]) -> GenerationConfig:
    has_own_file = files.find(GENERATION_CONFIG_NAME) is not None
    options = files.read_json(GENERATION_CONFIG_NAME) if has_own_file else generation_options(saved)
    return GenerationConfig.from_dict(options, **overrides)


def _take(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in names if name in arguments}
