"""The sparse layers against transformers' own, with the same weights."""

import pytest
import torch
from transformers import DeepseekV4Config, DeepseekV4Model
from transformers.models.minimax_m3_vl import MiniMaxM3VLTextConfig, MiniMaxM3VLTextModel

from fla_layers import CompressedSparseAttention, HeavilyCompressedAttention, MiniMaxSparseAttention
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.layers.sparse.support import gradients, randomise, run
from tests.layers.support import HIDDEN_SIZE, make_input

SINGLE = TOLERANCE[torch.float32]
ONE_BLOCK = {
    "vocab_size": 8,
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 16,
    "index_head_dim": 32,
    "num_experts_per_tok": 1,
    "bos_token_id": None,
    "eos_token_id": None,
    "attn_implementation": "eager",
}
HCA, CSA = "heavily_compressed_attention", "compressed_sparse_attention"


def deepseek(layer_type, o_groups=1, yarn_length=None):
    shared = {"q_lora_rank": 24, "o_groups": o_groups, "o_lora_rank": 24}
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": yarn_length}
    config = DeepseekV4Config(
        **ONE_BLOCK | shared,
        layer_types=[layer_type],
        mlp_layer_types=["moe"],
        n_routed_experts=2,
        moe_intermediate_size=8,
        compress_rates={HCA: 4, CSA: 4},
        sliding_window=3,
        # The peer leaves ties open, and with few index heads many scores are exactly zero.
        index_n_heads=32,
        index_topk=2,
        partial_rotary_factor=0.5,
        compress_rope_theta=100.0,
        rope_parameters=yarn if yarn_length else None,
        max_position_embeddings=16 * (yarn_length or 64),
    )
    options = shared | {"num_heads": 4, "block_size": 4, "window": 3, "rope_theta": 100.0}
    options |= {"yarn_factor": 16.0, "yarn_length": yarn_length} if yarn_length else {}
    if layer_type == HCA:
        return DeepseekV4Model(config), HeavilyCompressedAttention(HIDDEN_SIZE, **options)
    layer = CompressedSparseAttention(HIDDEN_SIZE, **options, top_k=2, index_num_heads=32, index_head_dim=32)
    return DeepseekV4Model(config), layer


def minimax(groups):
    config = MiniMaxM3VLTextConfig(
        **ONE_BLOCK,
        layer_types=["minimax_m3_sparse"],
        mlp_layer_types=["dense"],
        dense_intermediate_size=8,
        num_key_value_heads=groups,
        index_n_heads=groups,
        index_block_size=4,
        index_topk_blocks=3,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    )
    options = {"num_kv_heads": groups, "block_size": 4, "top_k": 3, "index_head_dim": 32, "rope_theta": 100.0}
    return MiniMaxM3VLTextModel(config), MiniMaxSparseAttention(HIDDEN_SIZE, num_heads=4, **options)


def call_attention_of(model, x):
    """The model supplies the masks and angles, whose form differs between releases."""
    peer, calls = model.layers[0].self_attn, []
    with peer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True), torch.no_grad():
        model(inputs_embeds=x, use_cache=False)
    [(arguments, keywords)] = calls
    keywords.pop("hidden_states", None)
    return peer(x, *arguments[1:], **keywords)[0]


@pytest.mark.parametrize(
    ("build", "arguments", "backend"),
    [
        (deepseek, [HCA], "torch"),
        (deepseek, [HCA, 4, 64], "torch"),
        (deepseek, [HCA, 2], "triton"),
        (deepseek, [CSA], "torch"),
        (deepseek, [CSA, 2, 64], "torch"),
        (deepseek, [CSA, 4, 1024], "torch"),
        (deepseek, [CSA, 2], "triton"),
        (minimax, [1], "torch"),
        (minimax, [2], "torch"),
        (minimax, [2], "triton"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_outputs_and_gradients_equal_the_peers(build, arguments, backend):
    model, layer = build(*arguments)
    peer = randomise(model.layers[0].self_attn)
    layer.load_state_dict(peer.state_dict(), strict=True)
    model.to(DEVICE).eval()
    layer.to(DEVICE).eval().backend = backend
    x = make_input(*(2, 43) if backend == "torch" else (1, 18), torch.float32)
    output, expected = run(layer, x)[0], call_attention_of(model, x)
    assert_close(output, expected, SINGLE, "output")

    cotangent, names = torch.randn_like(output), [name for name, _ in peer.named_parameters()]
    found = gradients(output, [x, *map(layer.get_parameter, names)], cotangent)
    wanted = gradients(expected, [x, *peer.parameters()], cotangent)
    for name, gradient, expected_gradient in zip(["x", *names], found, wanted, strict=True):
        assert_close(gradient, expected_gradient, SINGLE, f"gradient of {name}")
