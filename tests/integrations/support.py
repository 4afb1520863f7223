"""Tiny models of each family, and transformers' own code as a float64 oracle."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from fla_layers import patch
from fla_layers.models.compat import CACHE_NAME
from tests.helpers import DEVICE, TOLERANCE, assert_close

VOCABULARY = 61
COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, pad_token_id=0, bos_token_id=1, eos_token_id=2
)
ATTENTION = COMMON | dict(num_attention_heads=4, num_key_value_heads=2, intermediate_size=48)
HYBRID = dict(layer_types=["linear_attention", "full_attention"])
DELTA = ATTENTION | HYBRID | dict(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=8
)  # fmt: skip
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
ROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[2, 1, 1])
QWEN = DELTA | dict(head_dim=16, rope_parameters=ROPE)
LATENT = ATTENTION | HYBRID | dict(
    num_key_value_heads=4, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16, n_group=1,
    topk_group=1, num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=16,
    mlp_layer_types=["dense", "sparse"],
)  # fmt: skip
MAMBA = ATTENTION | dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=16, mamba_chunk_size=8)
NEMOTRON = dict(
    {name: value for name, value in ATTENTION.items() if name != "num_hidden_layers"}, head_dim=8, mamba_num_heads=4,
    mamba_head_dim=16, ssm_state_size=16, n_groups=2, chunk_size=8, n_routed_experts=4, moe_intermediate_size=16,
    moe_shared_expert_intermediate_size=16, layers_block_type=["linear_attention", "mlp", "full_attention", "moe"],
    time_step_min=1e-9,
)  # fmt: skip
MAMBA2 = COMMON | dict(num_heads=4, head_dim=16, state_size=16, n_groups=2, chunk_size=8)
FALCON = MAMBA | dict(mamba_d_ssm=64, num_hidden_layers=1)
WINDOW = dict(sliding_window=5)
MIXED_WINDOWS = WINDOW | dict(layer_types=["sliding_attention", "full_attention"], head_dim=8)

# A name is a model_type, and after a dash the options that are varied.
HYBRIDS = {
    "qwen3_5_text": QWEN,
    "qwen3_5_text-options": QWEN | dict(
        linear_num_value_heads=2, linear_conv_kernel_dim=2, tie_word_embeddings=True, attention_bias=True,
        rms_norm_eps=0.1,
    ),
    "qwen3_5_moe_text": QWEN | EXPERTS,
    "qwen3_next": DELTA | EXPERTS | dict(head_dim=16, mlp_only_layers=[0], linear_conv_kernel_dim=3),
    "olmo_hybrid": DELTA,
    "olmo_hybrid-options": DELTA | dict(linear_allow_neg_eigval=False, linear_key_head_dim=12),
    "kimi_linear": LATENT | dict(linear_head_dim=16, linear_num_heads=2),
    "kimi_linear-options": LATENT | dict(linear_head_dim=8, linear_num_heads=3, linear_conv_kernel_dim=2),
    "granitemoehybrid": MAMBA | HYBRID | dict(num_local_experts=0, shared_intermediate_size=48),
    "granitemoehybrid-options": MAMBA | HYBRID | dict(
        num_local_experts=4, shared_intermediate_size=24, logits_scaling=3.0, residual_multiplier=0.5, mamba_n_groups=2,
        embedding_multiplier=2.0, attention_multiplier=0.3, position_embedding_type="rope", mamba_proj_bias=True,
        mamba_conv_bias=False, tie_word_embeddings=True,
    ),
    "nemotron_h": NEMOTRON,
    "nemotron_h-options": NEMOTRON | dict(n_groups=1, conv_kernel=3, use_bias=True, use_conv_bias=False),
    "falcon_h1": FALCON,
    "falcon_h1-options": FALCON | dict(
        mamba_rms_norm=True, mamba_n_groups=2, lm_head_multiplier=0.5, ssm_in_multiplier=0.7, key_multiplier=0.5,
        ssm_multipliers=[0.5, 0.8, 1.2, 1.5, 0.7], mlp_multipliers=[0.6, 1.5], mlp_bias=True, mamba_proj_bias=True,
    ),
    "falcon_h1-gate_first": FALCON | dict(mamba_rms_norm=True, mamba_norm_before_gate=False),
    "bamba": MAMBA | dict(attn_layer_indices=[1]),
    "bamba-options": MAMBA | dict(attn_layer_indices=[0], mamba_n_groups=2, mamba_d_conv=2, mlp_bias=True),
    "mamba2": MAMBA2,
    "mamba2-options": MAMBA2 | dict(n_groups=1, use_bias=True, residual_in_fp32=False, tie_word_embeddings=True),
    "zamba2": ATTENTION | dict(
        layers_block_type=["linear_attention", "hybrid"], n_mamba_heads=4, mamba_d_state=16, chunk_size=8,
        use_mem_rope=True, time_step_min=1e-9,
    ),
    "lara_mini": DELTA | EXPERTS | WINDOW | dict(
        num_hidden_layers=3, layer_types=["linear_attention", "sliding_attention", "full_attention"], head_dim=8
    ),
    "bailing_hybrid": LATENT | dict(head_dim=8),
}  # fmt: skip
LLAMA_STYLE = {
    "llama": ATTENTION,
    "gemma": ATTENTION | dict(head_dim=8),
    "gemma2": ATTENTION | MIXED_WINDOWS | dict(attn_logit_softcapping=1.0, final_logit_softcapping=None),
    "gemma3_text": ATTENTION | MIXED_WINDOWS,
    "granite": ATTENTION | dict(logits_scaling=2.0),
    "ministral": ATTENTION | MIXED_WINDOWS,
    "mistral": ATTENTION | WINDOW,
    "mixtral": ATTENTION | WINDOW | dict(num_local_experts=4),
    "olmo2": ATTENTION,
    "olmo3": ATTENTION | MIXED_WINDOWS,
    "phi3": ATTENTION | WINDOW,
    "qwen2": ATTENTION | MIXED_WINDOWS | dict(use_sliding_window=True),
    "qwen3": ATTENTION | MIXED_WINDOWS | dict(use_sliding_window=True),
    "qwen3_moe": ATTENTION | EXPERTS | WINDOW | dict(use_sliding_window=True),
    "smollm3": ATTENTION | MIXED_WINDOWS | dict(use_sliding_window=True),
}
DEEPSEEK = {name: value for name, value in LATENT.items() if "layer_types" not in name and name != "num_local_experts"}
# `patch` lacks these. For shared prefixes, each needs something of attention that Llama does not.
UNUSUAL = {
    "gpt_oss": ATTENTION | MIXED_WINDOWS | dict(num_local_experts=4, num_experts_per_tok=2),
    "deepseek_v3": DEEPSEEK | dict(n_routed_experts=4, first_k_dense_replace=1, q_lora_rank=8),
    "gemma4_text": ATTENTION | MIXED_WINDOWS | dict(
        num_hidden_layers=4, layer_types=MIXED_WINDOWS["layer_types"] * 2, num_kv_shared_layers=2, global_head_dim=512,
        vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8, final_logit_softcapping=3.0,
    ),
}  # fmt: skip
MODELS = HYBRIDS | LLAMA_STYLE
ONE_OF_EACH_RECURRENCE = ["qwen3_5_text", "kimi_linear", "granitemoehybrid", "mamba2"]


def model_type(name):
    return name.partition("-")[0]


def config_of(name, **options):
    if model_type(name) not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type(name)}")
    return AutoConfig.for_model(model_type(name), **deepcopy((MODELS | UNUSUAL)[name] | options))


def randomised(model):
    """As they start, the weights are so small, or so even, that most terms would not show."""
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=random)
            if weight.squeeze().ndim > 1:
                weight.copy_(noise * weight.shape[-1] ** -0.5)
            else:
                weight.copy_(0.3 * noise + bool((weight == 1).all()))
    return model.to(DEVICE).eval()


def stock_model(name, **options):
    return deepcopy(_plain_model(name)) if not options else _new_model(name, **options)


def _new_model(name, **options):
    attention = "eager" if name in ("gemma2", "gpt_oss") else None  # only that has a cap, and sinks
    model = randomised(AutoModelForCausalLM.from_config(config_of(name, **options), attn_implementation=attention))
    for norm in (x for key, x in model.named_parameters() if "q_norm" in key and name == "gemma4_text"):
        norm.data *= len(norm) ** -0.5  # it leaves the scale of its scores to this weight
    return model


_plain_model = cache(_new_model)


def both(name, return_logits=True, **options):
    """A patched model in float32, and its `Oracle`."""
    model = stock_model(name, **options)
    oracle = Oracle(model)
    return patch(model, return_logits=return_logits), oracle


class _InFloat64(TorchFunctionMode):
    """transformers casts to float32 for its sums, whatever the model's dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wider(x):
            return torch.float64 if x is torch.float32 else x

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wider, args), **{name: wider(x) for name, x in (kwargs or {}).items()})


class Oracle:
    def __init__(self, model):
        self.model = deepcopy(model).double()
        for module in self.model.modules():
            if hasattr(module, "config"):
                module.config._experts_implementation_internal = "eager"

    def __call__(self, *args, **kwargs):
        with _InFloat64():
            return self.model(*args, **{"use_cache": False} | kwargs)

    def generate(self, *args, **kwargs):
        with _InFloat64():
            return self.model.generate(*args, **kwargs)


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape).to(DEVICE)


def cache_of(output):
    return next(output[name] for name in (CACHE_NAME, "cache_params", "past_key_values") if name in output)


def with_cache(model, cache):
    is_mamba = model.config.model_type == "mamba2" and CACHE_NAME != "cache"
    return {"cache_params" if is_mamba else CACHE_NAME: cache}


def assert_same(actual, expected, name="logits"):
    assert_close(actual, expected, TOLERANCE[torch.float32], name)


def assert_same_gradients(model, oracle):
    for (name, ours), theirs in zip(model.named_parameters(), oracle.model.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            assert_same(ours.grad, theirs.grad, name)
