"""What programs written for Llama and its like take for granted."""

import json
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.func import functional_call
from transformers import LlamaConfig

from fla_layers import (
    FLAConfig,
    FLAForCausalLM,
    FLAForSequenceClassification,
    FLAModel,
    shared_prefix_generate,
    shared_prefix_logprobs,
)
from tests.helpers import DEVICE, assert_close
from tests.models.graphs import count_replays
from tests.models.support import EXACT, HYBRID, LOSS, gradients, make_model, make_tokens, run_python

FLA_FIXTURES = Path(__file__).parent / "fixtures" / "fla"


@pytest.mark.parametrize("marks", [{}, {"cu_seqlens": torch.tensor([0, 3, 7, 14])}], ids=["dense", "packed"])
def test_the_loss_has_a_gradient_for_every_hidden_state(marks):
    model, tokens, inputs = make_model(mixers=HYBRID), make_tokens(2, 7), []
    for block in model.model.layers:
        block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    output = model(tokens, labels=tokens, output_hidden_states=True, **marks)
    *found, last = torch.autograd.grad(output.loss, output.hidden_states, retain_graph=True)
    assert last.any()
    for gradient, expected in zip(found, torch.autograd.grad(output.loss, inputs), strict=True):
        assert_close(gradient, expected.view(2, 7, -1), EXACT)


@pytest.mark.parametrize("kind", [FLAModel, FLAForCausalLM, FLAForSequenceClassification])
def test_a_cache_position_and_token_types_of_zero_change_nothing(kind):
    model, tokens = make_model(kind=kind), make_tokens(2, 7)
    idle = {"cache_position": torch.arange(7, device=DEVICE), "token_type_ids": tokens * 0}
    assert torch.equal(model(tokens, **idle)[0], model(tokens)[0])
    with pytest.raises(ValueError, match="token_type_ids is not all zeros"):
        model(tokens, token_type_ids=tokens)


@pytest.mark.parametrize("generate", [FLAForCausalLM.generate, shared_prefix_generate])
def test_generating_takes_token_types_of_zero_and_still_replays(monkeypatch, generate):
    model, tokens, replays = make_model(torch.float32), make_tokens(2, 7), count_replays(monkeypatch)
    actual = generate(model, tokens, token_type_ids=tokens * 0, max_new_tokens=10)
    assert len(replays) == 8 and torch.equal(actual, model.generate(tokens, max_new_tokens=10, cuda_graph=False))


@pytest.mark.parametrize("patched", ["model", "adapter", "inside the adapter"])
def test_shared_prefix_generate_can_take_the_place_of_generate(patched):
    model, tokens, lengths = make_model(), make_tokens(1, 70).repeat(3, 1), []
    outer = model if patched == "model" else get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    expected = outer.generate(input_ids=tokens, max_new_tokens=3)
    target = outer if patched == "adapter" else model
    target.generate = partial(shared_prefix_generate, target)
    model.model.embeddings.register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel()))
    assert torch.equal(outer.generate(input_ids=tokens, max_new_tokens=3), expected)
    assert torch.equal(shared_prefix_generate(outer, tokens, max_new_tokens=3), expected)
    assert lengths == [70, 3, 3] * 2


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model, tokens: shared_prefix_logprobs(model, tokens).mean(),
        lambda model, tokens: model(tokens, labels=tokens, return_logits=False).loss,
    ],
    ids=["shared prefixes", "no logits"],
)
def test_a_head_that_runs_again_has_the_weights_of_a_functional_call(loss_of):
    class Scorer(nn.Sequential):
        def forward(self, tokens):
            return loss_of(self[0], tokens)

    scorer, tokens = Scorer(make_model()), make_tokens(2, 7)
    scorer[0].lm_head.register_forward_hook(lambda *_: None)  # more than a matrix
    other = deepcopy(scorer)
    nn.init.normal_(other[0].lm_head.weight)
    loss = functional_call(scorer, dict(other.named_parameters()), tokens)
    assert_close(gradients(other, loss), gradients(other, other(tokens)), LOSS)


@pytest.mark.parametrize("fixture", ["convolution", "hybrid"])
def test_a_model_of_fla_is_refused_with_the_function_that_opens_it(fixture):
    folder = FLA_FIXTURES / fixture
    openers = [kind.from_pretrained for kind in (FLAConfig, FLAModel, FLAForCausalLM, FLAForSequenceClassification)]
    openers.append(lambda folder: FLAConfig.from_json_file(folder / "config.json"))
    openers.append(lambda folder: FLAConfig.from_dict(json.loads((folder / "config.json").read_text())))
    for opener in openers:
        with pytest.raises(ValueError, match=r"model_type is 'gla'.*load_fla_checkpoint"):
            opener(folder)


def test_a_config_of_any_other_type_is_refused_and_a_subclass_opens_ours(tmp_path):
    class OwnConfig(FLAConfig):
        model_type = "own"

    LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"model_type is 'llama'.*Auto classes"):
        FLAConfig.from_pretrained(tmp_path)
    with pytest.raises(TypeError, match="config is a LlamaConfig"):
        FLAForCausalLM(LlamaConfig())
    for kind in (FLAConfig, OwnConfig):
        kind(hidden_size=96).save_pretrained(tmp_path)
        assert OwnConfig.from_pretrained(tmp_path).hidden_size == 96


AS_THE_SERVER_LOADS = """
import sys, transformers
from transformers import AutoConfig, AutoProcessor  # the second puts a new module in the place of transformers
config = AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=True)
for module in (transformers, sys.modules["transformers"]):
    model = getattr(module, config.architectures[0]).from_pretrained(sys.argv[1], trust_remote_code=True)
    assert model.generate(max_new_tokens=2, bos_token_id=1).shape == (1, 3)
"""


def test_transformers_serve_finds_the_saved_architecture(tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    run_python(AS_THE_SERVER_LOADS, tmp_path / "model", HF_MODULES_CACHE=str(tmp_path / "modules"))
