import gc
import pickle
from functools import partial

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from fla_layers import shared_prefix_logprobs
from fla_layers.models.shared_prefix import CannotSharePrefixes
from fla_layers.models.shared_prefix import tree as tree_module
from tests.helpers import DEVICE, TOLERANCE, assert_close, relative_error
from tests.models.oracle import document_logits
from tests.models.shared_prefix.support import (
    MODELS,
    SHAPES_OF_TREES,
    assert_same_as_plain_batch,
    both_kinds,
    counting_tokens,
    distinct_prefixes,
    left_padded,
    llama_style,
    named_gradients,
    ours,
    plain_logprobs,
    random_rows,
)
from tests.models.support import HYBRID, VOCAB_SIZE, gradients, make_model

pytestmark = pytest.mark.usefixtures("every_prefix_a_level")

BATCH = left_padded(random_rows(0))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("min_saved", [1, 12, 64])
def test_random_trees_give_the_plain_batchs_results(monkeypatch, name, min_saved):
    monkeypatch.setattr(tree_module, "MIN_SAVED_TOKENS", min_saved)
    model = MODELS[name]().train()
    for seed in range(3):
        assert_same_as_plain_batch(model, *left_padded(random_rows(seed + min_saved)), chunk_size=5 + 20 * seed)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_hybrid_equals_the_oracle_on_prefixes_longer_than_a_chunk(backend):
    model, rows = ours(mixers=HYBRID, backend=backend), random_rows(4, count=4, longest_piece=70)
    input_ids, mask = left_padded(rows)
    weights = {name: weight.detach().double().cpu().requires_grad_() for name, weight in model.named_parameters()}
    expected = []
    for row in rows:
        tokens = torch.tensor(row)
        logits = document_logits(weights, tokens, [{"use_short_conv": True}, {}])
        scores = logits[:-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
        expected.append(F.pad(scores, (mask.shape[1] - len(row), 0)))
    actual, expected = shared_prefix_logprobs(model, input_ids, mask), torch.stack(expected)
    assert_close(actual, expected, TOLERANCE[torch.float32])
    upstream = torch.randn_like(actual)
    (expected * upstream.cpu()).sum().backward()
    for name, gradient in named_gradients(model, (actual * upstream).sum()).items():
        assert_close(gradient, weights[name].grad, TOLERANCE[torch.float32], name)


@both_kinds
@pytest.mark.parametrize("min_saved", [1, 64])
@pytest.mark.parametrize("rows", SHAPES_OF_TREES)
def test_each_token_of_the_tree_meets_each_matrix_once(monkeypatch, name, min_saved, rows):
    monkeypatch.setattr(tree_module, "MIN_SAVED_TOKENS", min_saved)
    model, batch = MODELS[name](), left_padded(rows)
    assert_same_as_plain_batch(model, *batch)
    matrices = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)]
    with counting_tokens(*matrices) as counts:
        shared_prefix_logprobs(model, *batch)
    assert [count for count in counts if count] == [len(distinct_prefixes(rows))] * len(matrices)


class OtherMixer(nn.Module):
    """Has the common call and a cache, but is nothing that the walk knows."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.new_cache = layer, layer.new_cache

    def forward(self, x, attention_mask=None, cu_seqlens=None, cache=None):
        assert cache is None or type(cache) is type(self.new_cache())
        return self.layer(x, attention_mask, cu_seqlens, cache)


def test_any_mixer_with_a_cache_can_be_walked():
    model = MODELS["hybrid"]().train()
    model.model.layers[1].attn = OtherMixer(model.model.layers[1].attn)
    assert_same_as_plain_batch(model, *BATCH)


@both_kinds
def test_padding_may_lie_anywhere(name):
    rows = [[1, 2, 3, 4, 0, 0], [0, 1, 2, 3, 5, 0], [1, 2, 0, 0, 3, 5], [0] * 6, [0, 0, 0, 0, 0, 1]]
    model, input_ids = MODELS[name](), torch.tensor(rows, device=DEVICE)
    actual = shared_prefix_logprobs(model, input_ids.int(), input_ids != 0)
    one, two = (plain_logprobs(model, *left_padded([row]))[0] for row in ([1, 2, 3, 4], [1, 2, 3, 5]))
    expected = torch.zeros_like(actual)
    expected[0, :3], expected[1, 1:4], expected[2, [0, 3, 4]] = one, two, two
    assert_close(actual, expected, TOLERANCE[torch.float32])
    assert torch.equal(actual == 0, expected == 0)


def test_a_sliding_window_takes_padding_at_both_ends_but_not_between():
    model, input_ids = MODELS["mistral with window"](), F.pad(BATCH[0], (0, 2))
    assert_same_as_plain_batch(model, input_ids, input_ids != 0)
    input_ids[:, -1] = 1
    with pytest.raises(CannotSharePrefixes, match="sliding window would count"):
        shared_prefix_logprobs(model, input_ids, input_ids != 0)


@both_kinds
def test_without_a_mask_every_token_is_real(name):
    model = MODELS[name]()
    with torch.inference_mode():
        actual = shared_prefix_logprobs(model, BATCH[0], temperature=0.7)
    expected = plain_logprobs(model, BATCH[0], torch.ones_like(BATCH[0]), temperature=0.7)
    assert_close(actual, expected, TOLERANCE[torch.float32])


def test_a_float64_model_keeps_its_precision():
    model = make_model(mixers=HYBRID, backend="torch")
    assert_close(shared_prefix_logprobs(model, *BATCH), plain_logprobs(model, *BATCH), TOLERANCE[torch.float64])


@both_kinds
def test_logits_exist_for_a_chunk_at_a_time(name):
    model, sizes = MODELS[name](), []

    def note(tensor):
        if tensor.data_ptr() != model.lm_head.weight.data_ptr():
            sizes.append(tensor.shape[-1:])
        return tensor

    with counting_tokens(model.lm_head) as counts:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logprobs = shared_prefix_logprobs(model, *BATCH, chunk_size=4)
        logprobs.sum().backward()
    assert max(counts) == 4
    assert sizes and (VOCAB_SIZE,) not in sizes


def test_by_default_a_long_batch_has_an_eighth_of_its_logits_at_a_time():
    model, input_ids = llama_style(), torch.arange(1, 41, device=DEVICE)[:, None].expand(40, 100)
    floor = 1024 if DEVICE == "cuda" else 256
    with counting_tokens(model.lm_head) as counts:
        shared_prefix_logprobs(model, input_ids)
    assert max(counts) == max(500, floor)


@both_kinds
@pytest.mark.parametrize("kept", [1, 3, 5])
def test_only_the_kept_columns_get_logits(name, kept):
    stem = [*range(1, 10)]
    rows = [[*stem, 20, 21, 22], [*stem, 20, 23, 0], [*stem, 24, 0, 0], [0] * 10 + [5, 6], [*stem[:6], *[0] * 6]]
    model, input_ids = MODELS[name](), torch.tensor(rows, device=DEVICE)
    with counting_tokens(model.lm_head) as counts:
        actual = shared_prefix_logprobs(model, input_ids, input_ids != 0, logits_to_keep=kept, chunk_size=4)
    assert sum(counts) == {1: 2, 3: 7, 5: 9}[kept]
    expected = plain_logprobs(model, input_ids, (input_ids != 0).long())[:, -kept:]
    assert_close(actual, expected, TOLERANCE[torch.float32])
    assert_close(*(gradients(model, x.sin().sum()) for x in (actual, expected)), TOLERANCE[torch.float32])


def test_kept_columns_of_padding_give_every_weight_a_zero_gradient():
    model, input_ids = llama_style(), F.pad(BATCH[0], (0, 2))
    logprobs = shared_prefix_logprobs(model, input_ids, input_ids != 0, logits_to_keep=2)
    assert logprobs.shape == (len(input_ids), 2) and not logprobs.any()
    assert not any(gradient.any() for gradient in named_gradients(model, logprobs.sum()).values())


@both_kinds
@pytest.mark.parametrize("temperature", [1.0, 0.01])
def test_entropy_is_that_of_the_plain_batch(name, temperature):
    model, (input_ids, mask) = MODELS[name]().double(), BATCH
    logits = model(input_ids=input_ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    expected = torch.distributions.Categorical(logits=logits[:, :-1] / temperature).entropy() * mask[:, :-1]
    score = partial(shared_prefix_logprobs, model, *BATCH, temperature=temperature, chunk_size=9)
    logprobs, actual = score(return_entropy=True)
    assert torch.equal(logprobs, score())
    assert_close(actual, expected, TOLERANCE[torch.float32])
    assert_close(*(gradients(model, x.sin().sum()) for x in (actual, expected)), TOLERANCE[torch.float32])
    with torch.no_grad():
        assert_close(score(return_entropy=True)[1], actual, TOLERANCE[torch.float64])


def checkpoint_from_outside(model):
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(block)


@both_kinds
@pytest.mark.parametrize(
    "enable",
    [
        lambda model: model.gradient_checkpointing_enable(),
        lambda model: model.gradient_checkpointing_enable({"use_reentrant": True}),
        checkpoint_from_outside,
    ],
    ids=["own", "reentrant", "wrapped"],
)
def test_checkpointed_trees_and_a_plain_batch_share_one_backward_pass(name, enable):
    model, other = MODELS[name]().train(), left_padded(random_rows(1))
    model.config.use_cache, implementation = False, model.config._attn_implementation
    expected = gradients(model, sum(plain_logprobs(model, *batch).sin().sum() for batch in (BATCH, other, other)))
    enable(model)
    with counting_tokens(model.model.layers[0].mlp) as runs:
        parts = [shared_prefix_logprobs(model, *BATCH), plain_logprobs(model, *other)]
        parts.append(shared_prefix_logprobs(model, *other))
        pickle.dumps(next(module for module in model.modules() if hasattr(module, "q_proj")))
        sum(part.sin().sum() for part in parts).backward()
    assert len(runs) == 6
    assert_close(
        torch.cat([weight.grad.flatten() for weight in model.parameters()]), expected, TOLERANCE[torch.float32]
    )
    assert model.config._attn_implementation == implementation
    del parts
    gc.collect()
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_selective_checkpointing_may_keep_the_ops_that_make_the_shared_tables():
    model = make_model(mixers=["cascade"], backend="torch").train()
    expected = gradients(model, plain_logprobs(model, *BATCH).sin().sum())
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    actual = gradients(model, shared_prefix_logprobs(model, *BATCH).sin().sum())
    assert_close(actual, expected, TOLERANCE[torch.float64])


def test_checkpointed_blocks_may_have_compiled_mixers():
    model, batch = make_model(mixers=HYBRID, backend="torch", use_short_conv=False).train(), left_padded([[1, 2, 3]])
    expected = gradients(model, plain_logprobs(model, *batch).sin().sum())
    for block in model.model.layers:
        block.attn.compile(backend="eager")
    model.gradient_checkpointing_enable()
    actual = gradients(model, shared_prefix_logprobs(model, *batch).sin().sum())
    assert_close(actual, expected, TOLERANCE[torch.float64])


@both_kinds
def test_without_checkpointing_no_hook_outlives_the_call(name):
    model = MODELS[name]()
    gc.disable()
    try:
        logprobs = shared_prefix_logprobs(model, *BATCH)
        assert logprobs.requires_grad
        assert not any(module._forward_pre_hooks for module in model.modules())
    finally:
        gc.enable()


@both_kinds
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_learns_as_from_the_plain_batch(name, checkpointing):
    model = MODELS[name]()
    if checkpointing:
        model.gradient_checkpointing_enable()
    targets = ["q_proj", "k_proj", "v_proj", "down_proj", "lm_head"]
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False))
    assert_same_as_plain_batch(model.train(), *BATCH)
    with model.disable_adapter(), torch.no_grad():
        assert_close(shared_prefix_logprobs(model, *BATCH), plain_logprobs(model, *BATCH), TOLERANCE[torch.float32])


@both_kinds
@pytest.mark.parametrize("as_accelerate_does", [False, True])
def test_autocast_is_as_accurate_as_on_the_plain_batch(name, as_accelerate_does):
    model = MODELS[name]().train()
    model.gradient_checkpointing_enable()
    exact = plain_logprobs(model, *BATCH)
    exact_gradients = gradients(model, exact.sum())
    autocast = torch.autocast(DEVICE, torch.bfloat16)
    if as_accelerate_does:
        model.forward = convert_outputs_to_fp32(autocast(model.forward))
    dtypes, errors = set(), []
    model.lm_head.register_forward_hook(lambda _, args, logits: dtypes.add(logits.dtype))
    for logprobs_of in (shared_prefix_logprobs, plain_logprobs):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=not as_accelerate_does):
            result = logprobs_of(model, *BATCH)
        assert result.dtype == torch.float32
        errors.append([relative_error(result, exact), relative_error(gradients(model, result.sum()), exact_gradients)])
    assert dtypes == {torch.bfloat16}
    assert all(shared < 2 * plain for shared, plain in zip(*errors, strict=True)), errors


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
        ("gpt2", {"attn_pdrop": 0.0}),
    ],
)
def test_a_models_own_last_steps_apply(model_type, options):
    assert_same_as_plain_batch(llama_style(model_type, **options), *BATCH)


def test_a_compiled_model_runs_as_the_one_inside():
    model = llama_style()
    assert torch.equal(shared_prefix_logprobs(torch.compile(model), *BATCH), shared_prefix_logprobs(model, *BATCH))


def with_logits_changed(change):
    model = llama_style()

    def forward(position_ids=None, logits_to_keep=0, **inputs):
        output = type(model).forward(model, position_ids=position_ids, **inputs)
        output["logits"] = change(model, output.logits)
        return output

    model.forward = forward
    return model


def with_a_hook(change):
    model = llama_style()
    model.register_forward_hook(lambda _, args, output: setattr(output, "logits", change(output.logits)))
    return model


def with_a_layer_of_its_own():
    model = llama_style()
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: llama_style(attention_dropout=0.1).train(), "attention dropout"),
        (lambda: llama_style("roberta", is_decoder=True), "positions start after the pad id"),
        (with_a_layer_of_its_own, "only 1 of its 2 layers"),
        (lambda: with_logits_changed(lambda _, logits: logits.clamp_(-9, 9)), "more than a scale and a soft cap"),
        (lambda: with_logits_changed(lambda _, logits: logits[..., :-1]), "more than a scale and a soft cap"),
        (lambda: with_logits_changed(lambda model, logits: model.lm_head(logits)), "output layer once"),
        (lambda: with_logits_changed(lambda model, logits: logits * model.model.norm.weight[0]), "trainable weights"),
        (lambda: with_a_hook(lambda logits: logits / 2), "a hook or a wrapper changes its logits"),
        (lambda: with_a_hook(lambda logits: logits.div_(2)), "a hook or a wrapper changes its logits"),
        (lambda: get_peft_model(ours(), PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)), "virtual tokens"),
    ],
)
def test_models_are_refused_and_left_as_they_were(make, words):
    model = make()
    before = model.config._attn_implementation
    with pytest.raises(CannotSharePrefixes, match=words):
        shared_prefix_logprobs(model, *BATCH)
    assert model.config._attn_implementation == before
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("input_ids", "mask", "options", "words"),
    [
        ([[1, 2]], [[0, 0]], {}, "attention_mask is all zeros"),
        ([[1, 2]], [[1, 2]], {}, "attention_mask holds 2"),
        ([[1, VOCAB_SIZE]], None, {}, f"input_ids holds {VOCAB_SIZE}, expected ids below"),
        ([[1, 2]], None, {"temperature": 0}, "temperature is 0"),
        ([[1, 2]], None, {"chunk_size": 0}, "chunk_size is 0"),
        ([[1, 2]], None, {"logits_to_keep": 0}, "logits_to_keep is 0"),
        ([[1, 2]], None, {"logits_to_keep": 2}, "logits_to_keep is 2, expected less than the 2 columns"),
    ],
)
def test_bad_arguments_are_named(input_ids, mask, options, words):
    batch = (None if x is None else torch.tensor(x, device=DEVICE) for x in (input_ids, mask))
    with pytest.raises(ValueError, match=words):
        shared_prefix_logprobs(ours(), *batch, **options)


def test_gemma_4_with_layers_that_share_keys_and_values():
    sizes = {"global_head_dim": 16, "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8}
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    model = llama_style("gemma4_text", sliding_window=5, **sizes, **layers)
    assert_same_as_plain_batch(model, *BATCH)
