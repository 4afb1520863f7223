"""Turns a config of fla's, without weights, into one that builds a model of the same shape."""

import math
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from fla_layers.models.config import FLAConfig
from fla_layers.models.fla_checkpoint.options import check_options, check_supported, family_of, model_options
from fla_layers.runtime.checks import check_integers

# By transformers' names, with fla's defaults.
_MAMBA2 = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "head_dim": 64,
    "state_size": 128,
    "expand": 2,
    "conv_kernel": 4,
    "chunk_size": 256,
    "use_bias": False,
    "use_conv_bias": True,
    "hidden_act": "silu",
    "layer_norm_epsilon": 1e-5,
    "initializer_range": 0.02,
    "residual_in_fp32": True,
    "rescale_prenorm_residual": True,
    "tie_word_embeddings": False,
    "time_step_min": 0.001,
    "time_step_max": 0.1,
    "time_step_floor": 1e-4,
    "time_step_limit": [0.0, math.inf],
}
_FLAS_NAMES = {
    "norm_eps": "layer_norm_epsilon",
    "dt_min": "time_step_min",
    "dt_max": "time_step_max",
    "dt_init_floor": "time_step_floor",
    "dt_limit": "time_step_limit",
}
# transformers' Mamba-2 has no such option. With several groups, it would not normalise each by itself.
_ONLY_VALUE = {
    "rmsnorm": True,
    "rms_norm": True,
    "norm_before_gate": False,
    "D_has_hdim": False,
    "conv_init": None,
    "A_init_range": [1, 16],
    "n_groups": 1,
}


def from_fla_config(saved: dict[str, Any]) -> PreTrainedConfig | None:
    """None for a config that is not of a family of fla's that we have."""
    if family_of(saved) is not None:
        check_options(saved)
        return FLAConfig(**model_options(saved, ()))
    # transformers has a type of this name too. Its configs need `num_heads`, and have none of fla's own options.
    is_flas = "num_heads" not in saved or any(name in _FLAS_NAMES or name.startswith("fuse_") for name in saved)
    return _mamba2(saved) if saved.get("model_type") == "mamba2" and is_flas else None


def _mamba2(saved: dict[str, Any]) -> PreTrainedConfig:
    """Its blocks have no MLP, like those of transformers' Mamba-2 and unlike ours."""
    check_supported(saved, {*_MAMBA2, "num_heads", "time_step_rank"}, _ONLY_VALUE, _FLAS_NAMES)
    given = {_FLAS_NAMES.get(name, name): value for name, value in saved.items()}
    options = {name: given.get(name, default) for name, default in _MAMBA2.items()}
    check_integers(1, **{name: options[name] for name in ("expand", "hidden_size", "head_dim")})
    heads = saved.get("num_heads", options["expand"] * options["hidden_size"] // options["head_dim"])
    return AutoConfig.for_model("mamba2", num_heads=heads, n_groups=1, **options)
