"""Runs a stock trainer and ours from the same weights and seed, with steps that subtract the gradient."""

from copy import deepcopy
from functools import cache
from string import ascii_letters
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from trl.trainer import dpo_trainer, grpo_trainer

from fla_layers import patch
from fla_layers.integrations.trl import SharedPrefixDPOTrainer, SharedPrefixGRPOTrainer
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.integrations.support import VOCABULARY, randomised, stock_model
from tests.models.support import make_model, one_plain_step, trainable_weights

STEM = "TheSameOpeningForAll"
PROMPTS = [STEM + "AndThenSomeMoreText", STEM + "Short", "AnotherOpeningAltogether", STEM + "AndThenNoMore"]
PAIRS = {"prompt": PROMPTS, "chosen": ["yes", "certainly", "a", "same"], "rejected": ["never", "no", "ab", "sane"]}
ENDS = [2, *range(50, VOCABULARY)]  # so many that completions differ in length


class Kind(NamedTuple):
    stock: type
    ours: type
    config: type
    options: dict


GRPO = Kind(
    GRPOTrainer,
    SharedPrefixGRPOTrainer,
    GRPOConfig,
    dict(num_generations=4, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_completion_length=5),
)
DPO = Kind(DPOTrainer, SharedPrefixDPOTrainer, DPOConfig, dict(per_device_train_batch_size=2))
both_trainers = pytest.mark.parametrize("kind", [GRPO, DPO], ids=["grpo", "dpo"])


@cache
def tokenizer():
    tokens = ["<pad>", "<s>", "</s>", *ascii_letters, *"012345"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def new_model(name="llama", **options):
    if name == "ours":
        options = dict(mixers=["gla", "cascade"], vocab_size=VOCABULARY, backend="auto") | options
        torch.manual_seed(0)
        model = randomised(make_model(torch.float32, **options))
    else:
        model = stock_model(name.removeprefix("patched "), **options)
    model.generation_config.eos_token_id = ENDS
    return patch(model) if name.startswith("patched ") else model


def lora(**options):
    return LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **{"target_modules": "all-linear"} | options)


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def new_trainer(kind, folder, model=None, stock=False, given=None, **options):
    """`given` has further arguments of the constructor. The reference differs from the policy, or KL would be 0."""
    model = new_model() if model is None else model
    quick = dict(bf16=False, gradient_checkpointing=False, logging_steps=1, pad_to_multiple_of=8, learning_rate=0.05)
    args = one_plain_step(folder, kind.config, **{"use_cpu": DEVICE == "cpu"} | kind.options | quick | options)
    data = {"reward_funcs": reward} if kind.config is GRPOConfig else {}
    data["train_dataset"] = Dataset.from_dict({"prompt": PROMPTS} if data else PAIRS)

    def reference(*_, copy=deepcopy(model), **__):  # noqa: B008
        with torch.no_grad():
            copy.get_output_embeddings().weight.mul_(0.9)
        return copy

    if options.get("precompute_ref_log_probs") and not given:  # else rounding would decide `rewards/accuracies`
        data["ref_model"] = reference()
    module = grpo_trainer if kind.config is GRPOConfig else dpo_trainer
    with mock.patch.object(module, "create_model_from_path", reference):
        trainer = kind.stock if stock else kind.ours
        return trainer(model, args=args, **{"processing_class": tokenizer()} | data | (given or {}))


class Outcome(NamedTuple):
    change: torch.Tensor  # of the trainable weights
    logs: list
    next_draw: float
    passes: list  # the tokens in each call of the policy's embedding


def outcome(trainer, **options):
    before, passes = trainable_weights(trainer.model), []
    with trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: passes.append(x[0].numel())):
        trainer.train(**options)
    timed = ("time", "second", "flos")
    logs = [{key: x for key, x in log.items() if not any(y in key for y in timed)} for log in trainer.state.log_history]
    return Outcome(before - trainable_weights(trainer.model), logs, torch.rand(()).item(), passes)


def assert_same_outcome(ours, stock):
    assert stock.change.any()
    assert_close(ours.change, stock.change, TOLERANCE[torch.float32], "gradient")
    for actual, expected in zip(ours.logs, stock.logs, strict=True):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True)
    assert ours.next_draw == stock.next_draw
    assert sum(ours.passes) < sum(stock.passes)


def both_outcomes(kind, folder, name="llama", given=None, **options):
    return [
        outcome(new_trainer(kind, folder, new_model(name), stock, deepcopy(given), **options))
        for stock in (False, True)
    ]


def assert_same_as_stock(kind, folder, name="llama", given=None, **options):
    ours, stock = both_outcomes(kind, folder, name, given, **options)
    assert_same_outcome(ours, stock)
    return ours, stock


def cases(quick, slow):
    """Parameters from two dicts of options by their names."""
    marked = [pytest.param(options, id=name, marks=pytest.mark.slow) for name, options in slow.items()]
    return [*(pytest.param(options, id=name) for name, options in quick.items()), *marked]
