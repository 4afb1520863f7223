import warnings
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from fla_layers import (
    FLAConfig,
    FLAForCausalLM,
    FLAForSequenceClassification,
    FLAModel,
    shared_prefix_generate,
    shared_prefix_logprobs,
)
from tests.helpers import DEVICE, assert_close, relative_error
from tests.layers.sparse.support import randomise
from tests.models.support import (
    EXACT,
    LOSS,
    TINY,
    gradients,
    greedy_by_full_passes,
    left_padded,
    make_model,
    make_tokens,
)
from tests.models.support import SPARSE_MIXERS as MIXERS

ALL = {"mixers": ["gla", *MIXERS.values()], "num_hidden_layers": 5}
INDEXED = {"mixers": [MIXERS["csa"], MIXERS["msa"]], "indexer_loss_weight": 0.7}
every_mixer = pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)


def indexer_weights(model):
    return [weight for name, weight in model.named_parameters() if "indexer" in name]


def language_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def branching_batch():
    """Rows that part inside a block and at its end. One is left-padded, and two are equal."""
    tokens = make_tokens(5, 19)
    tokens[1:, :6], tokens[2, :12], tokens[3] = tokens[0, :6], tokens[0, :12], tokens[0]
    tokens[4] = F.pad(tokens[1, :-3], (3, 0))
    return tokens, (tokens != 0).long()


@every_mixer
def test_greedy_generation_of_a_padded_batch_equals_full_passes_of_each_row(mixer):
    model, batch = make_model(mixers=[mixer]), left_padded(2, 14)
    output = model.generate(**batch, max_new_tokens=7)
    for row, start in enumerate((4, 0)):
        assert torch.equal(
            output[row, start:], greedy_by_full_passes(model, batch["input_ids"][None, row, start:], 7)[0]
        )


@every_mixer
def test_beam_search_equals_that_without_a_cache(mixer):
    model, options = make_model(mixers=[mixer]), left_padded(2, 14) | {"num_beams": 3, "max_new_tokens": 6}
    assert torch.equal(model.generate(**options), model.generate(**options, use_cache=False))


@every_mixer
def test_wrong_guesses_are_taken_back(mixer):
    model, prompt = make_model(mixers=[mixer]), make_tokens(1, 5).repeat(1, 3)
    expected, assistant = greedy_by_full_passes(model, prompt, 7), deepcopy(model)
    assistant.lm_head.weight.data += 0.1 * torch.randn(assistant.lm_head.weight.shape).to(DEVICE)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    assert torch.equal(model.generate(prompt, max_new_tokens=7, prompt_lookup_num_tokens=5), expected)
    assert torch.equal(model.generate(prompt, max_new_tokens=7, assistant_model=assistant), expected)


@every_mixer
def test_shared_prefix_generation_equals_the_plain_batch(mixer):
    model, batch = make_model(mixers=[mixer]), branching_batch()
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    shared = shared_prefix_generate(model, *batch, **options)
    plain = model.generate(batch[0], attention_mask=batch[1], **options)
    assert torch.equal(shared.sequences, plain.sequences)
    assert_close(torch.stack(shared.logits), torch.stack(plain.logits), LOSS)


@every_mixer
def test_shared_prefix_logprobs_equal_the_plain_batch(mixer):
    model, (tokens, mask) = make_model(mixers=[mixer]), branching_batch()
    for weight in indexer_weights(model):
        weight.requires_grad_(False)
    plain = -F.cross_entropy(model(tokens, mask).logits[:, :-1].mT, tokens[:, 1:], reduction="none") * mask[:, :-1]
    shared = shared_prefix_logprobs(model, tokens, mask)
    assert_close(shared, plain, EXACT)
    assert_close(gradients(model, shared.square().sum()), gradients(model, plain.square().sum()), EXACT)


def test_a_saved_model_keeps_its_weights_and_options_but_not_the_warmup(tmp_path):
    model, tokens = randomise(make_model(**ALL, indexer_loss_weight=0.7)), make_tokens(2, 20)
    expected = model(tokens).logits
    model.set_dense_warmup(True)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.config.indexer_loss_weight == 0.7
    assert_close(loaded(tokens).logits, expected, EXACT)


def test_initialising_after_meta_gives_every_weight_its_start():
    with torch.device("meta"):
        model = FLAForCausalLM(FLAConfig(**TINY | {"num_hidden_layers": 4}, mixers=list(MIXERS.values())))
    model.to_empty(device=DEVICE)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(torch.nan)
    model.init_weights()
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith(("sinks", "position_bias", ".q_norm.weight", ".k_norm.weight")):
            assert (weight == 0).all(), name
        elif "norm" in name:
            assert (weight == 1).all(), name
        else:
            assert weight.std().item() == pytest.approx(TINY["initializer_range"], rel=0.2), name


def test_only_the_training_loss_includes_the_indexers():
    model, tokens = make_model(**INDEXED), make_tokens(2, 20)
    evaluated = model(tokens, labels=tokens)
    assert_close(evaluated.loss, language_loss(evaluated.logits, tokens), LOSS)
    assert evaluated.indexer_loss is None

    # The last token has no label, so it is left out of both losses.
    inputs = model(tokens[:, :-1], output_hidden_states=True).hidden_states[:-1]
    blocks = zip(model.model.layers, inputs, strict=True)
    indexers = sum(block.attn(block.attn_norm(x), return_indexer_loss=True)[1] for block, x in blocks)
    trained = model.train()(tokens, labels=tokens, return_indexer_loss=True)
    assert indexers > 0.1
    assert_close(trained.indexer_loss, indexers, EXACT)
    assert_close(trained.loss, evaluated.loss + 0.7 * indexers, LOSS)
    assert_close(model(tokens, shift_labels=F.pad(tokens[:, 1:], (0, 1), value=-100)).loss, trained.loss, LOSS)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_micro_batches_give_the_gradients_of_the_joint_batch(padding):
    model, tokens = make_model(**INDEXED).train(), make_tokens(2, 30)
    labels, mask = tokens.clone(), torch.ones_like(tokens)
    # After left padding, the first label is scored on a masked token.
    unlabelled = slice(4, None) if padding == "right" else slice(27)
    labels[0, unlabelled], mask[0, unlabelled] = -100, padding == "none"
    assert (labels[:, 1:] != -100).sum(1).tolist() == [3, 29]
    joint = model(tokens, mask, labels=labels).loss
    parts = sum(model(tokens[[i]], mask[[i]], labels=labels[[i]], num_items_in_batch=32).loss for i in range(2))
    assert_close(parts, joint, LOSS)
    found, expected = (torch.autograd.grad(loss, list(model.parameters())) for loss in (parts, joint))
    for (name, _), gradient, wanted in zip(model.named_parameters(), found, expected, strict=True):
        assert_close(gradient, wanted, LOSS, name)


def test_a_loss_mask_narrows_the_labelled_positions_and_keeps_accumulation_exact():
    model, tokens = make_model(**INDEXED).train(), make_tokens(2, 30)
    mask = torch.arange(30, device=DEVICE) < torch.tensor([[12], [30]], device=DEVICE)
    joint = model(tokens, labels=tokens, indexer_loss_mask=mask).loss
    parts = [
        model(x, labels=x, indexer_loss_mask=m, num_items_in_batch=58).loss
        for x, m in zip(tokens[:, None], mask[:, None], strict=True)
    ]
    assert_close(sum(parts), joint, LOSS)
    assert joint < model(tokens, labels=tokens).loss
    with pytest.raises(TypeError, match="indexer_loss_mask must be a tensor"):
        model(tokens, indexer_loss_mask=mask.tolist())


def test_packed_documents_train_like_separate_ones():
    model, documents = make_model(**ALL).train(), make_tokens(2, 18)
    labels = F.pad(documents[:, 1:], (1, 0), value=-100)
    positions = torch.arange(36, device=DEVICE)[None] % 18
    packed = model(documents.view(1, -1), position_ids=positions, labels=labels.view(1, -1)).loss
    assert_close(gradients(model, packed), gradients(model, model(documents, labels=labels).loss), LOSS)


@pytest.mark.parametrize("time", [2, 20])
def test_every_weight_gets_a_gradient(time):
    """DDP waits for all of them, also when the input is shorter than a block."""
    model, tokens = make_model(**ALL).train(), make_tokens(2, time)
    model(tokens, labels=tokens).loss.backward()
    for name, weight in model.named_parameters():
        assert weight.grad is not None and weight.grad.isfinite().all(), name
        assert time == 2 or weight.grad.any(), name


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_keeps_the_gradients(reentrant):
    model, batch, calls = make_model(**ALL).train(), left_padded(2, 20), []
    expected = gradients(model, model(**batch, labels=batch["input_ids"]).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[-1].attn.register_forward_pre_hook(lambda *_: calls.append(1))
    model(**batch, labels=batch["input_ids"]).loss.backward()
    assert len(calls) == 2
    assert_close(torch.cat([weight.grad.flatten() for weight in model.parameters()]), expected, EXACT)


@pytest.mark.parametrize("lora", [False, True])
def test_frozen_indexers_add_no_loss_and_no_warning(lora):
    model, tokens = make_model(**INDEXED), make_tokens(2, 20)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["o_proj", "o_b_proj"], task_type="CAUSAL_LM"))
    else:
        for weight in indexer_weights(model):
            weight.requires_grad_(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*indexer")
        output = model.train()(tokens, labels=tokens)
    assert_close(output.loss, language_loss(output.logits, tokens), LOSS)


def test_adapters_on_every_linear_layer_all_learn():
    config = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model, tokens = get_peft_model(make_model(**INDEXED), config).train(), make_tokens(2, 20)
    model(tokens, labels=tokens).loss.backward()
    assert any(weight.requires_grad for weight in indexer_weights(model))
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


def test_the_classifier_trains_its_indexers():
    model, batch = make_model(kind=FLAForSequenceClassification, **INDEXED), left_padded(2, 20)
    labels = torch.tensor([0, 1], device=DEVICE)
    evaluated, indexers = model(**batch, labels=labels), model.model(**batch, return_indexer_loss=True).indexer_loss
    assert_close(evaluated.loss, F.cross_entropy(evaluated.logits, labels), EXACT)
    assert_close(model(**batch, return_indexer_loss=True).indexer_loss, indexers, EXACT)
    loss = model.train()(**batch, labels=labels).loss
    assert_close(loss, evaluated.loss + 0.7 * indexers, EXACT)
    assert all(gradient.any() for gradient in torch.autograd.grad(loss, indexer_weights(model)))


def test_the_dense_warmup_equals_selecting_everything():
    model, tokens = make_model(**INDEXED), make_tokens(2, 20)
    unlimited = make_model(mixers=[mixer | {"top_k": 5} for mixer in INDEXED["mixers"]])
    unlimited.load_state_dict(model.state_dict())
    sparse, dense = model(tokens).logits, unlimited(tokens).logits
    assert relative_error(sparse, dense) > 0.01
    for setting, expected in ((True, dense), (False, sparse)):
        model.set_dense_warmup(setting)
        assert_close(model(tokens).logits, expected, EXACT)
    with pytest.raises(TypeError, match="dense"):
        model.set_dense_warmup("yes")
    with pytest.raises(ValueError, match="no mixer has an indexer"):
        make_model(mixers=[MIXERS["na"], MIXERS["hca"]]).set_dense_warmup(True)


@pytest.mark.parametrize("mode", ["clip", "shift"])
def test_a_neighborhood_that_looks_ahead_serves_all_but_the_language_model(mode):
    mixers, batch = [MIXERS["na"] | {"mode": mode}], left_padded(1, 14)
    with pytest.raises(ValueError, match="looks ahead"):
        make_model(mixers=mixers)
    encoder, tokens = make_model(kind=FLAModel, mixers=mixers), batch["input_ids"][:, 4:]
    assert relative_error(encoder(tokens).last_hidden_state[:, :2], encoder(tokens[:, :2]).last_hidden_state) > 0.01
    with pytest.raises(ValueError, match=f"mode is '{mode}'"):
        encoder(tokens, use_cache=True)
    classifier = make_model(kind=FLAForSequenceClassification, mixers=mixers)
    assert_close(classifier(**batch).logits, classifier(tokens).logits, EXACT)


@every_mixer
def test_context_parallelism_is_refused(mixer):
    with pytest.raises(ValueError, match=f"context parallelism came with the mixer '{mixer['type']}'"):
        make_model(mixers=["gla", mixer])(make_tokens(1, 8), process_group=object())
