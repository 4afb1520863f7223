import pytest
import torch
from transformers import AutoModelForSequenceClassification, Trainer

from fla_layers import FLAForSequenceClassification
from tests.helpers import DEVICE, assert_close
from tests.layers.oracle import float64_weights
from tests.models.oracle import document_logits
from tests.models.support import (
    EXACT,
    HYBRID,
    assert_step_follows,
    make_model,
    make_tokens,
    one_plain_step,
    with_and_without_softmax,
)


def make_classifier(**options):
    return make_model(kind=FLAForSequenceClassification, **{"num_labels": 3} | options)


def separate_logits(model, documents):
    return torch.cat([model(document[None]).logits for document in documents])


@pytest.mark.parametrize(
    ("num_labels", "labels", "problem_type"),
    [
        (3, [2, 0], "single_label_classification"),
        (3, [[2], [0]], "single_label_classification"),
        (3, [[1, 0, 1], [0, 0, 1]], "multi_label_classification"),
        (3, [[1.0, 0.0, 0.5], [0.0, 0.0, 1.0]], "multi_label_classification"),
        (1, [0.5, -2.0], "regression"),
        (1, [[4], [1]], "regression"),
        (2, [[0.5, 1.0], [3.0, -2.0]], "regression"),
    ],
    ids=str,
)
def test_logits_loss_and_gradients_match_the_oracle(num_labels, labels, problem_type):
    chosen = {"problem_type": problem_type} if num_labels == 2 else {}
    model, tokens = make_classifier(num_labels=num_labels, mixers=HYBRID, **chosen), make_tokens(2, 6)
    output = model(tokens, labels=torch.tensor(labels, device=DEVICE))
    output.loss.backward()

    weights, layers = float64_weights(model), [{"use_short_conv": True}, {}]
    with_head = weights | {"lm_head.weight": weights["score.weight"]}
    logits = torch.stack([document_logits(with_head, row, layers)[-1] for row in tokens.cpu()])
    targets = torch.tensor(labels).view(2, -1)
    if problem_type == "regression":
        loss = (logits - targets).square().mean()
    elif problem_type == "multi_label_classification":
        loss = (logits.exp().log1p() - targets * logits).mean()
    else:
        loss = (logits.exp().sum(1).log() - logits.gather(1, targets)[:, 0]).mean()
    loss.backward()
    assert model.config.problem_type == problem_type
    assert_close(output.logits, logits, EXACT)
    assert_close(output.loss, loss, EXACT)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, weights[name].grad, EXACT, name)


@pytest.mark.parametrize("pad_token_id", [0, None])
@with_and_without_softmax
def test_padded_rows_equal_the_rows_alone(mixers, pad_token_id):
    model, tokens = make_classifier(mixers=mixers, pad_token_id=pad_token_id), make_tokens(5, 8)
    mask = torch.ones_like(tokens)
    mask[0, :3] = mask[1, 5:] = mask[2, 1::2] = mask[4] = 0
    expected = separate_logits(model, [row[kept.bool()] for row, kept in zip(tokens, mask, strict=True)])
    assert_close(model(tokens, mask).logits, expected, EXACT)
    assert_close(model(inputs_embeds=model.get_input_embeddings()(tokens), attention_mask=mask).logits, expected, EXACT)
    assert not expected[4].any()


def test_the_pad_id_marks_the_end_only_without_a_mask():
    model, tokens = make_classifier(), make_tokens(2, 8)
    tokens[0, 5:] = 0
    assert_close(model(tokens).logits, separate_logits(model, [tokens[0, :5], tokens[1]]), EXACT)
    at_the_end = model.score(model.model(tokens).last_hidden_state[:, -1])
    assert_close(model(tokens, torch.ones_like(tokens)).logits, at_the_end, EXACT)
    model.config.pad_token_id = None
    assert_close(model(tokens).logits, at_the_end, EXACT)


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("position_ids", [[0, 1, 2, 0, 1], [0, 0, 1, 2, 0]]),
        ("seq_idx", [[0, 0, 0, 1, 1], [0, 1, 1, 1, 0]]),
        ("cu_seq_lens_q", [0, 3, 5, 6, 10]),
    ],
)
@with_and_without_softmax
def test_each_packed_document_gets_its_own_logits(mixers, name, marks):
    model, tokens = make_classifier(mixers=mixers), make_tokens(2, 5)
    tokens[1, 4] = 0
    logits = model(tokens, tokens != 0, **{name: torch.tensor(marks, device=DEVICE)}).logits
    assert_close(logits, separate_logits(model, tokens.flatten()[:9].split([3, 2, 1, 3])), EXACT)


@pytest.mark.parametrize("labels", [[2, 0, 1, 1], [[1.0, 0.0, 1.0]] * 4], ids=["classes", "multi-label"])
def test_trainer_accumulates_the_gradients_of_the_joint_batch(labels, tmp_path):
    model, tokens = make_classifier(), make_tokens(4, 6)
    rows = [{"input_ids": row, "label": label} for row, label in zip(tokens.cpu(), labels, strict=True)]
    arguments = one_plain_step(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer, output = Trainer(model, arguments, train_dataset=rows), model(tokens, labels=torch.tensor(labels))
    assert_close(torch.from_numpy(trainer.predict(rows).predictions), output.logits, EXACT)
    assert_step_follows(trainer, output.loss)


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_opens_as_a_classifier_and_is_saved_as_one(tied, tmp_path):
    language_model, tokens, names = make_model(tie_word_embeddings=tied), make_tokens(2, 5), dict(enumerate("abc"))
    language_model.save_pretrained(tmp_path / "lm")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "lm", id2label=names).to(DEVICE)
    assert 0.1 < model.score.weight.std() < 0.3
    expected = model.score(language_model.model(tokens).last_hidden_state[:, -1])
    model.save_pretrained(tmp_path / "classifier")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier").to(DEVICE)
    assert model.config.id2label == names
    assert_close(model(tokens).logits, expected, EXACT)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"labels": torch.tensor([0, 1, 2])}, ValueError, "labels has shape"),
        ({"labels": torch.ones(2, 4)}, ValueError, "labels has shape"),
        ({"labels": torch.tensor([0.5, 1.0])}, TypeError, "num_labels=1"),
        ({"use_cache": True}, ValueError, "use_cache is True"),
        ({"cache": ()}, TypeError, "'cache'"),
    ],
)
def test_bad_calls_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        make_classifier()(make_tokens(2, 4), **call)
