"""Finds and reads the files of a checkpoint, in a folder or on the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
WEIGHT_ARGUMENTS = ("use_safetensors", "variant", "weights_only")


@dataclass(frozen=True)
class CheckpointFiles:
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
