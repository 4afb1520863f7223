"""What `patch` does not know is refused by name, and the model is left as it was."""

import sys
from functools import wraps

import pytest
import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, GPT2Config

from fla_layers import FLAConfig, FLAForCausalLM, patch
from tests.helpers import DEVICE
from tests.integrations.support import Oracle, assert_same, both, config_of, stock_model, tokens, with_cache


def assert_refused(model, message, **options):
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=f"cannot patch {type(model).__name__}: .*{message}"):
        patch(model, **options)
    assert [vars(module) for module in model.modules()] == before


def test_unknown_models():
    assert_refused(AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=12, vocab_size=9)), "'gpt2'")
    assert_refused(FLAForCausalLM(FLAConfig(hidden_size=32, num_hidden_layers=1, vocab_size=9)), "model_type")
    with pytest.raises(TypeError, match="model is a Linear"):
        patch(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="return_logits"):
        patch(stock_model("llama"), return_logits="no")


def test_unknown_options():
    assert_refused(stock_model("qwen3_5_text", hidden_act="gelu"), "hidden_act is 'gelu'")
    assert_refused(stock_model("qwen3_5_text", linear_key_head_dim=264), "264")
    assert_refused(stock_model("bamba", z_loss_coefficient=0.1), "z_loss_coefficient", return_logits=False)
    assert_refused(stock_model("gemma2", final_logit_softcapping=2.0), "softcapping", return_logits=False)
    assert_refused(AutoModel.from_config(config_of("llama")), "without a language-model head", return_logits=False)
    for option, value in (("_use_kernels", True), ("_tp_size", 2)):
        model = stock_model("llama")
        setattr(model, option, value)
        assert_refused(model, option[1:])


def test_a_refused_second_call_leaves_the_first_in_force():
    model, ids = patch(stock_model("bamba", z_loss_coefficient=0.1)), tokens(1, 4)
    assert_refused(model, "z_loss_coefficient", return_logits=False)
    with pytest.raises(ValueError, match="z_loss_coefficient"):
        model(ids, labels=ids, return_logits=False)


def test_a_loss_function_of_the_users_own_is_kept():
    model, ids = stock_model("llama"), tokens(1, 4)
    model.loss_function = lambda logits, **_: logits.sum()
    assert_refused(model, "loss_function of its own", return_logits=False)
    output = patch(model)(ids, labels=ids)
    assert output.loss == output.logits.sum()


CHANGES = {
    "output": lambda forward, self, x, **kwargs: forward(self, x, **kwargs) * 1.01,
    "clamp": lambda forward, self, x, **kwargs: forward(self, x.clamp(-10, 10), **kwargs),
    "gradient": lambda forward, self, x, **kwargs: forward(self, (x + x.detach()) / 2, **kwargs),
    "dropout": lambda forward, self, x, **kwargs: nn.functional.dropout(forward(self, x, **kwargs), 0.1, self.training),
    "late tokens": lambda forward, self, x, **kwargs: forward(self, x, **kwargs) * (2 if x.shape[1] > 64 else 1),
    "later layers": lambda forward, self, x, **kwargs: forward(self, x, **kwargs) * (1 + self.layer_idx),
    "step": lambda forward, self, x, **kwargs: forward(self, x, **kwargs) * (2 if x.shape[1] == 1 else 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_mixer_whose_code_has_changed(change, monkeypatch):
    model = stock_model("qwen3_5_text")
    kind = type(model.model.layers[0].linear_attn)
    forward = kind.forward
    monkeypatch.setattr(
        kind, "forward", wraps(forward)(lambda *args, **kwargs: CHANGES[change](forward, *args, **kwargs))
    )
    assert_refused(model, r"layers\.0\.linear_attn \(Qwen3_5GatedDeltaNet\) cannot be replaced")


def test_one_layer_with_another_gated_norm_or_its_own_forward():
    model = stock_model("mamba2")
    norm = model.backbone.layers[1].mixer.norm
    norm.__class__ = type("Other", (type(norm),), {"forward": lambda self, x, gate: x * gate})
    oracle, ids = Oracle(model), tokens(1, 4)
    assert_same(patch(model)(ids).logits, oracle(ids).logits)
    model = stock_model("mamba2")
    model.backbone.layers[1].mixer.forward = lambda x, **_: x
    assert_refused(model, "its forward has been replaced")


def test_a_mixer_that_keeps_another_state_in_the_cache(monkeypatch):
    model = stock_model("mamba2")
    kind = type(model.backbone.layers[0].mixer)
    forward = kind.forward

    @wraps(forward)
    def rescaling(self, x, **caches):
        output = forward(self, x, **caches)
        for cache in caches.values():
            cache.layers[0].recurrent_states[0] *= 2
        return output

    monkeypatch.setattr(kind, "forward", rescaling)
    assert_refused(model, "the recurrent_states of its cache")


def test_norms_and_mlps_that_compute_something_else_keep_their_code(monkeypatch):
    model, ids = stock_model("llama", hidden_act="relu"), tokens(1, 5)
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: self.weight * x.tanh())
    oracle = Oracle(model)
    assert_same(patch(model)(ids).logits, oracle(ids).logits)


def test_qwens_attention_keeps_its_code_where_that_has_changed(monkeypatch):
    model, ids = stock_model("qwen3_5_text"), tokens(1, 5)
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: x.flip(-1))
    oracle = Oracle(model)
    assert_same(patch(model)(ids).logits, oracle(ids).logits)


def test_a_layer_that_drops_its_keywords_cannot_leak(monkeypatch):
    model, marks = patch(stock_model("mamba2")), torch.tensor([[0, 1, 0, 1]], device=DEVICE)
    monkeypatch.setattr(type(model.backbone.layers[0]), "forward", lambda self, x, **_: x + self.mixer(x))
    with pytest.raises(RuntimeError, match="Mamba2Mixer did not get the keyword arguments"):
        model(tokens(1, 4), position_ids=marks)


def test_attention_that_avoids_the_interface_cannot_leak(monkeypatch):
    model, marks = patch(stock_model("llama")), torch.tensor([[0, 1, 0, 1]], device=DEVICE)
    kind = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(kind, "forward", lambda self, hidden_states, **_: (hidden_states.cumsum(1), None))
    with pytest.raises(RuntimeError, match="did not call transformers' attention interface"):
        model(tokens(1, 4), position_ids=marks)


def test_a_mixer_that_is_not_recognised():
    model = stock_model("qwen3_5_text")
    children = model.model.layers[0].linear_attn._modules
    children["filters"] = children.pop("conv1d")
    assert_refused(model, "only 0 of its recurrent layers")


@pytest.mark.parametrize(("index", "child"), [(0, "linear_attn"), (1, "self_attn")])
def test_a_layer_put_in_later_cannot_leak(index, child):
    (model, oracle), ids = both("qwen3_5_text"), tokens(1, 4)
    setattr(model.model.layers[index], child, getattr(stock_model("qwen3_5_text").model.layers[index], child))
    assert_same(model(ids).logits, oracle(ids).logits)
    with pytest.raises(RuntimeError, match="is new or has lost its patch"):
        model(ids, position_ids=torch.tensor([[0, 1, 0, 1]], device=DEVICE))


def test_parts_that_change_later_take_effect(monkeypatch):
    (model, oracle), ids = both("qwen3_5_text"), tokens(1, 4)
    for changed in (model, oracle.model):
        first, second = changed.model.layers
        first.mlp.act_fn, second.self_attn.q_norm = nn.GELU(), nn.RMSNorm(16, 1e-3).to(DEVICE, changed.dtype)
        norm = first.linear_attn.norm
        norm.__class__ = type("Other", (type(norm),), {"forward": lambda self, x, gate: x * gate})
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x.tanh())
    assert_same(model(ids).logits, oracle(ids).logits)


def test_a_mixer_or_a_loss_that_changes_later_is_refused(monkeypatch):
    model, ids = patch(stock_model("bamba"), return_logits=False), tokens(1, 4)
    model.z_loss_coefficient = 0.1
    with pytest.raises(ValueError, match="z_loss_coefficient"):
        model(ids, labels=ids)
    mixer = model.model.layers[0].mamba
    for change in ((mixer, "activation", "relu"), (type(mixer), "forward", lambda self, x, **_: x)):
        with monkeypatch.context() as patches, pytest.raises(RuntimeError, match="BambaMixer has changed since patch"):
            patches.setattr(*change)
            model(ids)


def test_continuous_batching_of_a_hybrid():
    model, paged = patch(stock_model("qwen3_5_text")), type("PagedAttentionCache", (), {})()
    with pytest.raises(ValueError, match="no continuous batching"):
        model(tokens(1, 4), **with_cache(model, paged))
