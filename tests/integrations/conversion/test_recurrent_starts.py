import math

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from fla_layers import convert_model
from fla_layers.integrations.conversion.starts import DECAY, LEVELS, OUTPUT_SHARES
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.integrations.conversion.support import EXACT, smollm2_and_text, source_model
from tests.integrations.support import tokens
from tests.oracles import delta_recurrence, gla_recurrence

RECURRENT = ["gla", "gated_delta", "kda", "mamba2"]
HEADS, SIZE = 4, 12  # not hidden_size / heads
SOURCES = {"llama": {}, "qwen2": {}, "qwen3": {"rms_norm_eps": 1e-4}}  # plain, with biases, and with norms


def rms(x):
    return x.square().mean().sqrt().item()


def expected_start(source, x, mixer):
    """From the first block of the source, in which query head h reads key and value head h // 2."""
    block, inputs = source.model.layers[0], []
    for name in "qkv":
        linear, norm = getattr(block.self_attn, f"{name}_proj"), getattr(block.self_attn, f"{name}_norm", None)
        varying = rms((linear.weight * block.input_layernorm.weight).norm(dim=1))
        constant = 0 if linear.bias is None else rms(linear.bias)
        heads = linear(x).unflatten(-1, (-1, SIZE)) * (1 if norm is None else norm.weight / rms(norm.weight))
        heads = F.silu(heads * LEVELS[name] / math.hypot(varying, constant))
        inputs.append((heads if name == "q" else heads[:, :, [0, 0, 1, 1]]).cpu())
    decay = torch.full_like(inputs[0], -DECAY)
    if is_delta := mixer in ("gated_delta", "kda"):
        heads, _ = delta_recurrence(*inputs, decay, torch.full_like(decay[..., 0], 0.5), use_qk_l2norm_in_kernel=True)
    else:
        heads, _ = gla_recurrence(*inputs, decay, scale=1 if mixer == "mamba2" else SIZE**-0.5)
    heads = F.rms_norm(heads, [SIZE], eps=1e-5 if is_delta else source.config.rms_norm_eps)
    heads = heads * math.hypot(OUTPUT_SHARES[mixer] * varying, constant)
    return block.self_attn.o_proj(heads.flatten(2).to(DEVICE))


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        *((name, {"type": mixer}) for name in SOURCES for mixer in RECURRENT),
        ("llama", {"type": "gla", "num_kv_heads": 4, "elementwise_affine": False, "gate_logit_normalizer": 1e4}),
        ("qwen3", {"type": "gated_delta", "use_short_conv": False, "use_gate": False}),
        ("qwen2", {"type": "kda", "lower_bound": -5, "conv_size": 2}),
        ("qwen2", {"type": "mamba2", "norm_before_gate": False, "use_conv_bias": False, "D_has_hdim": True}),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_mixer_starts_as_a_decaying_average_of_the_sources_values(name, entry):
    source, x = source_model(name, head_dim=SIZE, **SOURCES[name]), torch.randn(2, 9, 32).to(DEVICE, torch.float64)
    mixer = convert_model(source, [entry]).model.layers[0].attn
    expected = expected_start(source, x, entry["type"])
    assert_close(mixer(x), expected, TOLERANCE[torch.float32])  # its scales are worked out in float32


@torch.no_grad()
def test_the_projections_are_the_sources():
    source = source_model("llama")
    for ours, theirs in zip(convert_model(source, ["gla", "kda"]).model.layers, source.model.layers, strict=True):
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            weight, expected = getattr(ours.attn, name).weight, getattr(theirs.self_attn, name).weight
            if weight.shape != expected.shape:
                expected = expected.view(2, 8, 32)[[0, 0, 1, 1]].flatten(0, 1)
            assert torch.equal(weight, expected), name


@pytest.mark.parametrize(
    "entry", [*RECURRENT, {"type": "gla", "use_output_gate": True, "use_short_conv": False}], ids=str
)
def test_every_weight_of_a_hybrid_learns_and_reloads(entry, tmp_path):
    model, input_ids = convert_model(source_model("qwen3"), [entry, "cascade"]), tokens(2, 9)
    assert model.config.layer_types == ["linear_attention", "full_attention"]
    for _ in range(3):  # each weight that starts at zero hides what is behind it for a step
        model.zero_grad()
        model(input_ids, labels=input_ids, use_cache=False).loss.backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad
    assert not [name for name, weight in model.named_parameters() if not 0 < weight.grad.norm() < math.inf]
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert_close(loaded(input_ids).logits, model(input_ids).logits, EXACT)


@pytest.mark.hub
@pytest.mark.slow  # the first test checks the start on small models
@pytest.mark.parametrize("mixer", RECURRENT)
@torch.no_grad()
def test_in_smollm2_the_start_is_better_than_no_mixer(mixer):
    source, input_ids = smollm2_and_text()
    hybrid = convert_model(source, ["cascade", "cascade", mixer, mixer])
    loss = hybrid(input_ids, labels=input_ids).loss
    for block in hybrid.model.layers:
        if block.attn.layer_type == "linear_attention":
            (block.attn.out_proj if mixer == "mamba2" else block.attn.o_proj).weight.zero_()
    assert loss < hybrid(input_ids, labels=input_ids).loss
