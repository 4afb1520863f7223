"""LoRA adapters, through PEFT: add one to a model, save it, and open it again."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME, cached_file

from fla_layers.cli.checksums import first_difference, folder_checksums
from fla_layers.cli.data.formats import require
from fla_layers.cli.output_folder import ADAPTER_CONFIG_NAME, LOG_NAME, WEIGHT_FILES, read_log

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


def weight_checksums(files: dict[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in files.items() if any(map(Path(name).match, WEIGHT_FILES))}


def check_same_base(source: str, base: Base) -> None:
    """On other weights than it was trained with, an adapter would give nonsense without an error."""
    then = read_log(Path(source) / LOG_NAME).get("base_checksums") if os.path.isdir(base.source) else None
    if then and (change := first_difference(folder_checksums(Path(base.source), WEIGHT_FILES), then)):
        raise ValueError(f"its base model {base.source} is not the one that it was trained on ({change})")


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
    # A subclass with its own forward may be a router, or several layers in one. Falcon has no others.
    plain = (nn.Linear.forward, Conv1D.forward)
    layers = {name: layer for name, layer in layers.items() if type(layer).forward in plain} or layers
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
    adapted: Any = get_peft_model(model, config, revision=revision)
    # PEFT has shortened the names to endings, which it would take for stacked experts too when it loads them.
    adapted.active_peft_config.target_modules = set(adapted.targeted_module_names)
    return adapted


def open_adapter(base: Any, source: str, trainable: bool = False) -> Any:
    require("peft", f"the adapter {source}", "lora")
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    model = PeftModel.from_pretrained(base, source, is_trainable=trainable, torch_device="cpu")
    # PEFT would warn, and leave them as they start.
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    if missing := sorted(expected.keys() - load_peft_weights(source, "cpu").keys()):
        raise ValueError(f"its weights lack {missing[0]} ({len(missing)} missing in all)")
    return model


def merged(model: Any) -> Any:
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("it is a soft prompt, expected an adapter that can be merged into the weights")
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(layer, "base_layer") for layer in (embeddings, head)) and embeddings.weight is head.weight:
        # The update to one would reach the other.
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload().requires_grad_().eval()


def save_adapter(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # a blank form, which would take the place of the user's own
