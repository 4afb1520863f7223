"""The options with which each mixer takes an attention layer's place."""

from typing import Any

from fla_layers.integrations.conversion.source import Attention
from fla_layers.layers.registry import MIXERS, MixerEntry

SOFTMAX = ("cascade", "neighborhood")
RECURRENT = ("gla", "gated_delta", "kda", "mamba2")

_Options = dict[str, Any]


def entry_for(entry: MixerEntry, attention: Attention) -> MixerEntry:
    """`entry`, with the options that it leaves out taken from `attention`."""
    given: _Options = {"type": entry} if isinstance(entry, str) else entry
    if (name := given["type"]) not in (*SOFTMAX, *RECURRENT):
        raise ValueError(
            f"mixers holds {name!r}, which has no start from attention's weights, "
            f"expected one of {', '.join((*SOFTMAX, *RECURRENT))}"
        )
    fixed, defaults = (_softmax_options if name in SOFTMAX else _recurrent_options)(given, attention)
    for option, value in fixed.items():
        if given.get(option, value) != value:
            raise ValueError(f"{option} of {name!r} is {given[option]!r}, expected {value!r} to start from this source")
    kv_heads = attention.options["num_kv_heads"]
    if isinstance(asked := given.get("num_kv_heads"), int) and asked % kv_heads:
        raise ValueError(f"num_kv_heads of {name!r} is {asked}, expected a multiple of the source's {kv_heads}")
    return defaults | fixed | given


def _softmax_options(given: _Options, attention: Attention) -> tuple[_Options, _Options]:
    """Those that an entry cannot change, and those that it can."""
    defaults = dict(attention.options)
    with_weights = [name for name in ("qkv_bias", "o_bias", "qk_norm") if defaults[name]]
    fixed = {name: defaults[name] for name in ("num_heads", "head_dim", *with_weights)}
    if given["type"] == "neighborhood" and (window := defaults.pop("window")) is not None:
        defaults["kernel_size"] = window
    return fixed, defaults


def _recurrent_options(given: _Options, attention: Attention) -> tuple[_Options, _Options]:
    """As above. Gates are ones that can start constant, and the convolutions' biases take over the source's."""
    heads, size = attention.options["num_heads"], attention.options["head_dim"]
    expand = heads * size / len(attention.input_gain)
    if given["type"] == "gla":
        # Mostly positive features make a weighted average, as softmax does. A convolution ends in SiLU already.
        feature_map = None if given.get("use_short_conv", True) else "silu"
        fixed = {"num_heads": heads, "expand_k": expand, "expand_v": expand, "share_conv_kernel": False}
        return fixed, {"use_short_conv": True, "conv_bias": True, "use_output_gate": False, "feature_map": feature_map}
    # The others have no heads that share keys but not queries, so each head gets a copy of its keys and values.
    if given["type"] == "mamba2":
        sizes = {"num_heads": heads, "n_groups": heads, "head_dim": size, "state_size": size, "expand": expand}
        unused = {name: MIXERS["mamba2"].defaults[name] for name in ("A_init_range", "dt_min", "dt_max")}
        return sizes | unused | {"use_bias": True, "rmsnorm": True}, {"norm_before_gate": True}
    gate = {"output_gate_activation": "sigmoid"} if given["type"] == "gated_delta" else {}
    fixed = {"num_heads": heads, "num_v_heads": heads, "head_dim": size, "expand_v": 1}
    return fixed, {"conv_bias": True, "norm_eps": 1e-5, **gate}  # the size of the start depends on that epsilon
