import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForTokenClassification, DataCollatorForTokenClassification, Trainer

from fla_layers import FLAForTokenClassification
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import DEVICE, assert_close
from tests.layers.oracle import float64_weights
from tests.models.oracle import document_logits
from tests.models.support import EXACT, HYBRID, assert_step_follows, gradients, make_model, make_tokens, one_plain_step


def make_tagger(**options):
    model = make_model(kind=FLAForTokenClassification, **{"num_labels": 3, "mixers": HYBRID} | options)
    torch.nn.init.normal_(model.score.bias)
    return model


def separate_logits(model, documents):
    return torch.cat([model(document[None]).logits[0] for document in documents])


@pytest.mark.parametrize("count", [None, 17])
def test_logits_loss_and_gradients_match_the_oracle(count):
    model, tokens, labels = make_tagger(), make_tokens(2, 6), torch.randint(3, (2, 6))
    labels[1, 2:4] = -100
    output = model(tokens, labels=labels.to(DEVICE), num_items_in_batch=count)
    output.loss.backward()

    weights, layers = float64_weights(model), [{"use_short_conv": True}, {}]
    with_head = weights | {"lm_head.weight": weights["score.weight"]}
    logits = torch.stack([document_logits(with_head, row, layers) for row in tokens.cpu()]) + weights["score.bias"]
    losses = logits.exp().sum(2).log() - logits.gather(2, labels.clamp_min(0)[..., None])[..., 0]
    loss = losses[labels >= 0].sum() / (count or 10)
    loss.backward()
    assert_close(output.logits, logits, EXACT)
    assert_close(output.loss, loss, EXACT)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, weights[name].grad, EXACT, name)


def test_padded_rows_equal_the_rows_alone():
    model, tokens = make_tagger(), make_tokens(3, 8)
    mask = torch.ones_like(tokens, dtype=torch.bool)
    mask[0, :3] = mask[1, 5:] = mask[2, 1::2] = False
    expected = separate_logits(model, [row[kept] for row, kept in zip(tokens, mask, strict=True)])
    assert_close(model(tokens, mask).logits[mask], expected, EXACT)


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("position_ids", [[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]]),
        ("seq_idx", [[0, 0, 0, 1, 1], [0, 1, 1, 1, 1]]),
        ("cu_seq_lens_q", [0, 3, 5, 6, 10]),
    ],
)
def test_packed_documents_equal_separate_runs_and_their_first_tokens_count(name, marks):
    model, tokens = make_tagger(), make_tokens(2, 5)
    output = model(tokens, labels=tokens % 3, **{name: torch.tensor(marks, device=DEVICE)})
    expected = separate_logits(model, tokens.flatten().split([3, 2, 1, 4]))
    assert_close(output.logits.flatten(0, 1), expected, EXACT)
    assert_close(output.loss, torch.nn.functional.cross_entropy(expected, tokens.flatten() % 3), EXACT)


@pytest.mark.parametrize("with_lora", [False, True])
def test_trainer_accumulates_the_gradients_of_the_joint_batch(with_lora, tmp_path):
    model, documents = make_tagger(vocab_size=257), make_tokens(1, 20)[0].split([2, 9, 3, 6])
    if with_lora:
        lora = LoraConfig(target_modules="all-linear", exclude_modules=["score"], task_type="TOKEN_CLS")
        model = get_peft_model(model, lora)
        assert model.score.weight.requires_grad
    rows = [{"input_ids": row.tolist(), "labels": (row % 3).tolist()} for row in documents]
    arguments = one_plain_step(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer = Trainer(model, arguments, DataCollatorForTokenClassification(byte_tokenizer()), rows)
    loss = torch.nn.functional.cross_entropy(separate_logits(model, documents), torch.cat(documents) % 3)
    assert_step_follows(trainer, loss)


def test_the_indexers_loss_is_summed_over_batches_like_the_labels():
    mixers = [{"type": "minimax_sparse", "block_size": 3, "top_k": 2, "index_head_dim": 8}]
    model, tokens = make_tagger(mixers=mixers).train(), make_tokens(2, 12)
    labels = tokens % 3
    labels[0, 8:] = -100
    joint = model(tokens, labels=labels, return_indexer_loss=True)
    plain = torch.nn.functional.cross_entropy(joint.logits.flatten(0, 1), labels.flatten())
    assert joint.indexer_loss > 0
    assert_close(joint.loss, plain + 0.1 * joint.indexer_loss, EXACT)
    parts = [model(tokens[[row]], labels=labels[[row]], num_items_in_batch=20).loss for row in range(2)]
    assert_close(gradients(model, sum(parts)), gradients(model, joint.loss), EXACT)


def test_a_language_model_of_an_earlier_release_opens_as_a_tagger_and_is_saved_as_one(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures/saved/gla", tmp_path / "lm")
    tokens, names = make_tokens(2, 5) % 24, dict(enumerate("abc"))
    model, loading = AutoModelForTokenClassification.from_pretrained(
        tmp_path / "lm", id2label=names, dtype=torch.float64, output_loading_info=True
    )
    assert set(loading["missing_keys"]) == {"score.weight", "score.bias"}
    assert 0.01 < model.score.weight.std() < 0.03 and not model.score.bias.any()
    expected = model.to(DEVICE)(tokens).logits
    model.save_pretrained(tmp_path / "tagger")
    model = AutoModelForTokenClassification.from_pretrained(tmp_path / "tagger").to(DEVICE)
    assert model.config.id2label == names
    assert model.config.auto_map["AutoModelForTokenClassification"].endswith(type(model).__name__)
    assert_close(model(tokens).logits, expected, EXACT)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"labels": torch.tensor([0, 1])}, ValueError, "labels has shape"),
        ({"labels": torch.ones(2, 4)}, TypeError, "labels has dtype"),
        ({"labels": torch.full((2, 4), 3)}, ValueError, "num_labels=3"),
        ({"labels": torch.full((2, 4), -1)}, ValueError, "num_labels=3"),
        ({"use_cache": True}, ValueError, "use_cache is True"),
        ({"cache": ()}, TypeError, "'cache'"),
    ],
)
def test_bad_calls_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        make_tagger()(make_tokens(2, 4), **call)
