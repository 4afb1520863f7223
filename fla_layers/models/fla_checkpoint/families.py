"""The models of fla that open here, by their `model_type`, and the options in which they differ."""

from typing import Any, NamedTuple


class Family(NamedTuple):
    """Options come with fla's defaults."""

    mixer: str
    in_config: dict[str, Any]  # those that FLAConfig has under the same name
    in_entry: dict[str, Any]  # those that the mixer's entry has under the same name
    only_value: dict[str, Any]
    no_effect: tuple[str, ...]


_GLA = Family(
    "gla",
    in_config={
        "num_hidden_layers": 24,
        "num_heads": 4,
        "num_kv_heads": None,
        "expand_k": 0.5,
        "expand_v": 1.0,
        "feature_map": None,
        "use_short_conv": False,
        "conv_size": 4,
        "use_output_gate": True,
        "elementwise_affine": True,
        "clamp_min": None,
    },
    in_entry={},
    only_value={},
    no_effect=("use_gk", "use_gv", "share_conv_kernel"),
)
_DELTA_RULE = {"num_v_heads": None, "use_short_conv": True, "conv_size": 4, "allow_neg_eigval": False}
_GATED_DELTA_NET = Family(
    "gated_delta",
    in_config={"num_hidden_layers": 21, "num_heads": 6},
    in_entry=_DELTA_RULE | {"head_dim": 256, "expand_v": 2.0, "use_gate": True, "output_gate_activation": "swish"},
    # DeltaNet's options, which published configs carry along. These values describe what the layer always does.
    only_value={
        "expand_k": 1,
        "norm_first": False,
        "qk_activation": "silu",
        "qk_norm": "l2",
        "use_beta": True,
        "use_output_norm": True,
    },
    no_effect=(),
)
_KDA = Family(
    "kda",
    in_config={"num_hidden_layers": 24, "num_heads": 16},
    in_entry=_DELTA_RULE | {"head_dim": 128, "expand_v": 1.0, "lower_bound": None},
    only_value={},
    no_effect=("safe_gate",),
)
_TRANSFORMER = Family(
    "cascade",
    in_config={"num_hidden_layers": 24, "num_heads": 32, "num_kv_heads": None},
    in_entry={"qkv_bias": False, "window_size": None, "rope_theta": 10000.0},
    only_value={"qk_norm": False, "attention_bias": False, "attn": None},
    no_effect=("elementwise_affine",),
)

FAMILIES = {"gla": _GLA, "gated_deltanet": _GATED_DELTA_NET, "kda": _KDA, "transformer": _TRANSFORMER}
