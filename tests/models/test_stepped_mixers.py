"""A hybrid of gated DeltaNet, KDA, Mamba-2 and softmax attention."""

import math

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from fla_layers import FLAConfig, FLAForCausalLM, Mamba2, register_mixer, shared_prefix_generate, shared_prefix_logprobs
from fla_layers.layers import registry
from fla_layers.models.shared_prefix import tree
from tests.helpers import DEVICE, assert_close
from tests.layers.oracle import float64_weights
from tests.layers.support import with_varied_vectors
from tests.models.oracle import document_logits
from tests.models.shared_prefix import support as shared
from tests.models.support import (
    ALL_STEPPED,
    EXACT,
    LOSS,
    STEPPED_MIXERS,
    TINY,
    gradients,
    greedy_by_full_passes,
    left_padded,
    make_model,
    make_tokens,
    separate_loss,
)


def make(dtype=torch.float64, **options):
    return with_varied_vectors(make_model(dtype, **ALL_STEPPED | options))


def test_only_the_heads_and_the_epsilon_come_from_the_config():
    mixers = [{"type": "gated_delta", "head_dim": 4}, {"type": "kda", "head_dim": 4}, "mamba2"]
    for_gla = {"use_short_conv": False, "expand_v": 4.0, "conv_size": 2, "num_kv_heads": 1}
    model = make(mixers=mixers, num_hidden_layers=3, num_heads=8, norm_eps=0.1, **for_gla)
    delta, kda, mamba = (block.attn for block in model.model.layers)
    assert [(x.num_heads, x.head_v_dim, x.q_conv1d.width) for x in (delta, kda)] == [(8, 8, 4), (8, 4, 4)]
    assert (mamba.num_heads, mamba.head_dim) == (8, 16)
    assert model.config.layer_types == ["linear_attention"] * 3
    tokens = make_tokens(1, 9)
    expected = document_logits(float64_weights(model), tokens[0].cpu(), [{"num_heads": 8}] * 3, norm_eps=0.1)
    assert_close(model(tokens).logits[0], expected, EXACT)


def test_packed_documents_train_as_separate_ones_under_checkpointing():
    model, tokens = make().train(), make_tokens(1, 16)
    expected = gradients(model, separate_loss(model, tokens[0].split([7, 7, 2])))
    model.gradient_checkpointing_enable()
    loss = model(tokens, labels=tokens, position_ids=torch.arange(16, device=DEVICE)[None] % 7).loss
    assert_close(gradients(model, loss), expected, LOSS)


def test_every_way_of_decoding_gives_the_tokens_of_full_passes():
    model, tokens = make(), make_tokens(1, 4).repeat(1, 2)
    expected = greedy_by_full_passes(model, tokens, 6)
    for options in ({}, {"prompt_lookup_num_tokens": 3}, {"assistant_model": make()}):
        assert torch.equal(model.generate(tokens, max_new_tokens=6, **options), expected)
    beams = {"num_beams": 3, "max_new_tokens": 4, **left_padded(2, 7)}
    assert torch.equal(model.generate(**beams), model.generate(**beams, use_cache=False))


@pytest.mark.parametrize("min_saved", [1, 64])
def test_shared_prefixes(monkeypatch, min_saved):
    monkeypatch.setattr(tree, "MIN_SAVED_TOKENS", min_saved)
    model, (tokens, mask) = make(), shared.left_padded(shared.random_rows(0))
    results = [logprobs(model, tokens, mask) for logprobs in (shared_prefix_logprobs, shared.plain_logprobs)]
    assert_close(*results, EXACT)
    assert_close(*(gradients(model, result.sin().sum()) for result in results), EXACT)
    expected = model.generate(tokens, attention_mask=mask, max_new_tokens=3)
    assert torch.equal(shared_prefix_generate(model, tokens, mask, max_new_tokens=3), expected)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.slow  # the layers' tests compile each of these mixers, and test_forward.py the blocks
def test_the_compiler_gets_the_blocks_as_one_graph(compiler):
    torch.compiler.reset()
    model, tokens = make(torch.float32, mixers=STEPPED_MIXERS[1:], num_hidden_layers=2).train(), make_tokens(2, 9)
    versions = torch.compile(model, fullgraph=True, backend=compiler), model
    assert_close(*(gradients(model, version(tokens, labels=tokens).loss) for version in versions), LOSS)


def assert_initialised(model, whole=lambda x: x):
    assert all(whole(weight).isfinite().all() for weight in model.parameters())
    for block in model.model.layers[:3]:
        rates, steps = whole(block.attn.A_log).exp(), F.softplus(whole(block.attn.dt_bias))
        assert 0 < rates.min() < rates.max() <= 16 and 0.00099 < steps.min() < steps.max() < 0.101
    mamba = model.model.layers[2].attn
    assert (whole(mamba.D) == 1).all() and (whole(mamba.norm.weight) == 1).all()
    for weight in (mamba.in_proj.weight, model.model.layers[1].attn.f_proj[1].weight):
        assert whole(weight).std().item() == pytest.approx(TINY["initializer_range"], rel=0.1)


def initialise_after_meta(group):
    with torch.device("meta"):
        model = FLAForCausalLM(FLAConfig(**TINY | ALL_STEPPED))
    if group is not None:
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.fill_(torch.nan)
    model.init_weights()
    assert_initialised(model, lambda x: x if group is None else x.full_tensor())


def test_the_initialisation_holds_on_a_new_model_after_meta_and_in_shards(pool):
    assert_initialised(make_model(torch.float32, **ALL_STEPPED))
    initialise_after_meta(None)
    pool.run(2, initialise_after_meta)


def test_a_subclass_keeps_the_rates_that_it_sets(monkeypatch):
    class Slow(Mamba2):
        def __init__(self, hidden_size):
            super().__init__(hidden_size)
            self.A_log.data.fill_(-3)

        def reset_parameters(self):
            super().reset_parameters()
            self.D.data.fill_(2)

    monkeypatch.setattr(registry, "MIXERS", dict(registry.MIXERS))
    register_mixer("slow", Slow)
    mixer = make_model(mixers=["slow"]).model.layers[0].attn
    assert (mixer.A_log == -3).all() and (mixer.D == 2).all()


@torch.no_grad()
def test_loading_keeps_what_was_saved_and_makes_the_rest(tmp_path):
    mixers = [*STEPPED_MIXERS[:2], STEPPED_MIXERS[2] | {"dt_limit": (0.2, math.inf)}]
    model, tokens = make(mixers=mixers), make_tokens(2, 7)
    model.save_pretrained(tmp_path / "whole")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "whole").to(DEVICE)(tokens).logits, model(tokens).logits, EXACT
    )

    kept = {name: x.cpu() for name, x in model.state_dict().items() if "A_log" not in name}
    model.save_pretrained(tmp_path / "part", state_dict=dict(kept))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "part").state_dict()
    for name in loaded.keys() - kept.keys():
        assert 1 < loaded.pop(name).exp().max() <= 16
    torch.testing.assert_close(loaded, kept, rtol=0, atol=0)


@torch.no_grad()
def test_a_model_in_bfloat16_decodes_with_a_float32_state(tmp_path):
    make_model(**ALL_STEPPED).save_pretrained(tmp_path)
    model, tokens = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(DEVICE), make_tokens(2, 9)
    model(tokens[:, :8], cache=(cache := model.new_cache()))
    assert model(tokens[:, 8:], cache=cache).logits.isfinite().all()
    assert {layer.state[0].dtype for layer in cache.layers[:3]} == {torch.float32}
