"""GatedDeltaNet, KimiDeltaAttention and Mamba2 against transformers' own, with the same weights."""

from functools import partial

import pytest
import torch
from torch.func import functional_call
from transformers import KimiLinearConfig, Mamba2Config, Qwen3_5TextConfig
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.support import HIDDEN_SIZE, make_input, make_stepped

ONE_BLOCK = {"hidden_size": HIDDEN_SIZE, "num_hidden_layers": 1}
EPS = 1e-2


def joined(weights, kind):
    return torch.cat([weights[f"{name}_{kind}.weight"] for name in "qkv"])


def qwen():
    """The peer, our layer, and the peer's weights as a function of ours."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    config = Qwen3_5TextConfig(**ONE_BLOCK, **heads, linear_value_head_dim=32, rms_norm_eps=EPS)
    names = {
        "in_proj_z": "g_proj",
        "in_proj_a": "a_proj",
        "in_proj_b": "b_proj",
        "norm": "o_norm",
        "out_proj": "o_proj",
    }

    def convert(ours):
        weights = {f"{theirs}.weight": ours[f"{name}.weight"] for theirs, name in names.items()}
        weights |= {"in_proj_qkv.weight": joined(ours, "proj"), "conv1d.weight": joined(ours, "conv1d")}
        return weights | {"A_log": ours["A_log"], "dt_bias": ours["dt_bias"]}

    return Qwen3_5GatedDeltaNet(config, 0), make_stepped("gated_delta", expand_v=2, norm_eps=EPS), convert


def kimi():
    config = KimiLinearConfig(**ONE_BLOCK, linear_num_heads=4, linear_head_dim=16, rms_norm_eps=EPS)
    names = {name: name for name in ("q_proj", "k_proj", "v_proj", "b_proj", "o_norm", "o_proj")}
    names |= {"forget_gate.f_a_proj": "f_proj.0", "forget_gate.f_b_proj": "f_proj.1"}
    names |= {"g_a_proj": "g_proj.0", "g_b_proj": "g_proj.1"}

    def convert(ours):
        weights = {f"{theirs}.weight": ours[f"{name}.weight"] for theirs, name in names.items()}
        weights |= {"forget_gate.A_log": ours["A_log"].view(1, 1, 4, 1), "forget_gate.dt_bias": ours["dt_bias"]}
        return weights | {"conv1d.weight": joined(ours, "conv1d")}

    layer = make_stepped("kda", num_heads=4, norm_eps=EPS)
    layer.g_proj[1].bias.requires_grad_(False).zero_()  # fla's layer has one, and Kimi's has not
    return KimiLinearDeltaAttention(config, 0), layer, convert


def mamba(groups, limit=(0.0, float("inf"))):
    sizes = {"num_heads": 8, "head_dim": 16, "expand": 2, "state_size": 16, "n_groups": groups}
    peer = Mamba2Mixer(
        Mamba2Config(**ONE_BLOCK, **sizes, layer_norm_epsilon=EPS, time_step_limit=limit, chunk_size=16), 0
    )
    if groups > 1 and not hasattr(peer.norm, "group_size"):
        # On 5.17 this mixer normalises all groups together, unlike the fused kernel that it stands in for.
        peer.norm = Zamba2RMSNormGated(128, 128 // groups, EPS)
    return peer, make_stepped("mamba2", **sizes, norm_eps=EPS, dt_limit=limit), dict


PEERS = {"qwen": qwen, "kimi": kimi, "mamba": partial(mamba, 1), "mamba with groups": partial(mamba, 4, (0.2, 0.5))}


@pytest.mark.parametrize("name", PEERS)
def test_outputs_and_gradients_equal_the_peers(name):
    peer, layer, convert = PEERS[name]()
    weights, x = dict(layer.float().named_parameters()), make_input(2, 70, torch.float32)
    theirs = convert({name: weight.cpu() for name, weight in weights.items()})
    output, expected = layer(x), functional_call(peer.eval(), theirs, x.cpu(), strict=True).to(DEVICE)
    assert_close(output, expected, TOLERANCE[torch.float32], "output")

    leaves = {"x": x} | {name: weight for name, weight in weights.items() if weight.requires_grad}
    cotangent = torch.randn_like(output)
    found, wanted = (torch.autograd.grad(y, list(leaves.values()), cotangent) for y in (output, expected))
    for label, gradient, expected_gradient in zip(leaves, found, wanted, strict=True):
        assert_close(gradient, expected_gradient, TOLERANCE[torch.float32], f"gradient of {label}")
