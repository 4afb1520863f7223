"""A user's mixers, and subclasses of ours, in a model."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from fla_layers import (
    CascadeAttention,
    FLAConfig,
    FLAForCausalLM,
    GatedLinearAttention,
    MiniMaxSparseAttention,
    Mixer,
    register_mixer,
    shared_prefix_generate,
    shared_prefix_logprobs,
)
from fla_layers.layers import registry
from fla_layers.models.shared_prefix import tree
from tests.helpers import DEVICE, assert_close
from tests.layers.own_mixers import Average
from tests.models.graphs import count_replays, real_on_a_gpu
from tests.models.shared_prefix import support as shared
from tests.models.support import EXACT, TINY, gradients, greedy_by_full_passes, left_padded, make_model, make_tokens
from tests.models.test_replayed_generation import assert_same_as_without_graph

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_mixer.py"


class Scaled(GatedLinearAttention):
    """Has only the four arguments of the common call, and fixes an option of its base."""

    def __init__(self, hidden_size, factor=2.0, expand_k=1.0, **kwargs):
        super().__init__(hidden_size, expand_k=expand_k, conv_size=2, **kwargs)
        self.gk_proj[1].bias.data.fill_(3)
        self.factor, self.offset = nn.Parameter(torch.empty(())), torch.full((), 0.5)
        self.start = factor

    def reset_parameters(self):
        super().reset_parameters()
        self.factor.data.fill_(self.start)

    def forward(self, x, attention_mask=None, cu_seqlens=None, cache=None):
        return self.factor * super().forward(x + self.offset, attention_mask, cu_seqlens, cache)


class Counting(GatedLinearAttention):
    """Keeps a number on the host, which a CUDA graph would not advance."""

    def forward(self, x, attention_mask=None, cu_seqlens=None, cache=None):
        cache.calls = getattr(cache, "calls", 0) + 1
        return super().forward(x, attention_mask, cu_seqlens, cache) * cache.calls


class Attention(CascadeAttention):
    def __init__(self, *args, shape=(1, 2), activation=torch.tanh, **kwargs):
        super().__init__(*args, **kwargs)
        self.shape, self.activation = shape, activation


class Indexed(MiniMaxSparseAttention):
    def forward(self, x, attention_mask=None, cu_seqlens=None, cache=None):
        return super().forward(x, attention_mask, cu_seqlens, cache)


class Bare(Mixer):
    def __init__(self, hidden_size, shift):
        super().__init__(hidden_size)
        self.shift = shift

    def mix(self, x, mask, cu_seqlens, cache):
        return x + self.shift


class Penalised(Mixer):
    """Holds one of our layers, and has a loss of its own."""

    has_auxiliary_loss = True

    def __init__(self, hidden_size):
        super().__init__(hidden_size)
        self.inner, self.free = GatedLinearAttention(hidden_size), nn.Parameter(torch.empty(1))
        self.register_buffer("target", torch.empty(1), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        super().reset_parameters()
        self.free.data.fill_(self.initializer_range or 0)
        self.target.fill_(2)

    def mix(self, x, mask, cu_seqlens, cache, return_indexer_loss=False, indexer_loss_mask=None):
        output = self.inner(x, mask, cu_seqlens, cache)
        return (output, (self.free - self.target).square().sum()) if return_indexer_loss else output


OWN = {kind.__name__.lower(): kind for kind in (Average, Scaled, Counting, Attention, Indexed, Bare, Penalised)}
ALL = {"mixers": ["average", "scaled", "attention"], "num_hidden_layers": 3}


def register_all():
    for name, kind in OWN.items():
        register_mixer(name, kind)


@pytest.fixture(autouse=True)
def registered():
    before = dict(registry.MIXERS)
    register_all()
    yield
    registry.MIXERS.clear()
    registry.MIXERS.update(before)


def assert_initialised(model, whole=lambda x: x):
    average, scaled, _ = (block.attn for block in model.model.layers)
    values = {0.25: average.in_proj.bias, 0.5: average.keep, 3: scaled.gk_proj[1].bias}
    assert all((whole(x) == value).all() for value, x in values.items())
    assert torch.equal(average.ramp.cpu(), torch.arange(64) / 64 + 1)
    assert (scaled.factor.item(), scaled.offset.item()) == (2, 0.5)
    assert whole(average.o_proj.weight).abs().max() <= 1 / 8  # PyTorch's own
    assert whole(scaled.q_proj.weight).std().item() == pytest.approx(TINY["initializer_range"], rel=0.1)


def after_meta(prepare=lambda model: None):
    with torch.device("meta"):
        model = FLAForCausalLM(FLAConfig(**TINY | ALL))
    prepare(model)
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(torch.nan)
    model.init_weights()
    return model


def test_a_mixers_initialisation_holds_on_a_new_model_and_after_meta():
    assert_initialised(make_model(torch.float32, **ALL))
    assert_initialised(after_meta())


def initialise_shards(group):
    def shard(model):
        for block in model.model.layers:
            scalars = {weight for weight in block.parameters() if not weight.ndim}
            fully_shard(block, mesh=DeviceMesh.from_group(group, "cpu"), ignored_params=scalars)

    register_all()
    model = after_meta(shard)
    for name in OWN:
        del registry.MIXERS[name]
    assert_initialised(model, lambda x: x.full_tensor())
    return model.model.layers[0].attn.keep.to_local().shape


def test_it_holds_in_shards(pool):
    assert pool.run(2, initialise_shards) == [(32,), (32,)]


@torch.no_grad()
def test_loading_keeps_what_was_saved_and_makes_the_rest(tmp_path):
    model, tokens = make_model(torch.float32, **ALL), make_tokens(2, 7)
    for weight in model.parameters():
        weight.add_(0.1)
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)(tokens).logits, model(tokens).logits)

    saved = load_file(tmp_path / "model.safetensors")
    kept = {name: x for name, x in saved.items() if ".attn." not in name or "conv" in name}
    save_file({name: x.clone() for name, x in kept.items()}, (partial := tmp_path / "partial.safetensors"))
    del saved
    partial.replace(tmp_path / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_initialised(loaded)
    assert all(torch.equal(loaded.state_dict()[name], x) for name, x in kept.items())


class WithReplacedMixer(FLAForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].attn = Penalised(config.hidden_size)


def test_a_mixer_put_in_by_hand_resets_only_what_was_not_loaded(tmp_path):
    model = WithReplacedMixer(FLAConfig(**TINY))
    model.model.layers[0].attn.free.data.fill_(7)
    model.save_pretrained(tmp_path)
    loaded = WithReplacedMixer.from_pretrained(tmp_path)
    assert loaded.model.layers[0].attn.target.item() == 2
    assert all(torch.equal(loaded.state_dict()[name], x) for name, x in model.state_dict().items())


def test_the_config_reaches_a_constructor_and_the_layers_within_a_mixer(monkeypatch):
    seen = []
    monkeypatch.setattr(Penalised, "reset_parameters", lambda mixer: seen.append(mixer.initializer_range))
    with torch.device("meta"):
        model = FLAForCausalLM(FLAConfig(num_hidden_layers=1, mixers=["penalised"], backend="torch"))
    assert seen == [0.02] and model.model.layers[0].attn.inner.backend == "torch"
    model.set_backend("triton")
    assert model.model.layers[0].attn.inner.backend == "triton"


def test_an_auxiliary_loss_is_added_or_refused_but_never_left_out():
    model, tokens = make_model(mixers=["penalised", "gla"], num_hidden_layers=2).train(), make_tokens(1, 6)
    model(tokens, labels=tokens).loss.backward()
    free = model.model.layers[0].attn.free
    assert_close(free.grad, 0.1 * 2 * (free.detach() - 2), 1e-6)
    with pytest.raises(TypeError, match=r"Indexed\.forward lacks return_indexer_loss"):
        make_model(mixers=["penalised", "indexed"]).train()(tokens, labels=tokens)


def test_options_come_from_the_entry_the_config_and_the_bases(tmp_path):
    mixers = [{"type": "average", "start": 0.25}, "scaled", {"type": "attention", "window": 3}]
    FLAConfig(**TINY | ALL | {"mixers": mixers}, num_heads=8, gate_low_rank_dim=5).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["mixers"][:2] == [mixers[0], {"type": "scaled", "factor": 2.0, "expand_k": 1.0}]
    assert saved["mixer_modules"] == dict.fromkeys(ALL["mixers"], __name__)
    config = AutoConfig.from_pretrained(tmp_path)
    assert config.layer_types == ["linear_attention", "linear_attention", "sliding_attention"]
    average, scaled, attention = (block.attn for block in FLAForCausalLM(config).model.layers)
    assert (average.num_heads, average.keep[0].item()) == (8, 0.25)
    assert (scaled.head_k_dim, scaled.conv_size, scaled.gk_proj[0].out_features) == (8, 2, 5)
    assert (attention.window, attention.shape, attention.activation) == (3, (1, 2), torch.tanh)

    del registry.MIXERS["scaled"]
    with pytest.raises(ValueError, match=f"unknown type 'scaled'.*: import {__name__}, .*--import {__name__}"):
        AutoConfig.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: register_mixer("gla", Scaled), ValueError, "name is 'gla', expected a free one"),
        (lambda: register_mixer("average", Scaled), ValueError, "registered Average"),
        (lambda: register_mixer("", Scaled), TypeError, "name is ''"),
        (lambda: register_mixer("new", nn.Linear), TypeError, "expected a subclass of fla_layers.Mixer"),
        (lambda: register_mixer("new", type("X", (Mixer,), {"__init__": lambda _, dim: None})), TypeError, "hidden"),
        (lambda: FLAConfig(mixers=["bare"]), ValueError, "gives 'bare' no shift"),
        (lambda: FLAConfig(mixers=[{"type": "bare", "shift": {1: 2}}]), TypeError, "shift of the mixer .* JSON"),
        (lambda: FLAConfig(mixers=[{"type": "attention", "activation": abs}]), TypeError, "activation .* JSON"),
        (lambda: FLAConfig(mixers=[{"type": "scaled", "window": 1}]), ValueError, "unknown options .'window'"),
    ],
)
def test_faults_are_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_mixer_without_a_cache_trains_and_says_why_it_cannot_decode():
    model, tokens = make_model(mixers=["gla", {"type": "bare", "shift": 1}]), make_tokens(1, 4)
    assert gradients(model.train(), model(tokens, labels=tokens).loss).isfinite().all()
    with pytest.raises(NotImplementedError, match="Bare has no cache"):
        model.generate(tokens, max_new_tokens=2)


def test_every_way_of_decoding_gives_the_tokens_of_full_passes():
    model, tokens = make_model(**ALL), make_tokens(1, 4).repeat(1, 2)
    expected = greedy_by_full_passes(model, tokens, 6)
    for options in ({}, {"prompt_lookup_num_tokens": 3}, {"assistant_model": make_model(mixers=["average"])}):
        assert torch.equal(model.generate(tokens, max_new_tokens=6, **options), expected)
    beams = {"num_beams": 3, "max_new_tokens": 4, **left_padded(2, 7)}
    assert torch.equal(model.generate(**beams), model.generate(**beams, use_cache=False))


@pytest.mark.parametrize("min_saved", [1, 64])
def test_shared_prefixes(monkeypatch, min_saved):
    monkeypatch.setattr(tree, "MIN_SAVED_TOKENS", min_saved)
    model, batch = make_model(**ALL), shared.left_padded(shared.random_rows(0))
    actual, expected = shared_prefix_logprobs(model, *batch), shared.plain_logprobs(model, *batch)
    assert_close(actual, expected, EXACT)
    assert_close(gradients(model, actual.sin().sum()), gradients(model, expected.sin().sum()), EXACT)
    expected = model.generate(batch[0], attention_mask=batch[1], max_new_tokens=3)
    assert torch.equal(shared_prefix_generate(model, *batch, max_new_tokens=3), expected)


@pytest.mark.parametrize("mixers", [pytest.param(m, marks=real_on_a_gpu) for m in (ALL["mixers"], ["hgrn2"])], ids=str)
def test_steps_are_replayed_as_a_cuda_graph(monkeypatch, mixers):
    runpy.run_path(EXAMPLE)
    replays, model = count_replays(monkeypatch), make_model(torch.float32, **ALL | {"mixers": mixers})
    assert_same_as_without_graph(model, **left_padded(2, 7), cuda_graph=True)
    assert len(replays) == 8


def test_steps_that_count_on_the_host_are_not_replayed(monkeypatch):
    replays, model = count_replays(monkeypatch), make_model(torch.float32, mixers=["counting"])
    assert_same_as_without_graph(model, input_ids=make_tokens(2, 5))
    with pytest.raises(ValueError, match="cuda_graph is True, but a module changes its attributes, or its cache's"):
        model.generate(make_tokens(2, 5), max_new_tokens=4, cuda_graph=True)
    assert replays == []


def test_what_a_short_forward_cannot_take_is_refused_by_name():
    model, tokens = make_model(mixers=[{"type": "indexed", "block_size": 2}]).train(), make_tokens(1, 12)
    model(tokens, labels=tokens).loss.backward()
    assert model.model.layers[0].attn.indexer.q_proj.weight.grad.any()
    with pytest.raises(TypeError, match=r"Indexed\.forward lacks return_indexer_loss"):
        model(tokens, return_indexer_loss=True)
    with pytest.raises(ValueError, match="context parallelism came with the mixer 'scaled'"):
        make_model(**ALL)(tokens, process_group=object())


def test_the_example_learns_its_text_and_a_script_is_named_by_its_file(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == "a mixer of your own\n"
    assert FLAConfig(mixers=["hgrn2"]).to_dict()["mixer_modules"] == {"hgrn2": "custom_mixer"}
