"""Reads a source model that `check_source` has passed, in the terms of ours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_layers.integrations.conversion.refusals import refusal
from fla_layers.layers.parts.rotary import ROPE_SCALINGS, checked_rope_scaling, rotary_rates

_IN_A_BLOCK = {
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"mlp.{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


class Attention(NamedTuple):
    """One attention layer of the source."""

    options: dict[str, Any]  # of a `CascadeAttention` that computes the same
    weights: dict[str, Tensor]  # by their names in that layer, which are also the source's
    input_gain: Tensor  # the weight of the norm in front of it


def model_options(model: Any) -> dict[str, Any]:
    """The fields of `FLAConfig`, but for `mixers`."""
    config, embeddings, head = model.config, model.model.embed_tokens.weight, model.lm_head.weight
    epsilons = {module.variance_epsilon for module in model.modules() if hasattr(module, "variance_epsilon")}
    if len(epsilons) > 1:
        raise refusal(model, f"its norms have the epsilons {sorted(epsilons)}, expected one for all")
    same_name = "hidden_size", "intermediate_size", "initializer_range", "use_cache"
    return {
        **{name: getattr(config, name) for name in (*same_name, "pad_token_id", "bos_token_id", "eos_token_id")},
        "vocab_size": len(embeddings),
        "num_hidden_layers": len(_blocks(model)),
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "norm_eps": epsilons.pop(),
        # Not the config's word for it: a checkpoint with two different matrices loads untied.
        "tie_word_embeddings": head.data_ptr() == embeddings.data_ptr(),
        "dtype": model.dtype,
        "n_ctx": config.max_position_embeddings,
    }


def weights_outside_attention(model: Any) -> dict[str, Tensor]:
    """By their names in our model."""
    modules = {"model.embeddings": model.model.embed_tokens, "model.norm": model.model.norm, "lm_head": model.lm_head}
    for index, block in enumerate(_blocks(model)):
        modules |= {f"model.layers.{index}.{ours}": block.get_submodule(name) for ours, name in _IN_A_BLOCK.items()}
    return {name: weight for path, module in modules.items() for name, weight in module.named_parameters(path)}


def attention_layers(model: Any) -> list[Attention]:
    config, rope, layers = model.config, _rope_options(model), []
    for index, block in enumerate(_blocks(model)):
        attention, weights = block.self_attn, dict(block.self_attn.named_parameters())
        if attention.scaling != attention.head_dim**-0.5:
            raise refusal(model, f"the scaling of block {index} is {attention.scaling}, expected head_dim ** -0.5")
        if not attention.is_causal:
            raise refusal(model, f"is_causal of block {index} is False, expected True")
        options = {
            "num_heads": config.num_attention_heads,
            "num_kv_heads": config.num_key_value_heads,
            "head_dim": attention.head_dim,
            **rope,
            "rotary_dim": None if getattr(attention, "use_rope", True) else 0,  # some of SmolLM3's have no positions
            "window": _window(config, index),
            "qkv_bias": any(f"{name}_proj.bias" in weights for name in "qkv"),
            "o_bias": "o_proj.bias" in weights,
            "qk_norm": "q_norm.weight" in weights,
        }
        layers.append(Attention(options, weights, block.input_layernorm.weight))
    return layers


def _blocks(model: Any) -> list[Any]:
    """Those that its forward runs."""
    return list(model.model.layers)[: model.config.num_hidden_layers]


def _window(config: Any, index: int) -> int | None:
    """As the model's masks have it."""
    if config.model_type == "llama":
        return None
    slides = config.model_type == "mistral" or config.layer_types[index] == "sliding_attention"
    return config.sliding_window if slides else None


def _rope_options(model: Any) -> dict[str, Any]:
    given, rotary = model.config.rope_parameters, model.model.rotary_emb
    kind, theta, scaling = given["rope_type"], given["rope_theta"], None
    if kind != "default":
        scaling = {"rope_type": kind} | {x: given[x] for x in ROPE_SCALINGS[kind]._fields if given.get(x) is not None}
    if scaling is not None and kind == "yarn":
        if "factor" not in scaling:
            scaling["factor"] = model.config.max_position_embeddings / given["original_max_position_embeddings"]
        scaling["attention_factor"] = rotary.attention_scaling  # which follows `mscale` and `mscale_all_dim` too

    # The frequencies were fixed when the model was built, and its config may have been edited since.
    size, found = model.model.layers[0].self_attn.head_dim, rotary.inv_freq.detach().cpu().double()
    rates = rotary_rates(size, theta, checked_rope_scaling(scaling, theta), found.device)
    is_scaled = kind != "yarn" and rotary.attention_scaling != 1
    # `model.to(dtype)` rounds them, to 8 bits in bfloat16, and to multiples of 6e-8 in float16.
    is_close = found.shape == rates.shape and torch.allclose(found, rates, rtol=2**-7, atol=6e-8)
    if rotary.rope_type != kind or is_scaled or not is_close:
        raise refusal(model, f"its rotary frequencies are not those of whole heads with the rope_parameters {given}")
    return {"rope_theta": theta, "rope_scaling": scaling}
