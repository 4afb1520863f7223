"""`patch` changes one instance, for as long as it is wanted, and leaves the ways to call that instance as they are."""

import inspect
import pickle
from copy import deepcopy
from types import MethodType

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.integrations import hub_kernels

from fla_layers import patch, unpatch
from tests.helpers import DEVICE, relative_error
from tests.integrations.support import (
    Oracle,
    assert_same,
    assert_same_gradients,
    both,
    config_of,
    randomised,
    stock_model,
    tokens,
)

two_families = pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
either_loss = pytest.mark.parametrize("return_logits", [True, False])


def attributes(model):
    return {name: dict(vars(module)) for name, module in model.named_modules()}


def run_packed(model, ids, **inputs):
    """Documents of 4 and 3 tokens. Without the patch, the second sees the first."""
    return model(ids, position_ids=torch.arange(7, device=DEVICE)[None] % 4, **inputs)


def assert_keeps_documents_apart(model, oracle):
    ids = tokens(1, 7)
    assert_same(run_packed(model, ids).logits[:, 4:], oracle(ids[:, 4:]).logits)


@two_families
def test_another_instance_with_the_same_config_is_untouched(name):
    model, ids = stock_model(name), tokens(1, 7)
    other = randomised(type(model)(model.config))
    assert other.config is model.config
    logits, config = run_packed(other, ids).logits, deepcopy(vars(model.config))
    before, classes = attributes(other), {type(x): dict(vars(type(x))) for x in model.modules()}
    run_packed(patch(model, return_logits=False), ids, labels=ids)
    assert attributes(other) == before and vars(model.config) == config
    assert {type(x): dict(vars(type(x))) for x in model.modules()} == classes
    assert torch.equal(run_packed(other, ids).logits, logits)


@pytest.mark.parametrize("name", ["qwen3_5_text-options", "mamba2"])
def test_the_weights_and_the_saved_files_stay_the_same(name, tmp_path):
    model, ids = stock_model(name), tokens(1, 7)
    model.save_pretrained(tmp_path / "stock")
    weights = [(key, id(x)) for key, x in model.state_dict(keep_vars=True).items()]
    run_packed(patch(model, return_logits=False), ids, labels=ids).loss.backward()
    model.generate(ids, max_new_tokens=2)
    model.save_pretrained(tmp_path / "patched")
    assert [(key, id(x)) for key, x in model.state_dict(keep_vars=True).items()] == weights
    stock, patched = ({x.name: x.read_bytes() for x in (tmp_path / kind).iterdir()} for kind in ("stock", "patched"))
    assert "model.safetensors" in stock and patched == stock


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "granitemoehybrid", "mamba2"])
def test_unpatch_restores_every_attribute(name):
    model, ids = stock_model(name), tokens(1, 7)
    logits, before = model(ids).logits, attributes(model)
    assert unpatch(model) is model and attributes(model) == before
    assert patch(model, return_logits=False) is model
    run_packed(model, ids, labels=ids)
    assert attributes(unpatch(model)) == before
    assert torch.equal(model(ids, labels=ids).logits, logits)


@two_families
def test_a_second_call_replaces_the_first(name):
    model, ids = stock_model(name), tokens(1, 7)
    oracle, before = Oracle(model), attributes(model)
    for return_logits in (False, True, False):
        output = patch(model, return_logits=return_logits)(ids, labels=ids)
        assert (output.logits is not None) == return_logits
        assert_same(output.loss, oracle(ids, labels=ids).loss, "loss")
    assert_keeps_documents_apart(model, oracle)
    assert attributes(unpatch(model)) == before


def loaded(name, folder):
    stock_model(name).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)


@two_families
def test_a_loaded_model_stays_patched_through_train_and_eval(name, tmp_path):
    """Newer releases load with `use_kernels`, and then replace forwards at each change of mode."""
    model, oracle = loaded(name, tmp_path), Oracle(stock_model(name))
    before = attributes(model)
    patch(patch(model))
    for is_training in (True, False):
        assert_keeps_documents_apart(model.train(is_training), oracle)
    assert attributes(unpatch(model)) == before


def test_a_refusal_leaves_a_loaded_model_and_its_own_forwards(tmp_path):
    model = loaded("qwen3_5_text", tmp_path)
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states
    before = attributes(model)
    with pytest.raises(ValueError, match="its forward has been replaced"):
        patch(model)
    assert attributes(model) == before


def test_kernels_from_the_hub_give_way_or_are_refused(tmp_path):
    model = loaded("qwen3_5_text", tmp_path)
    mixer, model._use_kernels = model.model.layers[0].linear_attn, True
    vars(mixer).update(forward=MethodType(lambda self, hidden_states, **_: hidden_states, mixer), _kernel_repo="any")
    if hasattr(model, "reset_kernels"):
        assert_keeps_documents_apart(patch(model), Oracle(stock_model("qwen3_5_text")))
    else:
        with pytest.raises(ValueError, match="use_kernels is True"):
            patch(model)


@pytest.mark.parametrize("is_hooked", [True, False])
def test_a_mixer_that_got_its_own_forward_back_cannot_leak(is_hooked):
    model, oracle = both("qwen3_5_text")
    mixer = model.model.layers[0].linear_attn
    del mixer.forward  # as `use_kernels = True` does where the Hub has no kernel
    add_hook_to_module(mixer, ModelHook()) if is_hooked else None
    with pytest.raises(RuntimeError, match="Qwen3_5GatedDeltaNet is new or has lost its patch"):
        run_packed(model, tokens(1, 7))
    assert_keeps_documents_apart(patch(model), oracle)


@pytest.mark.parametrize("is_patched_first", [True, False])
def test_accelerates_hooks_outlast_the_patch(is_patched_first):
    class Counting(ModelHook):
        def post_forward(self, module, output):
            calls.append(module)
            return output

    model, ids, calls = stock_model("mamba2"), tokens(1, 7), []
    oracle, logits, signature = Oracle(model), run_packed(model, ids).logits, inspect.signature(model.forward)
    hooked = [model.backbone.layers[0].mixer, model.backbone.norm_f, model.backbone, model]
    patch(model) if is_patched_first else None
    for module in hooked:
        add_hook_to_module(module, Counting())
    for _ in range(2):
        assert_keeps_documents_apart(model if is_patched_first and not calls else patch(model), oracle)
        assert "seq_idx" in inspect.signature(model.forward).parameters  # or Trainer would drop that column
    assert torch.equal(run_packed(unpatch(model), ids).logits, logits)
    assert calls == hooked * 3 and inspect.signature(model.forward) == signature
    remove_hook_from_module(model, recurse=True)
    assert all(module.forward == type(module).forward.__get__(module) for module in model.modules())


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(True)
    yield Accelerator(mixed_precision="bf16")
    AcceleratorState._reset_state(True)


def test_unpatch_and_patch_under_accelerates_autocast(accelerator):
    ids, stock = tokens(1, 7), accelerator.prepare(stock_model("mamba2"))
    model = accelerator.prepare(patch(stock_model("mamba2"), return_logits=False))
    assert "seq_idx" in inspect.signature(model.forward).parameters
    loss = run_packed(model, ids, labels=ids).loss
    assert torch.equal(run_packed(unpatch(model), ids, labels=ids).logits, run_packed(stock, ids).logits)
    assert [set(x) for x in attributes(model).values()] == [set(x) for x in attributes(stock).values()]
    for each in (model, stock):
        output = run_packed(patch(each, return_logits=False), ids, labels=ids)
        assert output.logits is None and output.loss == loss


def test_accelerate_can_take_its_autocast_off(accelerator):
    model, ids = stock_model("mamba2"), tokens(1, 7)
    oracle, before = Oracle(model), set(vars(model))
    model = accelerator.unwrap_model(accelerator.prepare(patch(model)), keep_fp32_wrapper=False)
    assert {"input_ids", "seq_idx"} < set(inspect.signature(model.forward).parameters)
    for each in (deepcopy(model), model):
        assert_keeps_documents_apart(each, oracle)
        assert set(vars(unpatch(each))) - before <= {"_is_accelerate_prepared"}
        assert_same(each(ids).logits, oracle(ids).logits)


def test_a_copy_under_accelerates_autocast_runs_on_its_own_weights(accelerator):
    model, ids = accelerator.prepare(patch(stock_model("mamba2"))), tokens(1, 7)
    twin, logits = deepcopy(model), run_packed(model, ids).logits
    model.lm_head.weight.data.zero_()
    assert torch.equal(run_packed(twin, ids).logits, logits)
    stock = accelerator.prepare(stock_model("mamba2"))
    assert torch.equal(run_packed(unpatch(twin), ids).logits, run_packed(stock, ids).logits)
    assert torch.equal(run_packed(patch(twin), ids).logits, logits)


@two_families
@pytest.mark.parametrize("copy", [deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
@pytest.mark.slow_if(lambda name, copy: (name == "mamba2") == (copy is deepcopy))
def test_a_copy_is_patched_and_independent(name, copy):
    (model, oracle), ids = both(name, return_logits=False), tokens(1, 7)
    twin = copy(model)
    for weight in unpatch(model).parameters():
        weight.data.zero_()
    ours, theirs = twin(ids, labels=ids), oracle(ids, labels=ids)
    (ours.loss + theirs.loss).backward()
    assert ours.logits is None and all(weight.grad is None for weight in model.parameters())
    assert_same_gradients(twin, oracle)
    assert_keeps_documents_apart(twin, oracle)
    options = dict(max_new_tokens=3, do_sample=False)
    assert torch.equal(twin.generate(ids, **options), oracle.generate(ids, **options, use_cache=False))
    assert [set(x) for x in attributes(unpatch(twin)).values()] == [set(x) for x in attributes(model).values()]


def bend(module, inputs, output):
    """No norm undoes this."""
    if torch.is_tensor(output):
        return output + output.sin() / 2
    if isinstance(output, tuple):
        return bend(module, inputs, output[0]), *output[1:]
    return type(output)(**{**output, "last_hidden_state": bend(module, inputs, output[0])})


@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "granitemoehybrid", "kimi_linear", "olmo_hybrid", "falcon_h1-options", "mamba2", "phi3"]
)
@pytest.mark.slow_if(lambda name: name != "qwen3_5_text")
@torch.no_grad()
def test_a_hook_on_any_one_module_has_its_effect(name):
    (model, oracle), ids = both(name), tokens(1, 5)
    plain, effective = oracle(ids).logits, []
    for path, module in list(model.named_modules())[1:]:
        with module.register_forward_hook(bend), oracle.model.get_submodule(path).register_forward_hook(bend):
            expected = oracle(ids, labels=ids)
            assert_same(model(ids).logits, expected.logits, path)
            in_chunks = model(ids, labels=ids, return_logits=False)
            assert in_chunks.logits is None
            assert_same(in_chunks.loss, expected.loss, f"loss with a hook on {path}")
        effective += [path] * (relative_error(expected.logits, plain) > 1e-3)
    assert {"lm_head", model.base_model_prefix} < set(effective) and len(effective) > 10


@two_families
@either_loss
@pytest.mark.slow_if(lambda name, return_logits: (name == "mamba2") != return_logits)
def test_hooks_on_all_modules_give_the_same_gradients(name, return_logits):
    (model, oracle), ids = both(name, return_logits), tokens(2, 6)
    for module in (*list(model.modules())[1:], *list(oracle.model.modules())[1:]):
        module.register_forward_hook(bend)
    (model(ids, labels=ids).loss + oracle(ids, labels=ids).loss).backward()
    assert_same_gradients(model, oracle)


def test_a_wrapper_around_the_decoder_counts_in_the_loss():
    (model, oracle), ids = both("qwen3_5_text", return_logits=False), tokens(1, 5)
    for decoder in (model.model, oracle.model.model):
        decoder.forward = lambda inner=decoder.forward, **inputs: bend(None, (), inner(**inputs))
    assert_same(model(ids, labels=ids).loss, oracle(ids, labels=ids).loss, "loss")


@two_families
def test_patch_calls_no_hook_draws_no_random_number_and_warns_of_no_slow_path(name, monkeypatch):
    def states():
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if DEVICE == "cuda" else ())]

    model, calls = stock_model(name), []
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: calls.append(module))
    monkeypatch.setattr(hub_kernels.logger, "warning_once", calls.append)
    before = states()
    patch(model, return_logits=False)
    assert not calls and all(map(torch.equal, states(), before))
    assert not any(module.training for module in model.modules())


@two_families
def test_a_model_on_the_meta_device_gets_its_weights_later(name):
    stock = stock_model(name)
    with torch.device("meta"), torch.no_grad():
        model = patch(AutoModelForCausalLM.from_config(config_of(name)), return_logits=False)
    assert all(weight.is_meta for weight in model.parameters())
    model.to_empty(device=DEVICE).eval().load_state_dict(stock.state_dict())
    for ours, theirs in zip(model.buffers(), stock.buffers(), strict=True):
        ours.copy_(theirs)
    assert_keeps_documents_apart(model, Oracle(stock))


@two_families
def test_a_model_without_a_head(name):
    model, ids = randomised(AutoModel.from_config(config_of(name))), tokens(1, 7)
    oracle = Oracle(model)
    ours = run_packed(patch(model), ids, output_hidden_states=True)
    theirs = oracle(ids[:, 4:], output_hidden_states=True)
    assert_same(ours.last_hidden_state[:, 4:], theirs.last_hidden_state)
    assert_same(torch.stack(ours.hidden_states)[:, :, 4:], torch.stack(theirs.hidden_states))


@pytest.mark.parametrize("name", ["qwen3_5_text", "zamba2"])
def test_a_classifier_on_padded_rows(name):
    model = randomised(AutoModelForSequenceClassification.from_config(config_of(name, num_labels=3)))
    oracle, labels = Oracle(model), torch.tensor([2, 0], device=DEVICE)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]], device=DEVICE)
    ids = tokens(2, 5) * mask
    ours = patch(model)(ids, attention_mask=mask, labels=labels)
    logits = torch.cat([oracle(row[row > 0][None]).logits for row in ids])
    assert_same(ours.logits, logits)
    (ours.loss + torch.nn.functional.cross_entropy(logits, labels)).backward()
    assert_same_gradients(model, oracle)


@two_families
@either_loss
def test_a_tuple_is_returned_on_request(name, return_logits):
    (model, oracle), ids = both(name, return_logits), tokens(2, 6)
    ours, theirs = (run(ids, labels=ids, use_cache=False, return_dict=False) for run in (model, oracle))
    assert type(ours) is tuple and len(theirs) == 2
    for found, expected in zip(ours, theirs[: 1 + return_logits], strict=True):
        assert_same(found, expected)


@two_families
@either_loss
@pytest.mark.slow_if(lambda name, return_logits: (name == "mamba2") == return_logits)
def test_packed_embeddings_in_the_place_of_ids(name, return_logits):
    (model, oracle), ids = both(name, return_logits), tokens(1, 7)
    x = torch.randn(1, 7, 32).to(DEVICE).requires_grad_()
    ours = run_packed(model, None, inputs_embeds=x, labels=ids).loss
    documents = zip(x.double().split(4, 1), ids.split(4, 1), strict=True)
    theirs = sum(oracle(inputs_embeds=part, labels=labels, num_items_in_batch=5).loss for part, labels in documents)
    assert_same(ours, theirs, "loss")
    assert_same(*(torch.autograd.grad(loss, x)[0] for loss in (ours, theirs)), "gradient")


@two_families
@either_loss
@pytest.mark.slow_if(lambda name, return_logits: (name == "mamba2") != return_logits)
def test_logits_to_keep_and_shift_labels(name, return_logits):
    (model, oracle), ids, targets = both(name, return_logits), tokens(2, 7), tokens(2, 7)
    targets[0, 1] = -100
    for kept, count in ((0, 7), (3, 3), (torch.tensor([0, 2, 3, 5], device=DEVICE), 4)):
        assert_same(model(ids, logits_to_keep=kept).logits, oracle(ids, logits_to_keep=kept).logits)
        labels = targets[:, :count].contiguous()
        for more in ({}, {"shift_labels": labels.flip(1)}):
            ours, theirs = (run(ids, labels=labels, logits_to_keep=kept, **more).loss for run in (model, oracle))
            assert_same(ours, theirs, f"loss with {kept} and {list(more)}")
            (ours + theirs).backward()
    assert_same_gradients(model, oracle)
