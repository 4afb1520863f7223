"""Each family against transformers' own code."""

from copy import deepcopy
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from fla_layers import patch
from fla_layers.integrations.patching import gated_attention
from fla_layers.integrations.patching.families import FAMILIES
from tests.helpers import DEVICE, relative_error
from tests.integrations.support import (
    EXPERTS,
    HYBRIDS,
    MODELS,
    ONE_OF_EACH_RECURRENCE,
    QWEN,
    Oracle,
    assert_same,
    assert_same_gradients,
    both,
    model_type,
    randomised,
    stock_model,
    tokens,
)

VISION_MODELS = {"qwen3_5": QWEN, "qwen3_5_moe": QWEN | EXPERTS}


def test_every_family_is_tested():
    assert {*map(model_type, MODELS), *VISION_MODELS} == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_tokens(name):
    model, oracle = both(name)
    ids = tokens(2, 70 if name in ONE_OF_EACH_RECURRENCE else 11)
    ours, theirs = model.train()(ids, labels=ids), oracle(ids, labels=ids)
    assert_same(ours.logits, theirs.logits)
    assert_same(ours.loss, theirs.loss, "loss")
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(model, oracle)

    model.zero_grad()
    in_chunks = model(ids, labels=ids, return_logits=False)
    assert in_chunks.logits is None
    assert_same(in_chunks.loss, theirs.loss, "loss")
    in_chunks.loss.backward()
    assert_same_gradients(model, oracle)

    options = dict(
        max_new_tokens=4, min_new_tokens=4, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    ours = model.eval().generate(ids[:, :2], **options)
    theirs = oracle.generate(ids[:, :2], use_cache=False, **options)  # some of transformers' own steps are wrong
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("name", [*(name for name in HYBRIDS if "-" not in name), "llama", "phi3"])
def test_no_norm_or_swiglu_is_left_to_transformers(name):
    model = patch(stock_model(name))
    for path, module in model.named_modules():
        if name.startswith("qwen3") and path.endswith(("q_norm", "k_norm")):
            continue  # the next test's
        activation = type(getattr(module, "act_fn", None) or getattr(module, "activation", None)).__name__
        is_swiglu = type(module).__name__.endswith("MLP") and activation.startswith("SiLU")
        if is_swiglu or type(module).__name__.endswith(("RMSNorm", "KimiLinearForgetGate")):
            assert "forward" in vars(module), type(module)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_qwens_attention_fuses_its_norms_unless_they_have_hooks(name, monkeypatch):
    (model, oracle), ids, fused = both(name), tokens(1, 5), mock.Mock(wraps=gated_attention.normed_rotary)
    monkeypatch.setattr(gated_attention, "normed_rotary", fused)
    model(ids)
    assert fused.call_count == 2
    for hooked in (model, oracle.model):
        hooked.model.layers[1].self_attn.k_norm.register_forward_hook(lambda _, args, output: -output)
    assert_same(model(ids).logits, oracle(ids).logits)
    assert fused.call_count == 2


@pytest.mark.parametrize("name", ["mamba2", "granitemoehybrid"])
def test_the_limits_of_a_step_hold_for_single_tokens_too(name):
    model, oracle = both(name, time_step_limit=(0.5, 0.8))
    ids = tokens(1, 3)
    output = model.generate(ids, max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    assert_same(torch.stack(output.logits, 1), oracle(output.sequences).logits[:, 2:-1])


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "qwen3_next"])
@pytest.mark.parametrize("return_logits", [True, False])
def test_the_routers_loss_is_added(name, return_logits):
    model, oracle = both(name, return_logits, output_router_logits=True, router_aux_loss_coef=0.5)
    ids = tokens(2, 9)
    ours, theirs = (run(ids, labels=ids, num_items_in_batch=40) for run in (model, oracle))
    assert theirs.aux_loss > 0
    assert_same(ours.loss, theirs.loss, "loss")
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(model, oracle)


def test_the_z_loss_is_added():
    model, oracle = both("bamba", z_loss_coefficient=0.1)
    ids = tokens(2, 9)
    assert_same(model(ids, labels=ids).loss, oracle(ids, labels=ids).loss, "loss")


@pytest.mark.parametrize("name", ["qwen3_5_text", "olmo_hybrid", "kimi_linear", "mamba2"])
def test_steep_decays_and_repeated_tokens(name):
    model = stock_model(name)
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("A_log"):
            weight.data.view(-1).copy_(torch.linspace(-6, 4.9, weight.numel()))
    oracle, ids = Oracle(model), torch.full((1, 130), 7, device=DEVICE)
    ours = patch(model)(ids, labels=ids.roll(1) + 1)
    assert_same(ours.logits, oracle(ids).logits)
    ours.loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "falcon_h1-options", "mamba2"])
@pytest.mark.parametrize("mode", ["bfloat16", "float16", "autocast"])
@pytest.mark.slow_if(lambda name, mode: name != "qwen3_5_text" and (mode == "float16") != (name == "mamba2"))
@pytest.mark.slow_if(lambda name, mode: (name, mode) in [("kimi_linear", "bfloat16"), ("qwen3_5_text", "float16")])
def test_half_precision_is_no_worse_than_transformers_own(name, mode):
    """On one batch, a few tokens make the ratio of the gradients' errors anything from 0.3 to 2.5."""
    stock = stock_model(name, **{"mlp_layer_types": ["dense"] * 2} if name == "kimi_linear" else {})
    stock = stock if mode == "autocast" else stock.to(getattr(torch, mode))
    oracle, patched = Oracle(stock), patch(deepcopy(stock), return_logits=False)

    def results(run, model, ids):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "autocast" and run is model):
            logits, loss = run(ids).logits, run(ids, labels=ids).loss
        (256 * loss).backward()  # float16 is trained with a loss scale
        return logits, torch.cat([x.grad.flatten() for x in model.parameters()])

    ratios = []
    for ids in tokens(9, 2, 24):
        exact, theirs, ours = (results(*x, ids) for x in ((oracle, oracle.model), (stock, stock), (patched, patched)))
        assert ours[0].dtype == theirs[0].dtype
        ratios.append(
            [relative_error(a, c) / relative_error(b, c) for a, b, c in zip(ours, theirs, exact, strict=True)]
        )
    assert (torch.tensor(ratios).median(0).values < 1.5).all(), ratios


@pytest.mark.parametrize("kind", VISION_MODELS)
def test_the_text_side_of_a_vision_model(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the image's patches would get TF32
    vision = dict(
        depth=1, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=2, temporal_patch_size=1,
        out_hidden_size=32, num_position_embeddings=16,
    )  # fmt: skip
    special = dict(image_token_id=60, video_token_id=59, vision_start_token_id=58, vision_end_token_id=57)
    config = AutoConfig.for_model(kind, text_config=VISION_MODELS[kind], vision_config=vision, **special)
    model = randomised(AutoModelForImageTextToText.from_config(config))
    oracle, ids = Oracle(model), torch.tensor([[5, 58, 60, 60, 60, 60, 57, 9, 8]], device=DEVICE)
    image = dict(
        pixel_values=torch.randn(16, 12).to(DEVICE), image_grid_thw=torch.tensor([[1, 4, 4]], device=DEVICE),
        mm_token_type_ids=(ids == 60).long(),
    )  # fmt: skip
    patch(model, return_logits=False)
    ours, theirs = model(ids, labels=ids, **image), oracle(ids, labels=ids, **image)
    assert_same(ours.loss, theirs.loss, "loss")
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(model, oracle)

    options = dict(max_new_tokens=10, min_new_tokens=10, return_dict_in_generate=True, output_logits=True, **image)
    ours, theirs = model.generate(ids, **options), oracle.generate(ids, **options)
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))

    text, positions = tokens(1, 7) % 50, torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=DEVICE)
    for marks in (positions, positions.expand(3, 1, 7), positions.expand(4, 1, 7)):
        assert_same(model(text, position_ids=marks).logits[:, 3:], oracle(text[:, 3:]).logits)
