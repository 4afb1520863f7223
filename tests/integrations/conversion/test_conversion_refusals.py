import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fla_layers import CascadeAttention, convert_model, patch, register_mixer
from fla_layers.layers.registry import MIXERS
from tests.integrations.conversion.support import LLAMA3
from tests.integrations.support import stock_model


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        *((name, {}, f"model_type is '{name}'") for name in ("gemma2", "granite", "qwen3_moe")),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"mlp_bias": True}, "mlp_bias is True"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout is 0.1"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"head_dim": 258}, "head_dim is 258"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_parameters": LLAMA3 | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
    ids=str,
)
def test_options_that_the_result_would_lack_are_refused(name, options, cause):
    with pytest.raises(ValueError, match=f"cannot convert .*ForCausalLM: .*{cause}"):
        convert_model(stock_model(name, **options))


def setting(path, value):
    def change(model):
        *owners, name = path.split(".")
        for owner in owners:
            model = getattr(model, owner)
        setattr(model, name, value)

    return change


class OwnLinear(nn.Linear):
    pass


CHANGES = {
    "quantization_config": setting("config.quantization_config", {"quant_method": "bitsandbytes"}),
    "lm_head.weight is a Parameter of torch.int8": setting(
        "lm_head.weight", nn.Parameter(torch.zeros(2, 2, dtype=torch.int8), requires_grad=False)
    ),
    "lm_head is a .*OwnLinear": setting("lm_head", OwnLinear(2, 2)),
    "lm_head.bias": lambda model: setattr(model, "lm_head", nn.Linear(32, 61, device=model.device)),
    "act_fn is a .*ReLU": setting("model.layers.1.mlp.act_fn", nn.ReLU()),
    "mlp is a .*Identity, expected transformers' LlamaMLP": setting("model.layers.1.mlp", nn.Identity()),
    "forward of model.norm": setting("model.norm.forward", torch.tanh),
    "model.norm has a forward hook": lambda model: model.model.norm.register_forward_hook(lambda *x: 2 * x[2]),
    "epsilons": setting("model.norm.variance_epsilon", 0.5),
    "scaling of block 1": setting("model.layers.1.self_attn.scaling", 1.0),
    "is_causal of block 0": setting("model.layers.0.self_attn.is_causal", False),
    "rotary frequencies": lambda model: model.config.rope_parameters.update(rope_theta=500.0),
    "meta device": lambda model: model.model.norm.to("meta"),
    "q_proj is a peft.*merge_and_unload": lambda model: get_peft_model(model, LoraConfig()),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_changes_to_a_model_are_refused(cause):
    CHANGES[cause](model := stock_model("llama"))
    with pytest.raises(ValueError, match=cause):
        convert_model(model)


def test_a_patch_does_not_hide_a_replaced_forward():
    model = stock_model("llama")
    model.model.forward = lambda **inputs: type(model.model).forward(model.model, **inputs)
    with pytest.raises(ValueError, match="forward of model has been replaced"):
        convert_model(patch(model))


def test_a_users_attention_function_is_refused(monkeypatch):
    model = stock_model("llama")
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda *_: None)
    with pytest.raises(ValueError, match="attn_implementation is 'sdpa'"):
        convert_model(model)


def test_only_a_language_model_is_taken_and_adapters_once_they_are_merged():
    with pytest.raises(ValueError, match="expected transformers' LlamaForCausalLM"):
        convert_model(stock_model("llama").model)
    with pytest.raises(TypeError, match="model is a str"):
        convert_model("a/name")
    adapted = get_peft_model(stock_model("llama"), LoraConfig(init_lora_weights=False))
    with pytest.raises(TypeError, match=r"PeftModel.*merge_and_unload"):
        convert_model(adapted)
    merged = adapted.merge_and_unload()
    ours, theirs = convert_model(merged).model.layers[0].attn, merged.model.layers[0].self_attn
    assert torch.equal(ours.q_proj.weight, theirs.q_proj.weight)


@pytest.mark.parametrize(
    ("mixers", "error", "cause"),
    [
        ("gla", TypeError, "mixers is 'gla'"),
        ([], ValueError, "0 entries"),
        (["gla"] * 3, ValueError, "3 entries"),
        (["lstm"], ValueError, "unknown type 'lstm'"),
        ([{"type": "gla", "window": 3}], ValueError, "unknown options .'window'"),
        (["minimax_sparse"], ValueError, "'minimax_sparse', which has no start"),
        (["compressed_sparse"], ValueError, "'compressed_sparse', which has no start"),
        (["mine"], ValueError, "'mine', which has no start"),
        ([{"type": "cascade", "num_heads": 2}], ValueError, "num_heads of 'cascade' is 2, expected 4"),
        ([{"type": "cascade", "qk_norm": False}], ValueError, "qk_norm of 'cascade' is False"),
        ([{"type": "gla", "num_kv_heads": 1}], ValueError, "num_kv_heads of 'gla' is 1"),
        ([{"type": "kda", "expand_v": 2}], ValueError, "expand_v of 'kda' is 2"),
        ([{"type": "mamba2", "n_groups": 2}], ValueError, "n_groups of 'mamba2' is 2"),
        ([{"type": "neighborhood", "mode": "shift"}], ValueError, "looks ahead"),
    ],
    ids=str,
)
def test_mixers_without_a_start_are_refused(mixers, error, cause):
    register_mixer("mine", type("Mine", (CascadeAttention,), {}))
    try:
        with pytest.raises(error, match=cause):
            convert_model(stock_model("qwen3"), mixers)
    finally:
        del MIXERS["mine"]
