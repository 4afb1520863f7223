from copy import deepcopy

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer

from fla_layers import FLAForCausalLM, FLAForSequenceClassification
from tests.helpers import DEVICE, assert_close, relative_error
from tests.models.support import (
    ALL_STEPPED,
    EXACT,
    HYBRID,
    LOSS,
    gradients,
    greedy_by_full_passes,
    make_model,
    make_tokens,
    with_and_without_softmax,
)


def test_a_convolution_is_refused_as_a_target_and_trains_as_a_saved_module():
    with pytest.raises(ValueError, match=r"ShortConvolution.* is not supported"):
        with_lora(make_model(), ["q_conv1d"])
    model, tokens = make_model(), make_tokens(2, 7)
    expected = gradients(model.model.layers[0].attn.q_conv1d, model(tokens, labels=tokens).loss)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["q_conv1d"]))
    actual = gradients(model.model.model.layers[0].attn.q_conv1d, model(tokens, labels=tokens).loss)
    assert_close(actual, expected, LOSS)


def with_lora(model, targets="all-linear", task_type="CAUSAL_LM"):
    """The adapters start at random, where PEFT's default would leave the output as it is."""
    return get_peft_model(
        model, LoraConfig(r=2, lora_alpha=1, target_modules=targets, task_type=task_type, init_lora_weights=False)
    ).eval()


def adapters(model):
    return {name: module for name, module in model.get_base_model().named_modules() if isinstance(module, LoraLayer)}


@pytest.mark.parametrize("options", [{}, {"mixers": HYBRID}, ALL_STEPPED], ids=["gla", "hybrid", "stepped"])
def test_every_linear_layer_gets_an_adapter_that_counts(options):
    base, tokens = make_model(**options), make_tokens(2, 6)
    linear = {name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)} - {"lm_head"}
    model = with_lora(base)
    assert adapters(model).keys() == linear
    output = model(tokens, labels=tokens)
    output.loss.backward()
    for name, adapter in adapters(model).items():
        assert adapter.lora_A.default.weight.grad.any() and adapter.lora_B.default.weight.grad.any(), name
        adapter.enable_adapters(False)
        assert relative_error(model(tokens).logits, output.logits) > 1e-6, name
        adapter.enable_adapters(True)


@pytest.mark.parametrize(
    "targets", ["all-linear", ["down_proj"], ["gk_proj.0", "gk_proj.1", "o_proj"], ["lm_head"]], ids=str
)
@with_and_without_softmax
def test_adapters_merge_save_and_generate(mixers, targets, tmp_path):
    make_model(mixers=mixers).save_pretrained(tmp_path / "base")
    base, tokens = FLAForCausalLM.from_pretrained(tmp_path / "base").to(DEVICE), make_tokens(2, 6)
    before, model = base(tokens).logits, with_lora(base, targets)
    expected = model(tokens).logits
    assert relative_error(before, expected) > 1e-3
    assert torch.equal(model.generate(tokens, max_new_tokens=3), greedy_by_full_passes(model, tokens, 3))

    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    reloaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").to(DEVICE)
    assert_close(reloaded(tokens).logits, expected, EXACT)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(FLAForCausalLM.from_pretrained(tmp_path / "merged").to(DEVICE)(tokens).logits, expected, EXACT)


@pytest.mark.parametrize("reentrant", [False, True])
@with_and_without_softmax
def test_gradient_checkpointing_reaches_the_adapters_of_a_frozen_model(mixers, reentrant):
    model, tokens, calls = with_lora(make_model(mixers=mixers)).train(), make_tokens(1, 10), []
    call = {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(10, device=DEVICE)[None] % 6}
    expected = gradients(model, model(**call).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.get_base_model().model.layers[0].attn.register_forward_hook(lambda *_: calls.append(1))
    model(**call).loss.backward()
    assert len(calls) == 2
    assert_close(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]), expected, EXACT)


def test_a_classifier_trains_and_saves_its_head_with_the_adapters(tmp_path):
    base, tokens = make_model(kind=FLAForSequenceClassification, mixers=HYBRID), make_tokens(2, 6)
    model = with_lora(deepcopy(base), task_type="SEQ_CLS")
    model(tokens, labels=tokens[:, 0] % 2).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert relative_error(model.score.weight, base.score.weight) > LOSS
    model.save_pretrained(tmp_path)
    assert_close(PeftModel.from_pretrained(base, tmp_path)(tokens).logits, model(tokens).logits, EXACT)
