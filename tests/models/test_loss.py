"""The loss that never holds all logits, against one taken from them by hand."""

import pytest
import torch
from torch.nn import functional as F
from transformers import Trainer

from fla_layers import FLAForCausalLM
from tests.helpers import TOLERANCE, assert_close
from tests.models.oracle import next_token_loss
from tests.models.support import (
    EXACT,
    LOSS,
    assert_step_follows,
    gradients,
    make_model,
    make_tokens,
    one_plain_step,
    separate_loss,
)
from tests.models.test_lora import with_lora


def assert_same_loss(model, actual, expected, tolerance=EXACT):
    assert_close(actual, expected, tolerance)
    assert_close(gradients(model, actual), gradients(model, expected), tolerance)


@pytest.mark.parametrize("head", ["plain", "tied", "adapted", "hooked"])
@pytest.mark.parametrize("shifted", [False, True])
def test_loss_and_gradients(head, shifted):
    model, tokens, seen = make_model(tie_word_embeddings=head == "tied"), make_tokens(2, 9), []
    if head == "adapted":
        model = with_lora(model, ["lm_head"])
    if head == "hooked":
        model.lm_head.register_forward_hook(
            lambda _, inputs, logits: seen.append(logits[..., 0].numel()) or logits.tanh()
        )
    labels = tokens.masked_fill(tokens % 4 == 0, -100)
    call = {"shift_labels": F.pad(labels[:, 1:], (0, 1), value=-100), "num_items_in_batch": 50}
    output = model(tokens, return_logits=False, **call if shifted else {"labels": labels})
    assert output.logits is None
    assert seen == ([9, 9] if head == "hooked" else [])
    share = (labels[:, 1:] != -100).sum().double() / 50 if shifted else 1
    assert_same_loss(model, output.loss, share * next_token_loss(model(tokens).logits, labels))


def test_the_indexers_loss_is_included():
    model, tokens = make_model(mixers=["gla", "minimax_sparse"]).train(), make_tokens(2, 9)
    losses = [model(tokens, labels=tokens, return_logits=wanted).loss for wanted in (False, True)]
    assert losses[0] > next_token_loss(model(tokens).logits, tokens)
    assert_same_loss(model, *losses)


@pytest.mark.parametrize("return_logits", [False, True])
def test_a_loss_function_of_the_user_gets_all_logits(return_logits):
    model, tokens = make_model(), make_tokens(2, 9)
    model.loss_function = lambda logits, **_: logits.std()
    output = model(tokens, labels=tokens, return_logits=return_logits)
    assert (output.logits is not None) == return_logits
    assert_same_loss(model, output.loss, model(tokens).logits.std())


@pytest.mark.parametrize("return_logits", [False, True])
def test_no_labels_give_no_gradient(return_logits):
    model, tokens = make_model(), make_tokens(2, 4)
    loss = model(tokens, labels=torch.full_like(tokens, -100), return_logits=return_logits).loss
    assert loss.isnan() and not gradients(model, loss).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_a_loss_scale(dtype):
    model, tokens = make_model(torch.float32, num_hidden_layers=1), make_tokens(2, 9)
    with torch.autocast(model.device.type, dtype):
        actual = model(tokens, labels=tokens, return_logits=False).loss
        expected = next_token_loss(model(tokens).logits.double(), tokens)
    assert_close(actual, expected, LOSS)
    head = [model.lm_head.weight, model.model.norm.weight]
    for pair in zip(*(torch.autograd.grad(256 * loss, head) for loss in (actual, expected)), strict=True):
        assert_close(*pair, TOLERANCE[dtype])


def test_the_config_turns_it_on_for_a_trainer_and_is_not_saved(tmp_path):
    make_model().save_pretrained(tmp_path)
    tokens = make_tokens(2, 9)
    model = FLAForCausalLM.from_pretrained(tmp_path, return_logits=False).to(tokens.device)
    assert model(tokens, labels=tokens).logits is None
    assert model(tokens, labels=tokens, return_logits=True).logits is not None
    with pytest.raises(ValueError, match="return_logits is False, expected labels"):
        model(tokens, return_logits=False)

    rows = [{"input_ids": row, "labels": row} for row in tokens.cpu()]
    trainer, loss = Trainer(model, one_plain_step(tmp_path), None, rows, rows), separate_loss(model, tokens)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=LOSS)
    assert_step_follows(trainer, loss)
    model.save_pretrained(tmp_path)
    assert FLAForCausalLM.from_pretrained(tmp_path).config.return_logits
