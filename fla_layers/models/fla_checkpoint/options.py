"""Translates fla's config.json into the arguments of `FLAConfig` and of a `GenerationConfig`."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from fla_layers.layers.registry import MixerEntry
from fla_layers.models.fla_checkpoint.families import FAMILIES, Family
from fla_layers.runtime.checks import check_integers

# The options of every family that FLAConfig has under the same name, with fla's defaults.
_SAME_NAME = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "hidden_ratio": 4,
    "intermediate_size": None,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
    "norm_eps": 1e-6,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": True,
}
_MEANING_OF_NULL = {"hidden_ratio": 4, "elementwise_affine": False}
_NOT_AN_OPTION_IN_FLA = {"conv_bias": False, "gate_logit_normalizer": 16, "gate_low_rank_dim": 16}
_OLDER_NAMES = {"rms_norm_eps": "norm_eps", "num_attention_heads": "num_heads"}
_OUR_NAMES = {"window_size": "window"}
_ONLY_VALUE = {"hidden_act": "swish", "attnres_block_size": None}
_NO_EFFECT_ON_LOGITS = {
    "attn_mode",
    "fuse_cross_entropy",
    "fuse_linear_cross_entropy",
    "fuse_norm",
    "fuse_swiglu",
    "max_position_embeddings",
    "use_l2warp",
}
# Beside PreTrainedConfig's fields and the generation settings, transformers 4 or 5 may have written these.
_FROM_TRANSFORMERS = {
    "add_cross_attention",
    "attn_implementation",
    "auto_map",
    "cross_attention_hidden_size",
    "custom_pipelines",
    "diversity_penalty",
    "finetuning_task",
    "gradient_checkpointing",
    "is_decoder",
    "model_type",
    "num_beam_groups",
    "num_labels",
    "prefix",
    "pruned_heads",
    "sep_token_id",
    "task_specific_params",
    "tf_legacy_loss",
    "tie_encoder_decoder",
    "tokenizer_class",
    "torch_dtype",
    "torchscript",
    "use_bfloat16",
}
_SOFTMAX_DEFAULTS = {
    "num_kv_heads": None,
    "qkv_bias": False,
    "o_bias": False,
    "window_size": None,
    "rope_theta": 10000.0,
    "rotary_dim": None,
}


def family_of(saved: dict[str, Any]) -> Family | None:
    return FAMILIES.get(str(saved.get("model_type")))


def check_options(saved: dict[str, Any]) -> None:
    if (family := family_of(saved)) is None:
        raise ValueError(f"model_type is {saved.get('model_type')!r}, expected one of fla's {list(FAMILIES)}")
    known = {*_SAME_NAME, "attn", *family.in_config, *family.in_entry, *family.no_effect}
    check_supported(saved, known, _ONLY_VALUE | family.only_value, _OLDER_NAMES)


def check_supported(
    saved: dict[str, Any], known: set[str], only_value: dict[str, Any], older_names: dict[str, str]
) -> None:
    known = known | {*only_value, *older_names, *_NO_EFFECT_ON_LOGITS, *_FROM_TRANSFORMERS}
    known |= {*vars(GenerationConfig()), *(field.name for field in fields(PreTrainedConfig))}
    _refuse_unknown("config.json", [name for name in saved if not name.startswith("_")], known)
    for name, only in only_value.items():
        if saved.get(name, only) != only:
            raise ValueError(f"{name} is {saved[name]!r}, expected {only!r}: no other value is supported")
    for old, new in older_names.items():
        if old in saved and saved.get(new, saved[old]) != saved[old]:
            raise ValueError(f"{new} is {saved[new]!r} and its older name {old} is {saved[old]!r}, expected one value")


def model_options(saved: dict[str, Any], tensor_names: Collection[str]) -> dict[str, Any]:
    given = {_OLDER_NAMES.get(name, name): value for name, value in saved.items()}
    family = FAMILIES[saved["model_type"]]
    defaults = _SAME_NAME | family.in_config
    options: dict[str, Any] = {name: given.get(name, default) for name, default in defaults.items()}
    options |= {name: meaning for name, meaning in _MEANING_OF_NULL.items() if options.get(name, meaning) is None}
    entry = {_OUR_NAMES.get(name, name): given.get(name, default) for name, default in family.in_entry.items()}
    check_integers(1, num_hidden_layers=options["num_hidden_layers"])
    return {
        **options,
        **_NOT_AN_OPTION_IN_FLA,
        # Not from the config: releases of fla that no longer had this option still carried it along.
        "share_conv_kernel": any(name.endswith(".h_conv1d.weight") for name in tensor_names),
        "mixers": _mixers({"type": family.mixer, **entry}, saved.get("attn"), options["num_hidden_layers"]),
        "dtype": saved.get("dtype") or saved.get("torch_dtype"),
    }


def generation_options(saved: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint without generation_config.json, whose settings then stand in config.json."""
    names = vars(GenerationConfig()).keys() - {"transformers_version"}
    return {name: value for name, value in (_SAME_NAME | saved).items() if name in names and not name.startswith("_")}


def _mixers(recurrent: MixerEntry, attn: Any, depth: int) -> list[MixerEntry]:
    if attn is None:
        return [recurrent]
    softmax: dict[int, MixerEntry] = {}
    for group in attn if isinstance(attn, list) else [attn]:
        if not (isinstance(group, dict) and isinstance(group.get("layers"), list) and "num_heads" in group):
            raise ValueError(f"attn holds {group!r}, expected a dict with num_heads and a list of layers")
        _refuse_unknown("attn", group, {"layers", "num_heads", *_SOFTMAX_DEFAULTS})
        options = {"type": "cascade", **_SOFTMAX_DEFAULTS, **group}
        entry = {_OUR_NAMES.get(name, name): value for name, value in options.items()}
        for layer in entry.pop("layers"):
            if type(layer) is not int or not 0 <= layer < depth or layer in softmax:
                raise ValueError(f"attn has {layer!r} in layers, expected numbers from 0 to {depth - 1}, each once")
            softmax[layer] = entry
    return [softmax.get(layer, recurrent) for layer in range(depth)]


def _refuse_unknown(where: str, names: Collection[str], known: set[str]) -> None:
    if unknown := sorted(set(names) - known):
        raise ValueError(f"{where} has the unsupported options {unknown}")
