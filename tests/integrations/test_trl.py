"""TRL's `SFTTrainer`, which puts a forward of its own around the model's and calls the decoder from there."""

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from fla_layers import patch, unpatch
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import DEVICE
from tests.integrations.support import Oracle, assert_same, stock_model, tokens
from tests.integrations.test_wrappers import assert_trainer_follows, with_lora
from tests.models.support import one_plain_step, separate_loss

TEXTS = ["one short text", "ok", "and the longest of the five", "a few", "z"]
END = 256
BATCHES = {
    "padded": {},
    "packing": dict(packing=True, max_length=32),
    "padding_free": dict(padding_free=True, max_length=None),
}


def new_model(name):
    return stock_model(name, vocab_size=END + 1, pad_token_id=END, eos_token_id=END, router_aux_loss_coef=0.0)


def new_trainer(model, folder, **options):
    batches = dict(per_device_train_batch_size=3, gradient_accumulation_steps=2)
    arguments = one_plain_step(folder, SFTConfig, bf16=False, **batches, **options)
    texts = Dataset.from_dict({"text": TEXTS})
    return SFTTrainer(model, arguments, train_dataset=texts, processing_class=byte_tokenizer())


def loss_of_texts(oracle):
    return separate_loss(oracle, [torch.tensor([*text.encode(), END], device=DEVICE) for text in TEXTS])


QUICK = [
    ("qwen3_5_text", "padded", True, True),
    ("qwen3_5_text", "packing", False, True),
    ("mamba2", "padding_free", True, True),
    ("mamba2", "packing", False, False),
]


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2", "granitemoehybrid-options"])
@pytest.mark.parametrize("batches", BATCHES)
@pytest.mark.parametrize("return_logits", [True, False])
@pytest.mark.parametrize("is_first", [True, False], ids=["patched first", "patched last"])
@pytest.mark.slow_if(
    lambda name, batches, return_logits, is_first: (name, batches, return_logits, is_first) not in QUICK
)
def test_a_step_equals_separate_runs(name, batches, return_logits, is_first, tmp_path):
    model = new_model(name)
    oracle = Oracle(model)
    trainer = new_trainer(
        patch(model, return_logits=return_logits) if is_first else model, tmp_path, **BATCHES[batches]
    )
    if not is_first:
        patch(trainer.model, return_logits=return_logits)
    assert_trainer_follows(trainer, oracle, loss_of_texts(oracle))


def test_a_packed_step_with_lora(tmp_path):
    model = with_lora(patch(new_model("qwen3_5_text"), return_logits=False))
    oracle = Oracle(with_lora(new_model("qwen3_5_text")))
    assert_trainer_follows(new_trainer(model, tmp_path, **BATCHES["packing"]), oracle, loss_of_texts(oracle))


def test_unpatch_leaves_what_the_trainer_added(tmp_path):
    ids, stock = tokens(1, 7), new_trainer(new_model("mamba2"), tmp_path).model.eval()
    model = new_trainer(patch(new_model("mamba2"), return_logits=False), tmp_path).model.eval()
    assert model(ids, labels=ids).logits is None
    unpatch(model)
    assert [set(vars(x)) for x in model.modules()] == [set(vars(x)) for x in stock.modules()]
    inputs = dict(input_ids=ids, labels=ids, position_ids=torch.arange(7, device=DEVICE)[None] % 4)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    assert_same(patch(model)(**inputs).logits[:, 4:], stock(ids[:, 4:]).logits)
