import pytest
import torch
from torch.nn import functional as F
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from tests.models.support import (
    LOSS,
    assert_step_follows,
    make_model,
    make_tokens,
    one_plain_step,
    separate_loss,
    with_and_without_softmax,
)


def test_trainer_lowers_the_evaluation_loss(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in make_tokens(4, 16).cpu()]
    arguments = TrainingArguments(
        tmp_path, max_steps=8, learning_rate=1e-2, save_strategy="no", report_to=[], dataloader_pin_memory=False
    )
    trainer = Trainer(make_model(torch.float32), arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.model_accepts_loss_kwargs
    assert trainer.evaluate()["eval_loss"] < before / 2


@pytest.mark.parametrize("marks", ["position_ids", "seq_idx", "flash_attn_kwargs"])
@with_and_without_softmax
def test_flattened_micro_batches_equal_separate_runs(mixers, marks, tmp_path):
    model, documents = make_model(mixers=mixers), make_tokens(1, 24)[0].split([5, 2, 14, 3])
    rows = [{"input_ids": document.tolist(), "labels": document.tolist()} for document in documents]
    collator = DataCollatorWithFlattening(**{"return_position_ids": False, f"return_{marks}": True})
    arguments = one_plain_step(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer, loss = Trainer(model, arguments, collator, rows, rows), separate_loss(model, documents)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=LOSS)
    assert_step_follows(trainer, loss)


@pytest.mark.parametrize("shifted", [False, True])
@with_and_without_softmax
def test_micro_batches_of_3_and_29_labels_equal_the_joint_batch(mixers, shifted, tmp_path):
    model, tokens = make_model(mixers=mixers), make_tokens(2, 30)
    labels = tokens.clone()
    labels[0, 4:] = -100
    columns = {"input_ids": tokens, "labels": labels}
    if shifted:
        columns |= {"labels": tokens.flip(1), "shift_labels": F.pad(labels[:, 1:], (0, 1), value=-100)}
    rows = [{name: column[row].cpu() for name, column in columns.items()} for row in range(2)]
    arguments = one_plain_step(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, remove_unused_columns=not shifted
    )
    assert_step_follows(Trainer(model, arguments, train_dataset=rows), separate_loss(model, [tokens[0, :4], tokens[1]]))


def test_label_smoothing_scores_the_next_token(tmp_path):
    model, tokens = make_model(), make_tokens(2, 9)
    rows = [{"input_ids": row, "labels": row} for row in tokens.cpu()]
    loss = F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], label_smoothing=0.1)
    assert_step_follows(Trainer(model, one_plain_step(tmp_path, label_smoothing_factor=0.1), train_dataset=rows), loss)
