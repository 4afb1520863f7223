import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import DEVICE
from tests.models.support import HYBRID, assert_step_follows, every_model, make_model, one_plain_step, separate_loss

TEXTS = ["a short one", "hi", "the longest of all these", "two words", "x"]


def saved_model(folder, mixers):
    tokenizer = byte_tokenizer()
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    # A text's first output is normed from one product. Near 0 and under a tiny epsilon, rounding decides its gradient.
    make_model(torch.float32, vocab_size=len(tokenizer), mixers=mixers, norm_eps=1e-2, **ids).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def loss_of_separate_texts(trainer):
    documents = [torch.tensor([*text.encode(), trainer.processing_class.eos_token_id], device=DEVICE) for text in TEXTS]
    return separate_loss(trainer.model, documents)


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({}, False),
        ({"packing": True, "max_length": 32}, False),
        ({"packing": True, "max_length": 32, "pad_to_multiple_of": 16}, True),
        ({"padding_free": True, "max_length": None}, True),
    ],
    ids=["padded", "packing", "packing with lora", "padding_free with lora"],
)
@every_model
def test_a_step_equals_separate_runs(mixers, options, lora, tmp_path):
    batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = SFTTrainer(
        saved_model(tmp_path / "model", mixers),
        one_plain_step(tmp_path, SFTConfig, bf16=False, **batches, **options),
        train_dataset=Dataset.from_dict({"text": TEXTS}),
        peft_config=LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None,
    )
    assert_step_follows(trainer, loss_of_separate_texts(trainer))


def test_default_settings_train_a_saved_folder(tmp_path):
    # TRL's default, bfloat16, has to be told that there is no GPU.
    arguments = SFTConfig(str(tmp_path), use_cpu=DEVICE == "cpu")
    trainer = SFTTrainer(
        saved_model(tmp_path / "model", HYBRID), arguments, train_dataset=Dataset.from_dict({"text": TEXTS})
    )
    before = loss_of_separate_texts(trainer)
    trainer.train()
    assert loss_of_separate_texts(trainer) < before


def test_its_own_loss_teaches_the_indexers_unless_they_are_frozen(tmp_path):
    folder = saved_model(tmp_path / "model", [{"type": "minimax_sparse", "block_size": 4, "top_k": 2}])

    def new_trainer():
        arguments = one_plain_step(tmp_path, SFTConfig, bf16=False, per_device_train_batch_size=5)
        return SFTTrainer(folder, arguments, train_dataset=Dataset.from_dict({"text": TEXTS}))

    trainer = new_trainer()
    before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    assert_step_follows(trainer, loss_of_separate_texts(trainer))
    assert [name for name, weight in trainer.model.named_parameters() if torch.equal(weight, before[name])] == []

    trainer = new_trainer()
    for name, weight in trainer.model.named_parameters():
        weight.requires_grad_(".indexer." not in name)
    assert_step_follows(trainer, loss_of_separate_texts(trainer))
