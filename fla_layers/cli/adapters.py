"""LoRA adapters, through PEFT: add one to a model, save it, and open it again."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME, cached_file

from fla_layers.cli.data.formats import require
from fla_layers.cli.output_folder import ADAPTER_CONFIG_NAME

# PEFT refuses an adapter on their out_proj, which transformers' fused kernels would bypass.
MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class Base(NamedTuple):
    """The model that an adapter belongs to."""

    source: str
    revision: str | None


def base_of(source: str) -> Base | None:
    """None unless the folder or Hub id holds an adapter and no model."""
    if cached_file(source, CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
        return None
    if not (file := cached_file(source, ADAPTER_CONFIG_NAME, _raise_exceptions_for_missing_entries=False)):
        return None
    saved = json.loads(Path(file).read_bytes())
    base = saved.get("base_model_name_or_path")
    if not base or (os.path.isabs(base) and not os.path.isdir(base)):
        raise ValueError(f"its base model {base} is gone; correct base_model_name_or_path in {ADAPTER_CONFIG_NAME}")
    return Base(base, saved.get("revision"))


def add_adapter(model: Any, rank: int, source: str) -> Any:
    """On every linear layer but the head. `source` is where `model` came from."""
    require("peft", "--lora", "lora")
    from peft import LoraConfig, get_peft_model

    refused = ("out_proj",) if model.config.model_type in MAMBA_TYPES else ()
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not name.endswith(refused)
    }
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        task_type="CAUSAL_LM",
    )
    # The adapter must find the same weights from another folder, and after the Hub's repository has changed.
    is_local = os.path.exists(source)
    model.name_or_path = os.path.abspath(source) if is_local else source
    revision = None if is_local else Path(cached_file(source, CONFIG_NAME) or "").parent.name
    return get_peft_model(model, config, revision=revision)


def open_adapter(base: Any, source: str, trainable: bool = False) -> Any:
    require("peft", f"the adapter {source}", "lora")
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    model = PeftModel.from_pretrained(base, source, is_trainable=trainable, torch_device="cpu")
    # PEFT would warn, and leave them as they start.
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    if missing := sorted(expected.keys() - load_peft_weights(source, "cpu").keys()):
        raise ValueError(f"its weights lack {missing[0]} ({len(missing)} missing in all)")
    return model


def save_adapter(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    model.generation_config.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # a blank form, which would take the place of the user's own
